"""The loop around a stage that steps batches. A scheduler says when."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from duplex.ipc.board import Board
from duplex.pipeline.chunks import Chunk, Signal
from duplex.pipeline.meter import Meter
from duplex.pipeline.pace import URGENT_S
from duplex.pipeline.payloads import Payload
from duplex.pipeline.plan import Wiring
from duplex.pipeline.stage import BatchStage, BatchStageConfig
from duplex.pipeline.stage_actor import RunningJob, StageActor


class Claim(NamedTuple):
    """A job that could be stepped."""

    due_in_s: float
    deadline: float
    is_guess: bool
    job: RunningJob


def urgency(claim: Claim) -> tuple[float, float]:
    return claim.due_in_s, claim.deadline


class BatchActor(StageActor):
    """A step may run in another thread. Until it ends, nothing else touches the stage."""

    def __init__(
        self,
        name: str,
        stage: BatchStage[Any],
        wiring: Wiring,
        board: Board,
        config: BatchStageConfig,
        on_news: Callable[[], None],
    ) -> None:
        super().__init__(name, stage, wiring, board)
        self.meter = Meter(wiring.meter)
        self._stage = stage
        self._config = config
        self._on_news = on_news
        self._batch: list[RunningJob] = []
        self._arrived: list[Chunk[Payload | Signal]] = []
        self._given: list[tuple[str, Chunk[Payload | Signal]]] = []

    def claims(self, now: float) -> list[Claim]:
        """The jobs that could be stepped now, most urgent first."""
        if self._batch:
            return []
        self._drop_cancelled()
        ready = (job for job in self._jobs.values() if job.opened and self._stage.is_ready(job))
        claims = sorted((self._claim(job, now) for job in ready if self._may_run(job)), key=urgency)
        if self._config.max_streams is None:
            return claims
        begun = [job for job in self._jobs.values() if job.opened and job.stepped]
        streams = sum(self._may_run(job) and not self._claim(job, now).is_guess for job in begun)
        new = [claim for claim in claims if not claim.job.stepped]
        held_back = new[max(0, self._config.max_streams - streams) :]
        return [claim for claim in claims if claim not in held_back]

    def wake_at(self) -> float:
        return math.inf if self._batch else self._stage.wake_at()

    def begin_step(self, claims: list[Claim], *, alone: bool) -> list[RunningJob]:
        """Make a batch of the first of `claims`, and return it."""
        if claims[0].due_in_s <= URGENT_S:  # a guess must not slow the step that a caller waits on
            claims = [claim for claim in claims if not claim.is_guess]
        self._batch = [claim.job for claim in claims[: self._config.batch_size]]
        for job in self._batch:
            job.stepped = True
        self._stage.alone = alone
        return self._batch

    def run_step(self) -> None:
        try:
            self._stage.step(self._batch)
        except Exception as error:
            self._fail(self._batch, error)

    def end_step(self) -> None:
        self._batch = []
        for receiver, chunk in self._given:
            self._send(receiver, chunk)
        self._given.clear()
        for sender in self._senders.values():
            sender.flush()
        if arrived := self._arrived:
            self._arrived = []
            self._take(arrived)

    def _take(self, batch: list[Chunk[Payload | Signal]]) -> None:
        if self._batch:
            self._arrived += batch
        else:
            super()._take(batch)

    def _send(self, receiver: str, chunk: Chunk[Payload | Signal]) -> None:
        if self._batch:
            self._given.append((receiver, chunk))
        else:
            super()._send(receiver, chunk)

    def _claim(self, job: RunningJob, now: float) -> Claim:
        deadline, yields_s = (
            self._board.deadline(job.stamp.job),
            self._board.yields_s(job.stamp.job),
        )
        return Claim(max(deadline - now, yields_s), deadline, yields_s > URGENT_S, job)

    def _open(self, job: RunningJob) -> None:
        job.state = self._stage.open(job)

    def _close(self, job: RunningJob) -> None:
        self._stage.close(job)

    def _wake(self) -> None:
        self._on_news()
