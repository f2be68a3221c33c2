"""The real scheduler and actors in virtual time, with stages that only take time.

The costs are in seconds of one lane, and in about the proportions of the default cascade's.
"""

import heapq
import itertools
import random
from collections import Counter, deque
from types import SimpleNamespace

from duplex import BatchStage, BatchStageConfig
from duplex.ipc.board import BoardWriter
from duplex.pipeline.chunks import Chunk, End, Stamp
from duplex.pipeline.meter import Meter
from duplex.pipeline.plan import Wiring
from duplex.pipeline.priority import Priority
from duplex.pipeline.worker import batch_actor, scheduler, stage_actor
from duplex.stage.payloads import Prompt, Say, Speech, Text, Transcript, Utterance, Voice

RATE_HZ, TOKEN_S, RESERVE_S, RUN_AHEAD_S = 100, 0.25, 0.6, 3.0
WIDE_SPEED = 1.5


class Costly(BatchStage):
    def __init__(self, crowd):
        self.crowd = crowd

    def step(self, jobs):
        self.crowd.widths[self.alone] += 1
        self.crowd.now += self.work(jobs) * self.crowd.slowness / (WIDE_SPEED if self.alone else 1)


class Asr(Costly):
    takes = (Utterance,)

    def open(self, job):
        return None

    def work(self, jobs):
        jobs[0].emit(Transcript(""))
        jobs[0].finish()
        return 0.3


class Llm(Costly):
    takes = (Prompt,)

    def open(self, job):
        return SimpleNamespace(left=job.inbox.pop().max_tokens, is_read=False)

    def is_ready(self, job):
        return True

    def work(self, jobs):
        cost_s = 0.006 + sum(0.009 if job.state.is_read else 0.13 for job in jobs)
        for job in jobs:
            job.emit(Say("word", Voice()))
            job.state.left, job.state.is_read = job.state.left - 1, True
            if not job.state.left:
                job.finish()
        return cost_s


class Tts(Costly):
    """It plans a clause when all its words have come, and voices it in slices."""

    takes = (Say,)

    def open(self, job):
        return SimpleNamespace(clause=4, planned_s=0.0, slice_s=0.4)

    def is_ready(self, job):
        return job.state.planned_s > 0 or len(job.inbox) > job.state.clause or job.input_ended

    def work(self, jobs):
        [job], cost_s = jobs, 0.0
        state = job.state
        if not state.planned_s:
            words = [job.inbox.pop() for _ in range(min(state.clause, len(job.inbox)))]
            state.planned_s, state.clause = len(words) * TOKEN_S, self.crowd.random.randint(6, 18)
            cost_s = 0.035 * state.planned_s
            if words and state.slice_s > 0.4:
                return cost_s
        if length_s := min(state.slice_s, state.planned_s):
            job.emit(Speech(bytes(2 * round(length_s * RATE_HZ)), RATE_HZ, []))
        state.planned_s, state.slice_s = state.planned_s - length_s, min(1, 2 * state.slice_s)
        if job.input_ended and not (job.inbox or state.planned_s):
            job.finish()
        return cost_s + 0.015 + 0.085 * length_s


class OnCpu(BatchStageConfig, frozen=True, kw_only=True):
    def batches_freely(self):
        return False


class Caller:
    """It asks, plays the reply as it comes, thinks, and asks again."""

    def __init__(self, crowd, session):
        self.crowd, self.session, self.job = crowd, session, None

    def ask(self):
        self.asked_at, self.dry_at, self.has_stalled = self.crowd.now, None, False
        self._start("asr", Utterance(b""))

    def take(self, body):
        crowd = self.crowd
        match body:
            case Transcript():
                self._start("llm", Prompt([], max_tokens=crowd.random.randint(16, 44)))
            case Speech(pcm):
                if is_first := self.dry_at is None:
                    crowd.waits_s.append(crowd.now - self.asked_at)
                self.has_stalled |= not is_first and crowd.now > self.dry_at
                self.dry_at = max(crowd.now, self.dry_at or 0) + len(pcm) / 2 / RATE_HZ
                self._pace(self.job)
            case End():
                self._retire()
                crowd.stalls.append(self.has_stalled)
                crowd.call_later(self.dry_at - crowd.now + crowd.random.uniform(3, 6), self.ask)

    def _pace(self, job):
        crowd = self.crowd
        if job == self.job:
            room_s = RUN_AHEAD_S - (self.dry_at - crowd.now)
            crowd.board.steer(job, self.dry_at, Priority.REALTIME, round(1000 * room_s))
            crowd.scheduler.wake()
            if room_s < 0.001:
                crowd.call_later(0.01 - room_s, self._pace, job)

    def _retire(self):
        if self.job:
            self.crowd.board.retire(self.job)
            del self.crowd.owners[self.job]
        self.job = None

    def _start(self, stage, payload):
        self._retire()
        self.job = self.crowd.board.post(0)
        self.crowd.owners[self.job] = self
        self.crowd.board.steer(self.job, self.asked_at, Priority.INTERACTIVE, 3000)
        self.crowd.carry(stage, Chunk(Stamp(self.session, 0, 0, self.job), 0, payload))


class Crowd:
    """Callers who all arrive together. It is also the clock, the event loop and the rings."""

    def __init__(self, monkeypatch, callers, slowness, seed=0):
        self.now, self.slowness, self.random = 0.0, slowness, random.Random(seed)
        self.waits_s, self.stalls, self.owners = [], [], {}
        self.widths = Counter()
        self._agenda, self._order, self._rings = [], itertools.count(), deque()
        for module in (batch_actor, scheduler, stage_actor):
            clock = SimpleNamespace(monotonic=lambda: self.now, thread_time=lambda: self.now)
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setattr(scheduler, "asyncio", SimpleNamespace(get_running_loop=lambda: self))
        monkeypatch.setattr(stage_actor, "Sender", self._sender)
        self.board, self.scheduler = BoardWriter.create(1024), scheduler.Scheduler(lanes=2)
        self.actors = {}
        for name, kind, to, keys in (
            ("tts", Tts, "session", {"batch_size": 1, "max_streams": 6}),
            ("llm", Llm, "tts", {}),
            ("asr", Asr, "session", {"batch_size": 1}),
        ):
            routes = {each.__name__: [to] for each in (Speech, Say, Text, Transcript)}
            wiring = Wiring({}, {to: to, "session": "session"}, routes, Meter.create().fd)
            parts = wiring, self.board, OnCpu(kind="", **keys), RESERVE_S, self.scheduler.wake
            self.actors[name] = batch_actor.BatchActor(name, kind(self), *parts)
        self.scheduler.actors += self.actors.values()
        for session in range(callers):
            self.call_later(self.random.uniform(0, 1), Caller(self, session).ask)

    @property
    def demand_s(self):
        return sum(actor.meter.demand_s for actor in self.actors.values())

    def run(self, seconds):
        until = self.now + seconds
        while self._agenda[0][0] < until:
            at, _, action, arguments = heapq.heappop(self._agenda)
            self.now = max(self.now, at)
            action(*arguments)
            while self._rings:
                to, chunk = self._rings.popleft()
                if to != "session":
                    self.actors[to]._take([chunk])
                elif owner := self.owners.get(chunk.stamp.job):
                    owner.take(chunk.body)
        self.now = max(self.now, until)
        return self

    def carry(self, to, chunk):
        self._rings.append((to, chunk))

    def call_later(self, delay_s, action, *arguments):
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._order), action, arguments))
        return SimpleNamespace(cancel=lambda: None)

    def call_soon(self, action):
        self.call_later(0, action)

    def run_in_executor(self, _, step):
        began_at = self.now
        step()
        took_s, self.now = self.now - began_at, began_at
        return SimpleNamespace(add_done_callback=lambda then: self.call_later(took_s, then))

    def _sender(self, to, _):
        def flush():
            """A session hears of its audio at once, even if a step then takes the clock on."""
            for entry in [entry for entry in self._rings if entry[0] == "session"]:
                self._rings.remove(entry)
                if owner := self.owners.get(entry[1].stamp.job):
                    owner.take(entry[1].body)

        send = lambda chunk: self.carry(to, chunk)  # noqa: E731
        return SimpleNamespace(send=send, flush=flush, backlog_bytes=0)
