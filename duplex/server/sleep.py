"""Sleep mode frees the stages' memory, on request or when nobody calls, and takes it back.

A request only says which level each process should be at. One task brings the processes there, so
requests may be repeated and may cross, and the latest wins.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Literal

import structlog

from duplex.config.schema import SleepConfig
from duplex.pipeline.host.stage_supervisor import AWAKE, UNLOADED, StageSupervisor
from duplex.pipeline.host.supervisor import StartError
from duplex.session.events import RefusedError

WIND_UP_S = 3
"""Calls that the server cuts have this long for their last words, tools and report fields."""

State = Literal["awake", "draining", "asleep", "waking"]

_POLL_S = 0.1
_RETRY_S = 30
_FAILED = "the models could not be woken; the server's log says why"


class Sleep:
    """`Sleep` decides which stage processes sleep. A server has one, and gateways may call it."""

    def __init__(self, config: SleepConfig, supervisors: Sequence[StageSupervisor]) -> None:
        self.on_change: list[Callable[[], object]] = []
        """Each is told when a method of this object may have a new answer."""
        self._config = config
        self._wanted = dict.fromkeys(supervisors, AWAKE)
        # These were put to sleep by a request, perhaps to lend their GPU, so no caller wakes them.
        self._held: set[StageSupervisor] = set()
        self._failures: dict[StageSupervisor, str] = {}
        self._moving: list[StageSupervisor] = []
        self._asked = asyncio.Event()
        self._used_at = time.monotonic()
        self._cut_at = self._retry_at = math.inf
        self._is_cutting = False

    def put_to_sleep(self, stages: Collection[str], level: int, drain_s: float) -> None:
        """A process that sleeps more deeply stays as it is."""
        for each in self._processes(stages):
            self._held.add(each)
            self._failures.pop(each, None)
            self._wanted[each] = max(level, each.level)
        if self._to_sleep():
            self._cut_at = min(self._cut_at, time.monotonic() + drain_s)
        self._ask()

    def wake(self, stages: Collection[str]) -> bool:
        """Return False if all of the stages are awake, with no sleep ahead."""
        processes = self._processes(stages)
        is_needed = any(self._wanted[each] or not self._is_awake(each) for each in processes)
        self._held -= set(processes)
        self._rouse(processes)
        return is_needed

    def levels(self, stages: Collection[str], level: int) -> dict[str, int] | None:
        """Return the level of every stage that a request reaches, or None until it is fulfilled.

        Raises `RefusedError` if it will not be.
        """
        processes = self._processes(stages)
        if not level and (causes := [self._failures[p] for p in processes if p in self._failures]):
            raise RefusedError("wake_failed", "; ".join(causes))
        if all(p not in self._moving and _reaches(p.level, level) for p in processes):
            return {stage: each.level for each in processes for stage in each.stages}
        if not all(_reaches(self._wanted[each], level) for each in processes):
            raise RefusedError("superseded", "a later request has asked for something else")
        return None

    def is_closed(self) -> bool:
        """Whether a request has put any stage to sleep, or is about to. Newcomers are refused."""
        return bool(self._held)

    def welcome(self) -> bool:
        """Wake the stages for a user who is already counted. Return whether they are awake now."""
        self._used_at = time.monotonic()
        free = self._wanted.keys() - self._held
        if self._failures or any(self._wanted[each] for each in free):
            self._rouse(free)
        return all(map(self._is_awake, self._wanted))

    def is_ready(self) -> bool:
        """Whether those who were welcomed can be served. Raises `RefusedError` if they won't."""
        if self._held:  # even if they are awake, as no drain would end a call that began now
            raise asleep()
        if all(map(self._is_awake, self._wanted)):
            return True
        if self._failures:
            raise RefusedError("server_error", _FAILED)
        return False

    def must_end_calls(self) -> bool:
        return self._is_cutting

    def state(self) -> State:
        if all(map(self._is_awake, self._wanted)):
            return "draining" if self._held else "awake"
        return "asleep" if any(self._wanted.values()) else "waking"

    def trouble(self) -> str | None:
        """Why new callers had better go elsewhere, or None. Anyone may read it at /health."""
        if self._held:
            return "the server is going to sleep" if self._to_sleep() else "the server is asleep"
        return _FAILED if self._failures else None

    @asynccontextmanager
    async def running(self, users: Callable[[], int]) -> AsyncIterator[None]:
        """`users` counts the sessions and the requests that need the stages."""
        task = asyncio.create_task(self._run(users))
        try:
            yield
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def _run(self, users: Callable[[], int]) -> None:
        self._used_at = time.monotonic()
        while True:
            self._asked.clear()
            self._follow_the_clock(users())
            to_wake = [each for each, level in self._wanted.items() if each.level and not level]
            to_sleep = self._to_sleep()
            # A gateway that has hung never ends its calls, and must not keep the memory taken.
            is_drained = not users() or time.monotonic() > self._cut_at + WIND_UP_S
            # Sleep comes first, since what it frees may be needed for waking.
            if moving := to_sleep if to_sleep and is_drained else to_wake:
                self._moving = moving
                await asyncio.gather(*map(self._move, moving))
                self._moving, self._used_at = [], time.monotonic()
                self._tell()
                continue
            is_timed = to_sleep or self._failures or self._config.idle_s
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _POLL_S if is_timed else None)

    def _follow_the_clock(self, users: int) -> None:
        now, idle_s = time.monotonic(), self._config.idle_s
        if not self._to_sleep():
            self._cut_at = math.inf
        was_cutting, self._is_cutting = self._is_cutting, now >= self._cut_at
        if self._is_cutting and not was_cutting:
            self._tell()
        if self._failures and now >= self._retry_at:
            # No balancer sends a caller to try it, so the server stays unhealthy until we do.
            self._wanted |= dict.fromkeys(self._failures, AWAKE)
        # A stage that keeps dying must not look healthy for being asleep.
        if users or self._failures or any(each.trouble for each in self._wanted):
            self._used_at = now
        elif idle_s and now - self._used_at >= idle_s:
            self._wanted = {p: level or self._config.level for p, level in self._wanted.items()}

    async def _move(self, process: StageSupervisor) -> None:
        timeout_s, log = self._config.timeout_s, structlog.get_logger(stages=process.stages)
        if (level := self._wanted[process]) > process.level:
            await process.sleep(level, timeout_s)
        if level or not process.level:  # a request may have come since it was chosen
            return
        try:
            await process.wake(timeout_s)
            self._failures.pop(process, None)
        except StartError as error:
            log.error("stage failed to wake", cause=str(error))
            if process not in self._held:
                self._failures[process], self._retry_at = str(error), time.monotonic() + _RETRY_S
            self._wanted[process] = UNLOADED

    def _rouse(self, processes: Collection[StageSupervisor]) -> None:
        for each in processes:
            self._wanted[each] = AWAKE
            self._failures.pop(each, None)
        self._used_at = time.monotonic()
        self._ask()

    def _ask(self) -> None:
        if not self._to_sleep():
            self._cut_at, self._is_cutting = math.inf, False
        self._asked.set()
        self._tell()

    def _tell(self) -> None:
        for tell in self.on_change:
            tell()

    def _processes(self, stages: Collection[str]) -> list[StageSupervisor]:
        return [each for each in self._wanted if {*each.stages} & {*stages}]

    def _to_sleep(self) -> list[StageSupervisor]:
        return [each for each, level in self._wanted.items() if each.level < level]

    def _is_awake(self, process: StageSupervisor) -> bool:
        return not process.level and process not in self._moving


def asleep() -> RefusedError:
    cause = "the server has been put to sleep, and takes no calls until POST /v1/omni/wakeup"
    return RefusedError("server_asleep", cause)


def _reaches(level: int, asked: int) -> bool:
    return level >= asked if asked else not level
