"""An actor is the loop around a stage: it takes chunks, consults the board and sends chunks."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import structlog

from duplex.config.replicas import replica_of
from duplex.config.routes import SESSION
from duplex.ipc.board import Board
from duplex.ipc.channel import Receiver, Sender
from duplex.pipeline import chunks
from duplex.pipeline.chunks import Chunk, End, Expect, Failed, Gone, Left, Resend, Signal, Stamp
from duplex.pipeline.media import ClipCache, MediaCache, has_media
from duplex.pipeline.plan import Wiring
from duplex.pipeline.seat import home_of
from duplex.stage.contract import ContextError, EndReason, InputError, Stage, StageError
from duplex.stage.payloads import Payload, Prompt, Say

_POLL_S = 0.01


@dataclass(eq=False)
class RunningJob:
    """A `RunningJob` is the worker's implementation of `Job`."""

    stamp: Stamp
    seed: int
    _send_chunk: Callable[[str, Chunk[Payload | Signal]], None]
    _routes: Mapping[str, Sequence[str]]

    def __post_init__(self) -> None:
        self.session = self.stamp.session
        self.state: Any = None
        self.inbox: deque[Any] = deque()
        self.input_ended = False
        self.input_end = End()
        self.received = 0
        self.opened = False
        self.stepped = False
        self.needs_credit = True
        self.served_at = time.monotonic()  # or when its session last had a step in this stage
        self.work_s = 0.0  # its part of the time of its steps
        self.speech_s = 0.0  # how much it has given
        self.first_sound_s = 0.0  # the work in this process that led to its first speech
        self.first_sound_at = 0.0
        self.margin_s = 0.0  # it is due this long before its deadline
        self.done = False
        self.sent: Counter[str] = Counter()  # chunks, by their receiver
        self._clips_in, self._clips_out = ClipCache(), ClipCache()
        self._home = home_of(self.session)

    def receive(self, payload: Payload) -> None:
        if isinstance(payload, Say):
            payload = self._clips_in.fill(payload)
        self.inbox.append(payload)

    def emit(self, payload: Payload) -> None:
        if isinstance(payload, Say):
            payload = self._clips_out.strip(payload)
        self._send(replica_of(self.session, self._routes[type(payload).__name__]), payload)

    def finish(self, reason: EndReason | None = None) -> None:
        # The end follows the job's data. With no data there is nothing to wait behind.
        receivers = list(self.sent) or [SESSION]
        end = End(reason or self.input_end.reason, self.input_end.parts * len(receivers))
        for receiver in receivers:
            self._send(receiver, end)
        self.done = True

    def fail(self, message: str) -> None:
        self.end_in(Failed(message))

    def end_in(self, failure: Failed | Resend) -> None:
        self._send(SESSION, failure)
        self.done = True

    def _send(self, receiver: str, body: Payload | Signal) -> None:
        if not self.done:
            receiver = self._home if receiver == SESSION else receiver
            self._send_chunk(receiver, Chunk(self.stamp, self.sent[receiver], body))
            self.sent[receiver] += 1


class StageActor(ABC):
    """A `StageActor` owns a stage and its jobs. It drains its rings even when it cannot run."""

    def __init__(self, name: str, stage: Stage, wiring: Wiring, board: Board) -> None:
        self.name = name
        self._leave = stage.leave
        self._expect = stage.expect
        self._sleep_stage, self._wake_stage = stage.sleep, stage.wake
        self._unread: list[Chunk[Payload | Signal]] | None = None  # a list while the stage sleeps
        self._board = board
        self._routes = wiring.routes
        self._jobs: dict[int, RunningJob] = {}
        self._sessions: set[int] = set()  # those that have had a job here, and have not left
        self._media: dict[int, MediaCache] = {}  # by session
        self._senders = {to: Sender(ring, self._wake) for to, ring in wiring.outbound.items()}
        decoder = chunks.decoder(stage.takes)
        self._receivers = [Receiver(ring, decoder, self._take) for ring in wiring.inbound.values()]

    async def sleep(self) -> None:
        """End whatever is left of the sessions, and leave the stage untouched until `wake`."""
        while self._is_stepping():  # noqa: ASYNC110 - it is the last step of a cancelled job
            await asyncio.sleep(_POLL_S)
        self._unread = []
        for job in self._jobs.values():
            job.fail("the server has gone to sleep")
        self._part_with(list(self._sessions))
        await asyncio.sleep(0)  # for a stream stage's tasks to see that they are cancelled
        await self._sleep_stage()

    async def wake(self) -> None:
        await self._wake_stage()
        unread, self._unread = self._unread or [], None
        self._take(unread)

    def _is_stepping(self) -> bool:
        return False

    @abstractmethod
    def _open(self, job: RunningJob) -> None: ...

    @abstractmethod
    def _close(self, job: RunningJob) -> None: ...

    @abstractmethod
    def _wake(self) -> None:
        """A chunk, some credit or some room has arrived."""

    def _take(self, batch: list[Chunk[Payload | Signal]]) -> None:
        if self._unread is not None:
            self._unread += batch
            return
        # Cancelled jobs go first, so that a successor finds what they have left behind.
        self._drop_cancelled()
        for chunk in batch:
            match chunk.body:
                case Left():
                    self._part_with([chunk.stamp.session])
                case Gone(start, stop):
                    self._part_with([each for each in self._sessions if start <= each < stop])
                case Expect():
                    self._expect()
                case Prompt() as prompt if has_media(prompt):
                    # The media of a cancelled job are kept too, since its successor names them.
                    whole = self._fill(chunk.stamp.session, prompt)
                    if self._board.is_live(chunk.stamp.job):
                        self._deliver(chunk.stamp, chunk.seq, whole or Resend())
                case Payload() | End() if self._board.is_live(chunk.stamp.job):
                    self._deliver(chunk.stamp, chunk.seq, chunk.body)
        self._wake()

    def _fill(self, session: int, prompt: Prompt) -> Prompt | None:
        self._sessions.add(session)
        return self._media.setdefault(session, MediaCache()).fill(prompt)

    def _part_with(self, sessions: list[int]) -> None:
        self._drop_cancelled()
        for session in sessions:
            self._sessions.discard(session)
            self._media.pop(session, None)
            self._leave(session)

    def _send(self, receiver: str, chunk: Chunk[Payload | Signal]) -> None:
        self._senders[receiver].send(chunk)

    def _deliver(self, stamp: Stamp, seq: int, body: Payload | End | Resend) -> None:
        job = self._jobs.get(stamp.job)
        if job is None:
            self._sessions.add(stamp.session)
            seed = self._board.seed(stamp.job)
            job = self._jobs[stamp.job] = RunningJob(stamp, seed, self._send, self._routes)
        if job.done:
            return
        if seq != job.received:
            job.fail(f"stage {self.name}: {chunks.gap(seq, job.received)}")
            return
        job.received += 1
        if isinstance(body, Resend):
            job.end_in(body)
            return
        if isinstance(body, End):
            job.input_ended, job.input_end = True, body
            return
        job.receive(body)
        if seq == 0:
            # A call must not wait behind the words before it, which a barge-in would then cost it.
            job.needs_credit = not (isinstance(body, Prompt) and body.tools)
            try:
                self._open(job)
            except Exception as error:
                self._fail([job], error)
            else:
                job.opened = True

    def _drop_cancelled(self) -> None:
        """A job stays listed until its session retires it, so that late chunks do not reopen it."""
        jobs = self._jobs
        retired = self._board.retired(jobs)
        for job_id in retired:
            jobs[job_id].done = True
        ended = [job for job in jobs.values() if job.done and job.opened]
        for job_id in retired:
            del jobs[job_id]
        for job in ended:
            job.opened = False
            self._close(job)

    def _runnable(self, jobs: Iterable[RunningJob]) -> list[RunningJob]:
        """Return the open jobs that have credit, and room in the rings that they have sent to."""
        full = {to for to, sender in self._senders.items() if sender.backlog_bytes}
        credit_ms = self._board.credit_ms
        return [
            job
            for job in jobs
            if job.opened
            and (not job.needs_credit or credit_ms(job.stamp.job) > 0)
            and (not full or full.isdisjoint(job.sent))
        ]

    def _fail(self, jobs: list[RunningJob], error: Exception) -> None:
        """Callers are told only what was written for them: an exception may quote anyone."""
        if not isinstance(error, StageError):
            sessions = [job.session for job in jobs]
            log = structlog.get_logger(stage=self.name, sessions=sessions)
            log.error("stage raised", exc_info=error)
            failure = Failed(f"stage {self.name} raised an error, which is in the server's log")
        elif len(jobs) == 1:
            share = error.share_that_fits if isinstance(error, ContextError) else None
            failure = Failed(str(error), isinstance(error, InputError), share)
        else:
            failure = Failed(str(error))
        for job in jobs:
            job.end_in(failure)
