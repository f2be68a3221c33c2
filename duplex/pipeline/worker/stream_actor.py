"""A stream stage serves each job as an async generator, which its actor iterates."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing

from duplex.ipc.board import Board
from duplex.pipeline.plan import Wiring
from duplex.pipeline.worker.stage_actor import RunningJob, StageActor
from duplex.stage.contract import EndReason, StreamStage
from duplex.stage.payloads import Payload


class StreamActor(StageActor):
    """A `StreamActor` runs each job as a task, which it keeps as the job's state."""

    def __init__(self, name: str, stage: StreamStage, wiring: Wiring, board: Board) -> None:
        super().__init__(name, stage, wiring, board)
        self._stage = stage
        self._changed = asyncio.Event()

    def _open(self, job: RunningJob) -> None:
        job.state = asyncio.create_task(self._serve(job))

    def _close(self, job: RunningJob) -> None:
        job.state.cancel()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _inputs(self, job: RunningJob) -> AsyncIterator[Payload]:
        while job.inbox or not job.input_ended:
            if job.inbox:
                yield job.inbox.popleft()
            else:
                await self._changed.wait()

    async def _serve(self, job: RunningJob) -> None:
        reason: EndReason | None = None
        try:
            # Closed at once on a cancel, so that the stage aborts what it has asked of an engine.
            async with aclosing(self._stage.serve(self._inputs(job), job.seed)) as outputs:
                async for output in outputs:
                    while not self._runnable([job]):
                        await self._changed.wait()
                    if isinstance(output, Payload):
                        job.emit(output)
                    else:
                        reason = output
        except Exception as error:
            self._fail([job], error)
        job.finish(reason)
