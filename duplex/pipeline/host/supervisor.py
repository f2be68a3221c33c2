"""Each child process has a supervisor, which keeps it alive."""

import asyncio
import contextlib
import math
import os
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection

import msgspec
import structlog

from duplex.pipeline.plan import PULSE_S

_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 30.0
_STEADY_S = 60.0  # a process that has served this long has left its earlier deaths behind
_CRASH_LOOP_DEATHS = 3


class StartError(Exception):
    """A stage could not be started. The message says which, and why."""


class Supervisor(ABC):
    """A `Supervisor` runs a module in a child process, and again whenever that dies or hangs.

    The child reads its plan from standard input, and exits when that ends. On standard output it
    reports an error or null, and then gives a pulse.
    """

    kind: str
    module: str
    max_restart_s: float | None = None

    def __init__(self, name: str, hang_timeout_s: float, **log_fields: object) -> None:
        self._hang_timeout_s = hang_timeout_s
        self._label = f"{self.kind} {name}"
        self._log = structlog.get_logger(**log_fields)
        self._process: asyncio.subprocess.Process | None = None
        self._outage: str | None = f"{self._label} is starting"
        self._warm_at = math.inf
        self._watching: asyncio.Task[None] | None = None
        self._deaths_in_a_row = 0
        self._last_death = ""
        self.deaths = 0

    @abstractmethod
    def _plan(self) -> contextlib.AbstractContextManager[tuple[bytes, Collection[int]]]:
        """Give a new process's plan and the descriptors that it inherits, while it is started."""

    @abstractmethod
    async def _bury(self, death: str) -> None:
        """Clear up after a process that has died, before the next is started."""

    @property
    def is_warm(self) -> bool:
        return self._outage is None

    @property
    def trouble(self) -> str | None:
        """Why new callers had better go elsewhere, or None. Anyone may read it at /health."""
        if self._deaths_in_a_row >= _CRASH_LOOP_DEATHS and not self._is_steady():
            cause = self._outage or self._last_death
            return f"a crash loop, with {self._deaths_in_a_row} deaths in a row: {cause}"
        return self._outage

    async def start(self) -> None:
        """Return when the process is warm. Raises `StartError`."""
        began = time.monotonic()
        with self._plan() as (plan, fds):
            self._process = process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", self.module),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                pass_fds=list(fds),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                # Ctrl-C is for the server, which then ends its children in order. A new session
                # would do that too, but Linux shares the cores equally among sessions.
                preexec_fn=os.setpgrp,
            )
        assert process.stdin
        assert process.stdout
        process.stdin.write(plan)
        if line := await process.stdout.readline():
            error = msgspec.json.decode(line)
        else:
            error = f"{self._label} {_describe(await process.wait())} while loading"
        if error:
            await self.stop()
            raise StartError(error)
        self._outage, self._warm_at = None, time.monotonic()
        took_s = round(self._warm_at - began, 1)
        self._log.info(f"{self.kind} warm", pid=process.pid, s=took_s)

    def begin_watching(self) -> None:
        self._watching = asyncio.create_task(self.watch())

    async def stop_watching(self) -> None:
        """From now on, a process that ends or falls silent has not died, and is not restarted."""
        if watching := self._watching:
            watching.cancel()
            await asyncio.wait([watching])

    async def watch(self) -> None:
        """Restart the process each time it dies or hangs, until cancelled."""
        backoff_s = _FIRST_BACKOFF_S
        while True:
            if self._process:
                death = f"{self._label} {await end_of(self._process, self._hang_timeout_s)}"
                self._log.error(f"{self.kind} died", cause=death)
                if self._is_steady():
                    backoff_s, self._deaths_in_a_row = _FIRST_BACKOFF_S, 0
                self.deaths += 1
                self._deaths_in_a_row += 1
                self._last_death, self._outage = death, f"{death} and is restarting"
                await self.stop()
                await self._bury(death)
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)
            try:
                await asyncio.wait_for(self.start(), self.max_restart_s)
            except (StartError, OSError) as error:
                await self.stop()
                self._outage = f"{self._label} failed to restart; the server's log says why"
                self._log.error(f"{self.kind} failed to restart", cause=str(error) or "it hung")

    async def stop(self) -> None:
        """Kill the process and any that it started."""
        if process := self._process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
            assert process.stdin
            process.stdin.close()
            self._process = None

    async def finish(self) -> None:
        """End the process for good."""
        await self.stop()

    def _is_steady(self) -> bool:
        return self.is_warm and time.monotonic() - self._warm_at > _STEADY_S


@contextlib.asynccontextmanager
async def supervising(supervisors: Collection[Supervisor]) -> AsyncIterator[None]:
    """Start the processes together, keep them alive, and then end them. Raises `StartError`."""
    # Plain tasks: a task group would wrap a `StartError`, and whatever our caller raises.
    tasks = [asyncio.create_task(supervisor.start()) for supervisor in supervisors]
    try:
        await asyncio.gather(*tasks)
        for supervisor in supervisors:
            supervisor.begin_watching()
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(supervisor.stop_watching() for supervisor in supervisors))
        await asyncio.gather(*(supervisor.finish() for supervisor in supervisors))


async def end_of(process: asyncio.subprocess.Process, hang_timeout_s: float) -> str:
    """Wait until the process has died or hung, and say which."""
    assert process.stdout
    # Pulses are counted, not timed, so that a machine that has slept finds no stage hung.
    missed = 0
    while missed * PULSE_S <= hang_timeout_s:
        try:
            async with asyncio.timeout(PULSE_S):
                if not await process.stdout.read(4096):
                    await process.wait()
            missed = 0
        except TimeoutError:
            missed += 1
        if process.returncode is not None:
            return _describe(process.returncode)
    return f"hung for {hang_timeout_s:g} s"


def _describe(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
