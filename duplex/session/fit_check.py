"""The language model is asked whether long instructions and tools leave it room to talk."""

from collections.abc import Callable
from typing import NamedTuple

from duplex.pipeline.chunks import Failed
from duplex.session.context import Context
from duplex.session.events import RefusedError
from duplex.session.speaking.generation import Generation

_CHECK_TIMEOUT_S = 5


class FitCheck(NamedTuple):
    """A `FitCheck` holds a large change until the model says if it fits. Only a "no" refuses it."""

    probe: Generation
    accept: Callable[[], None]
    refuse: Callable[[RefusedError], None]
    probe_alone: Callable[[], Generation | None] | None
    """Asks again without what has been said, as the caller's last turn may be at fault."""

    @property
    def gives_up_at(self) -> float:
        return self.probe.started_at + _CHECK_TIMEOUT_S

    def is_decided(self, context: Context) -> bool:
        return self.probe.is_accepted or self.probe.done or context.now >= self.gives_up_at

    def narrowed(self) -> "FitCheck":
        """Return the check to go on with, once its probe has been answered."""
        outcome = self.probe.outcome
        is_too_long = isinstance(outcome, Failed) and outcome.share_that_fits is not None
        if is_too_long and self.probe_alone and (probe := self.probe_alone()):
            return self._replace(probe=probe, probe_alone=None)
        return self

    def settle(self) -> None:
        match self.probe.outcome:
            case Failed(message, share_that_fits=float()):
                cause = f"the instructions, tools and system items leave no room to talk: {message}"
                self.refuse(RefusedError("context_length_exceeded", cause))
            case _:
                self.accept()
