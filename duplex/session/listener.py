"""The job that runs the voice detector along the tape."""

import math
from collections.abc import Callable

from duplex.pipeline.payloads import LISTEN_RATE_HZ, Activity, Audio, Payload
from duplex.pipeline.stage import EndReason
from duplex.session.effects import Context, Work
from duplex.session.events import Rejected
from duplex.session.tape import Tape

# A client that sends faster than real time queues on its own tape, not in the shared ring.
_MOST_IN_FLIGHT = LISTEN_RATE_HZ
# A detector may sit on this much while it waits for a whole frame.
_LONGEST_FRAME = LISTEN_RATE_HZ // 4
_RETRY_S = 0.25
_FAILURES_TO_REPORT = 3


class Listener(Work):
    """Calls `on_frame(start, end, probability)` for each frame, in order, with none left out."""

    def __init__(
        self, context: Context, tape: Tape, on_frame: Callable[[int, int, float], None]
    ) -> None:
        super().__init__(context)
        self._tape = tape
        self._on_frame = on_frame
        self.heard = 0
        self._fed = 0
        self._failures = 0
        self.retry_at = math.inf

    def keep_up(self) -> None:
        """Send the detector what it has not had yet."""
        if self.retry_at != math.inf and self._context.now < self.retry_at:
            return
        self.retry_at = math.inf
        end = min(self._tape.end, self.heard + _MOST_IN_FLIGHT)
        if end > self._fed:
            audio = Audio(self._tape.read(self._fed, end))
            self._fed = end
            if self._job is None:
                self._start(audio)
            else:
                self._feed(audio)
        self._expect_output(self._fed - self.heard > _LONGEST_FRAME)

    def skip_to(self, position: int) -> None:
        """Begin afresh at `position`, with nothing that came before in the detector's memory."""
        self.stop()
        self.heard = self._fed = position

    def on_output(self, payload: Payload) -> None:
        assert isinstance(payload, Activity)
        self._failures = 0
        for probability in payload.probabilities:
            self.heard += payload.frame_samples
            self._on_frame(self.heard - payload.frame_samples, self.heard, probability)

    def on_end(self, reason: EndReason) -> None:
        self.on_failure("the voice detector ended its job")

    def on_failure(self, message: str) -> None:
        """The audio is still on the tape, so a new job takes it up where this one stopped."""
        self.skip_to(self.heard)
        self.retry_at = self._context.now + _RETRY_S * 2 ** min(self._failures, 5)
        self._failures += 1
        if self._failures == _FAILURES_TO_REPORT:
            self._context.emit(Rejected("server_error", f"speech is not being detected: {message}"))
