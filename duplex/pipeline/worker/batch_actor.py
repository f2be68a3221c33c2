"""A batch stage is stepped by its actor, at the times that a scheduler chooses."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from duplex.ipc.board import Board
from duplex.pipeline.chunks import Chunk, Signal
from duplex.pipeline.meter import Meter
from duplex.pipeline.plan import Wiring
from duplex.pipeline.priority import SLACK_S, URGENT_S, Priority
from duplex.pipeline.worker.stage_actor import RunningJob, StageActor
from duplex.stage.contract import BatchStage, BatchStageConfig
from duplex.stage.payloads import Payload, Speech

# A spoken turn gives a stage no more than this to do at once. A session with more has bulk work.
_MAX_WAITING_JOBS = 2
# Bulk work that has had no step for this long gets one, however busy the stage is.
_MAX_BULK_WAIT_S = 2.0
_BULK_S = SLACK_S[Priority.BULK]
# The first is playing already. The second is a request for a file, whose client does the buffering.
_NO_HEAD_START = Priority.REALTIME, Priority.BULK


class Claim(NamedTuple):
    """A `Claim` is a job that could be stepped now, and how urgent that is."""

    due_in_s: float
    deadline: float
    is_speculative: bool
    is_bulk: bool
    job: RunningJob


def rank(claim: Claim) -> tuple[float, float]:
    return claim.due_in_s, claim.deadline


class BatchActor(StageActor):
    """A `BatchActor` runs a `BatchStage`. While a step is in a thread, nothing else touches it."""

    def __init__(
        self,
        name: str,
        stage: BatchStage[Any],
        wiring: Wiring,
        board: Board,
        config: BatchStageConfig,
        reserve_s: float,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(name, stage, wiring, board)
        self.meter = Meter(wiring.meter)
        self._stage = stage
        self._config = config
        self._reserve_s = reserve_s
        self._on_change = on_change
        self._batch: list[RunningJob] = []
        self._arrived: list[Chunk[Payload | Signal]] = []
        self._given: list[tuple[str, Chunk[Payload | Signal]]] = []
        self._began_at = self._cpu_s = 0.0
        self._demand = 0.0
        # The output of replies that are building up their head start.
        self._kept: dict[RunningJob, list[tuple[str, Chunk[Payload | Signal]]]] = {}

    def jobs(self) -> Iterable[RunningJob]:
        return self._jobs.values()

    def callers(self) -> set[int]:
        """The sessions that have a turn or a reply under way here."""
        jobs = self._runnable(self._jobs.values())
        return {job.session for job in jobs if self._slack_s(job) < _BULK_S}

    def let_go(self, job: RunningJob) -> None:
        """Send whatever output of the job has been kept back."""
        for receiver, chunk in self._kept.pop(job, ()):
            self._senders[receiver].send(chunk)
            self._senders[receiver].flush()

    def claims(self, now: float) -> list[Claim]:
        """The jobs that could be stepped now, most urgent first."""
        if self._batch:
            return []
        self._drop_cancelled()
        jobs = self._runnable(self._jobs.values())
        if not (ready := [*filter(self._stage.is_ready, jobs)]):
            return []
        waiting = Counter(job.session for job in ready if 0 < self._slack_s(job) < _BULK_S)
        claims = sorted((self._claim(job, now, waiting[job.session]) for job in ready), key=rank)
        if self._config.max_streams is None:
            return claims
        streams = sum(job.stepped and not self._claim(job, now, 0).is_speculative for job in jobs)
        new = [claim for claim in claims if not claim.job.stepped]
        held_back = new[max(0, self._config.max_streams - streams) :]
        return [claim for claim in claims if claim not in held_back]

    def wake_at(self) -> float:
        return math.inf if self._batch else self._stage.wake_at()

    def begin_step(self, claims: list[Claim], *, alone: bool) -> list[RunningJob]:
        """Make a batch of the first of `claims`, and return it."""
        if claims[0].due_in_s <= URGENT_S:  # speculation must not slow an awaited step
            claims = [claim for claim in claims if not claim.is_speculative]
        if not claims[0].is_bulk:
            claims = [claim for claim in claims if not claim.is_bulk]
        self._batch = [claim.job for claim in claims[: self._config.batch_size]]
        for job in self._batch:
            job.stepped = True
        served, now = {job.session for job in self._batch}, time.monotonic()
        for job in self._jobs.values():
            if job.session in served:
                job.served_at = now
        self._stage.alone = alone
        self._began_at, self._demand = now, self._demand_of(claims[0])
        return self._batch

    def run_step(self) -> None:
        before_s = time.thread_time()
        try:
            self._stage.step(self._batch)
        except Exception as error:
            self._fail(self._batch, error)
        self._cpu_s = time.thread_time() - before_s

    def end_step(self, share: float) -> None:
        """`share` is the part of the process's cores that the step had."""
        seconds = time.monotonic() - self._began_at
        self.meter.note_demand(self._demand * share * seconds, self._demand * share * self._cpu_s)
        for job in self._batch:
            job.work_s += seconds / len(self._batch)
        self._batch = []
        for receiver, chunk in self._given:
            self._send(receiver, chunk)
        self._given.clear()
        for sender in self._senders.values():
            sender.flush()
        if arrived := self._arrived:
            self._arrived = []
            self._take(arrived)

    def _is_stepping(self) -> bool:
        return bool(self._batch)

    def _take(self, batch: list[Chunk[Payload | Signal]]) -> None:
        if self._batch:
            self._arrived += batch
        else:
            super()._take(batch)

    def _send(self, receiver: str, chunk: Chunk[Payload | Signal]) -> None:
        if self._batch:
            self._given.append((receiver, chunk))
            return
        job, body = self._jobs.get(chunk.stamp.job), chunk.body
        if job and isinstance(body, Speech):
            if not job.speech_s and self._board.priority(job.stamp.job) not in _NO_HEAD_START:
                self._kept.setdefault(job, [])
            job.speech_s += body.length_s
        if job in self._kept:
            self._kept[job].append((receiver, chunk))
        else:
            super()._send(receiver, chunk)

    def _demand_of(self, first: Claim) -> float:
        """The part of this step that uses up room. Work that gives way to callers uses none."""
        if first.is_bulk or self._slack_s(first.job) >= _BULK_S:
            return 0
        return len(self._batch) / self._config.batch_size if self._config.batches_freely() else 1

    def _slack_s(self, job: RunningJob) -> float:
        return Priority(self._board.priority(job.stamp.job)).slack_s(self._reserve_s)

    def _claim(self, job: RunningJob, now: float, waiting_in_session: int) -> Claim:
        deadline = self._board.deadline(job.stamp.job)
        slack_s = self._slack_s(job)
        is_bulk = slack_s == _BULK_S or (
            slack_s > 0 and (waiting_in_session > _MAX_WAITING_JOBS or self._stage.is_bulk(job))
        )
        if is_bulk and (now < job.served_at + _MAX_BULK_WAIT_S or slack_s > _BULK_S):
            return Claim(max(slack_s, _BULK_S), job.served_at, True, True, job)
        if is_bulk:
            slack_s = min(slack_s, URGENT_S)
        return Claim(
            max(deadline - now - job.margin_s, slack_s), deadline, slack_s > URGENT_S, False, job
        )

    def _open(self, job: RunningJob) -> None:
        job.state = self._stage.open(job)

    def _close(self, job: RunningJob) -> None:
        self.let_go(job)
        self._stage.close(job)

    def _wake(self) -> None:
        self._on_change()
