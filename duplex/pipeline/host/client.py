"""The pipeline client is the sessions' end of the rings and the board."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial

from msgspec.structs import replace

from duplex.config.replicas import Replicas, flatten, replica_of
from duplex.config.routes import SESSION, Routes, downstream
from duplex.ipc.board import BoardWriter
from duplex.ipc.channel import Receiver, Sender
from duplex.ipc.ring import Ring
from duplex.pipeline import chunks
from duplex.pipeline.chunks import (
    Cancelled,
    Chunk,
    End,
    Expect,
    Failed,
    Gone,
    Left,
    Outcome,
    Resend,
    Signal,
    Stamp,
)
from duplex.pipeline.host.local import serve_locally
from duplex.pipeline.host.occupancy import Occupancy
from duplex.pipeline.media import MediaCache, has_media
from duplex.pipeline.priority import Urgency
from duplex.pipeline.seat import Seat
from duplex.stage.contract import StreamStage
from duplex.stage.payloads import SESSION_TAKES, Payload, Prompt, Say

# A stage this far behind is not reading. Jobs sent its way fail at once instead of queueing.
# One session may add half of it, since a client's few bytes can ask for a prompt of megabytes.
_MAX_BACKLOG_BYTES = 64 << 20

Deliver = Callable[[int, Outcome], None]


@dataclass(eq=False)
class Connection:
    """A `Connection` is one session's link to the pipeline. The session numbers its own jobs."""

    session: int
    seed: int
    deliver: Deliver
    paths: dict[str, list[str]]
    """By the type of a job's first payload, the replicas that it may pass, its entry first."""
    jobs: dict[int, "_Job"] = field(default_factory=dict)
    local_jobs: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    media: MediaCache = field(default_factory=MediaCache)


@dataclass(eq=False)
class _Job:
    """A `_Job` is what the client knows of a job that is running."""

    connection: Connection
    number: int
    stamp: Stamp
    path: list[str]
    urgency: Urgency
    prompt: Prompt | None = None
    """Kept in case the stage lacks the media that it names."""
    sent: int = 0
    received: Counter[str] = field(default_factory=Counter)
    ended: Fraction = Fraction(0)


class PipelineClient:
    """A `PipelineClient` carries each session's jobs to the stages, and their output back."""

    def __init__(
        self,
        routes: Routes,
        rings: Mapping[tuple[str, str], Ring],
        board: BoardWriter,
        replicas: Replicas,
        occupancy: Occupancy,
        local: Sequence[StreamStage] = (),
        voices: Mapping[str, str] | None = None,
        seat: Seat = Seat(),  # noqa: B008
    ) -> None:
        self.seat = seat
        self._voices = voices
        self._local = {kind: stage for stage in local for kind in stage.takes}
        self.cached: Mapping[Say, Sequence[Outcome]] = {}
        """A job for one of these phrases is given its outcomes, and reaches no stage."""
        self._paths = {
            kind: [list(replicas[name]) for name in (entry, *downstream(routes, entry) - {entry})]
            for kind, entry in routes[SESSION].items()
        }
        self._occupancy = occupancy
        self._board = board
        self._jobs: dict[int, _Job] = {}
        self._sessions = itertools.count(seat.numbers.start // occupancy.slots + 1)
        self._senders = {
            name: Sender(rings[seat.end, name], gather_s=stage.gather_ms / 1000)
            for name, stage in flatten(replicas).items()
        }
        # By stage, the bytes that each session has added to its backlog since that was last empty.
        self._queued = {name: Counter[int]() for name in self._senders}
        decoder = chunks.decoder(SESSION_TAKES)
        self._receivers = [
            Receiver(ring, decoder, partial(self._take, by))
            for (by, to), ring in rings.items()
            if to == seat.end
        ]

    def as_voiced(self, say: Say) -> Say:
        """Name the voice that would speak, since many clients ask for one that we do not have."""
        if not self._voices:
            return say
        return Say(say.text, replace(say.voice, name=say.voice.choose(self._voices)))

    def connect(self, seed: int, deliver: Deliver) -> Connection:
        """The session is given a number that puts it on the emptiest replicas."""
        session = next(self._sessions) * self._occupancy.slots + self._occupancy.enter()
        paths = {
            kind: [replica_of(session, names) for names in path]
            for kind, path in self._paths.items()
        }
        return Connection(session, seed, deliver, paths)

    def disconnect(self, connection: Connection) -> None:
        self._occupancy.leave(connection.session)
        for number in [*connection.jobs, *connection.local_jobs]:
            self.cancel(connection, number)
        for sender in self._senders.values():
            sender.send(Chunk(Stamp(connection.session, 0, 0, 0), 0, Left()))

    def announce_death(self, seat: Seat) -> None:
        """Have the stages free all that they keep for the sessions of another gateway."""
        gone = Gone(seat.numbers.start, seat.numbers.stop)
        for sender in self._senders.values():
            sender.send(Chunk(Stamp(0, 0, 0, 0), 0, gone))

    def expect(self, stages: Collection[str]) -> None:
        for name in stages:
            self._senders[name].send(Chunk(Stamp(0, 0, 0, 0), 0, Expect()))

    def start(
        self,
        connection: Connection,
        number: int,
        payload: Payload,
        urgency: Urgency,
        *,
        turn: int,
        epoch: int,
    ) -> None:
        if isinstance(payload, Say) and (outcomes := self.cached.get(self.as_voiced(payload))):
            for outcome in outcomes:
                connection.deliver(number, outcome)
            return
        if stage := self._local.get(type(payload)):
            serving = serve_locally(stage, payload, partial(connection.deliver, number))
            connection.local_jobs[number] = asyncio.create_task(serving)
            return
        if (path := connection.paths.get(kind := type(payload).__name__)) is None:
            connection.deliver(
                number, Failed(f"no edge in pipeline.edges carries the session's {kind}")
            )
            return
        # Each job gets a seed of its own, which follows from the session's and the turn.
        job_id = self._board.post(connection.seed << 20 | turn % (1 << 20))
        if job_id is None:
            connection.deliver(number, Failed("the server has too many jobs in progress"))
            return
        stamp = Stamp(connection.session, turn, epoch, job_id)
        self._jobs[job_id] = connection.jobs[number] = _Job(
            connection, number, stamp, path, urgency
        )
        self.steer(connection, number, urgency)
        self.feed(connection, number, payload)

    def feed(self, connection: Connection, number: int, payload: Payload | End) -> None:
        if (job := connection.jobs.get(number)) is None:
            return
        sender = self._senders[entry := job.path[0]]
        queued = self._queued[entry]
        if not (backlog_bytes := sender.backlog_bytes):
            queued.clear()
        elif max(backlog_bytes, 2 * queued[connection.session]) > _MAX_BACKLOG_BYTES:
            self._end(job, Failed(f"stage {entry} is not keeping up"))
            return
        if isinstance(payload, Prompt) and has_media(payload):
            job.prompt, payload = payload, connection.media.strip(payload)
        sender.send(Chunk(job.stamp, job.sent, payload))
        if added_bytes := sender.backlog_bytes - backlog_bytes:
            queued[connection.session] += added_bytes
        job.sent += 1

    def hurry(self) -> None:
        """Wake the stages for what has been fed to them, without waiting for their `gather_ms`."""
        for sender in self._senders.values():
            sender.flush()

    def steer(self, connection: Connection, number: int, urgency: Urgency) -> None:
        if (job := connection.jobs.get(number)) is None:
            return
        self._board.steer(job.stamp.job, urgency.deadline, urgency.priority, urgency.credit_ms)
        if job.urgency.credit_ms <= 0 < urgency.credit_ms:
            for stage in job.path:
                self._senders[stage].wake()
        job.urgency = urgency

    def cancel(self, connection: Connection, number: int) -> None:
        if task := connection.local_jobs.pop(number, None):
            task.cancel()
        if (job := connection.jobs.pop(number, None)) is None:
            return
        del self._jobs[job.stamp.job]
        self._board.retire(job.stamp.job)
        for stage in job.path:
            self._senders[stage].send(Chunk(job.stamp, 0, Cancelled()))

    async def run(self, payload: Payload, timeout_s: float) -> list[Outcome]:
        """Run a job of the server's own. Return its outputs, and last how it ended."""
        arrivals: asyncio.Queue[Outcome] = asyncio.Queue()
        connection = self.connect(0, lambda _, outcome: arrivals.put_nowait(outcome))
        try:
            self.start(connection, 1, payload, Urgency(time.monotonic()), turn=0, epoch=0)
            self.feed(connection, 1, End())
            async with asyncio.timeout(timeout_s):
                outcomes = [await arrivals.get()]
                while isinstance(outcomes[-1], Payload):
                    outcomes.append(await arrivals.get())
            return outcomes
        except TimeoutError:
            return [Failed(f"the models did not finish in {timeout_s:g} s")]
        finally:
            self.disconnect(connection)

    def fail_jobs_at(self, stages: Collection[str], message: str) -> None:
        for job in list(self._jobs.values()):
            if job.stamp.job in self._jobs and any(stage in stages for stage in job.path):
                self._end(job, Failed(message))

    def close(self) -> None:
        for sender in self._senders.values():
            sender.close()
        for receiver in self._receivers:
            receiver.close()

    def _take(self, stage: str, batch: list[Chunk[Payload | Signal]]) -> None:
        for chunk in batch:
            if (job := self._jobs.get(chunk.stamp.job)) is None:
                continue
            match chunk.body:
                case Failed():
                    self._end(job, chunk.body)
                case Resend():
                    self._resend(job)
                case _ if chunk.seq != job.received[stage]:
                    self._end(job, Failed(chunks.gap(chunk.seq, job.received[stage])))
                case Payload():
                    job.received[stage] += 1
                    job.connection.deliver(job.number, chunk.body)
                case End(reason, parts):
                    job.ended += Fraction(1, parts)
                    if job.ended >= 1:
                        self._end(job, End(reason))

    def _resend(self, job: _Job) -> None:
        """Start the job afresh, with all its media. The session sees nothing of this."""
        assert job.prompt
        connection, number, stamp = job.connection, job.number, job.stamp
        self.cancel(connection, number)
        connection.media = MediaCache()
        self.start(connection, number, job.prompt, job.urgency, turn=stamp.turn, epoch=stamp.epoch)
        if job.sent > 1:
            self.feed(connection, number, End())

    def _end(self, job: _Job, outcome: End | Failed) -> None:
        self.cancel(job.connection, job.number)
        job.connection.deliver(job.number, outcome)
