"""The stages of one process share its cores. Of all their jobs, the most urgent goes first.

A step with many threads is quickest for one caller, but its threads wait for each other, and all
stand still whenever one is pushed aside. So only a lone caller who is waiting gets such steps.
Otherwise the cores are split into lanes, and different stages step side by side.

Bulk work, such as a long prompt or a flood of requests, stands aside while an ordinary turn is
being answered, so that one caller cannot hold up another. Sessions take turns at it.
"""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from duplex.pipeline.priority import SLACK_S, URGENT_S, Priority
from duplex.pipeline.worker.batch_actor import BatchActor, Claim, rank
from duplex.pipeline.worker.head_start import HeadStarts

# A caller who has had work this lately is likely to have more before a wide step would be over.
_RECENT_S = 1.0
# A turn leaves the process between its recognition and its answer. Bulk work must not slip in then.
_HANDOVER_S = 0.05
_MIN_LEAD_S = 0.2  # a reply with less audio in hand is about to stall, and so is waited for
_TIMER_GRAIN_S = 0.002

Claims = dict[BatchActor, list[Claim]]


class _Step(NamedTuple):
    """A `_Step` is one stage's work on one batch."""

    actor: BatchActor
    sessions: list[int]
    began_at: float
    share: float
    """The share of the cores that it has."""
    is_awaited: bool


class Scheduler:
    """A `Scheduler` decides which stage steps next, and on how many of the cores."""

    def __init__(self, lanes: int) -> None:
        self.actors: list[BatchActor] = []
        """A job that is ready in several is stepped in the first."""
        self._loop = asyncio.get_running_loop()
        self._lanes = lanes
        self._threads = ThreadPoolExecutor(lanes)
        self._running: list[_Step] = []
        self._ended: list[_Step] = []
        self._claimed_at: dict[int, float] = {}
        self._bulk_resumes_at = 0.0
        self._head_starts = HeadStarts()
        self._due = False
        self._alarm: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        # Once per turn of the event loop, so the rings are drained between any two steps.
        if not self._due:
            self._due = True
            self._loop.call_soon(self._dispatch)

    @property
    def busy_since(self) -> float:
        """When the oldest step that is still in a lane began. With none, the time now."""
        return min((step.began_at for step in self._running), default=time.monotonic())

    def _dispatch(self) -> None:
        self._due = False
        now = time.monotonic()
        self._head_starts.give(self.actors, now)
        claims = {actor: ready for actor in self.actors if (ready := actor.claims(now))}
        if any(step.is_awaited for step in self._running + self._ended) or any(
            _is_awaited(ready[0]) for ready in claims.values()
        ):
            self._bulk_resumes_at = now + _HANDOVER_S
        self._account(claims, now)
        wake_ats = [actor.wake_at() for actor in self.actors if actor not in claims]
        if now < self._bulk_resumes_at and (bulk := [a for a in claims if claims[a][0].is_bulk]):
            wake_ats.append(self._bulk_resumes_at + _TIMER_GRAIN_S)
            claims = {actor: ready for actor, ready in claims.items() if actor not in bulk}
        self._set_alarm(wake_ats, now)
        queue = sorted(claims, key=lambda actor: rank(claims[actor][0]))
        if self._is_wide([claims[actor] for actor in queue], now) and queue and not self._running:
            step = self._begin(queue[0], claims[queue[0]], now, alone=True)
            step.actor.run_step()
            self._end(step)
            return
        for actor in queue[: self._lanes - len(self._running)]:
            step = self._begin(actor, claims[actor], now, alone=False)
            running = self._loop.run_in_executor(self._threads, actor.run_step)
            running.add_done_callback(partial(self._end, step))

    def _set_alarm(self, wake_ats: list[float], now: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        at = min((at for at in wake_ats if at > now), default=math.inf)
        self._alarm = self._loop.call_later(at - now, self.wake) if at < math.inf else None

    def _is_wide(self, queue: list[list[Claim]], now: float) -> bool:
        """Whether the first stage in the queue should have all the cores."""
        if self._lanes == 1 or len(self.actors) == 1:
            return True
        lately = {session: at for session, at in self._claimed_at.items() if now - at < _RECENT_S}
        ordinary = (claim for ready in queue for claim in ready if not claim.is_bulk)
        self._claimed_at = lately | {claim.job.session: now for claim in ordinary}
        return len(self._claimed_at) <= 1 and not (queue and self._has_lead(queue[0][0]))

    def _has_lead(self, claim: Claim) -> bool:
        """Whether the job is for a reply that has some audio in hand."""
        voiced = (job.stamp.job for actor in self.actors for job in actor.jobs() if job.speech_s)
        return claim.due_in_s > _MIN_LEAD_S and claim.job.stamp.job in voiced

    def _begin(self, actor: BatchActor, claims: list[Claim], now: float, *, alone: bool) -> _Step:
        sessions = [job.session for job in actor.begin_step(claims, alone=alone)]
        share = 1 if alone else 1 / self._lanes
        self._running.append(step := _Step(actor, sessions, now, share, _is_awaited(claims[0])))
        return step

    def _end(self, step: _Step, *_: object) -> None:
        self._running.remove(step)
        self._ended.append(step)
        step.actor.end_step(step.share)
        self.wake()

    def _account(self, claims: Claims, now: float) -> None:
        """Only now is it known who had to wait for the steps that have just ended."""
        if not self._ended:
            return
        served = {session for step in self._ended + self._running for session in step.sessions}
        queued = {
            actor
            for actor, ready in claims.items()
            if any(c.due_in_s <= URGENT_S and c.job.session not in served for c in ready)
        }
        for actor, sessions, began_at, share, _ in self._ended:
            # No other lane can help those who wait for this very stage.
            crowding = 1 if actor in queued else share * bool(queued)
            actor.meter.note_step(len(sessions), now - began_at, crowding=crowding)
        self._ended.clear()


def _is_awaited(claim: Claim) -> bool:
    return not claim.is_bulk and claim.due_in_s <= SLACK_S[Priority.SPECULATIVE]
