"""A stage whose model is made of our shared parts sleeps with no code of its own."""

from duplex.stage.contract import BatchStage, State
from duplex_stages.sleep.parts import put_to_sleep


class SleepingStage(BatchStage[State]):
    """A `SleepingStage` moves every torch tensor that it refers to, and tells every `Sleeper`.

    Capture CUDA graphs only with `nn.graphs.Graphs`, which captures them again on waking.
    """

    async def sleep(self) -> None:
        self._waking = put_to_sleep(self)

    async def wake(self) -> None:
        self._waking.close()
