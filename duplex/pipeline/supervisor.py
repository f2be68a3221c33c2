"""Keeping one stage process alive."""

import asyncio
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable

import msgspec
import structlog

from duplex.pipeline.plan import Plan, Report

_FIRST_BACKOFF_S = 0.1
_LONGEST_BACKOFF_S = 30.0


class StartError(Exception):
    """A stage could not be started. The message says which, and why."""


class Supervisor:
    """Runs a plan in a child process, and again whenever that dies."""

    def __init__(self, plan: Plan, on_death: Callable[[list[str], str], None]) -> None:
        self._plan = plan
        self._on_death = on_death
        self.stages = [stage.name for stage in plan.stages]
        self._label = f"stage {'+'.join(self.stages)}"
        self._process: asyncio.subprocess.Process | None = None
        self.trouble: str | None = f"{self._label} is starting"
        """Why the stages cannot serve now, or None if they can."""

    async def start(self) -> None:
        """Return when the process is warm. Raises `StartError`."""
        rings = [
            ring
            for stage in self._plan.stages
            for ring in (*stage.wiring.inbound.values(), *stage.wiring.outbound.values())
        ]
        fds = [self._plan.board, *(stage.wiring.meter for stage in self._plan.stages)]
        began = time.monotonic()
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "duplex.pipeline.worker"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            pass_fds=[*fds, *{fd for ring in rings for fd in ring.fds}],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            # Ctrl-C is for the server, which then ends its stages in order. A new session would
            # do that too, but Linux shares the cores equally among sessions, whatever their nice.
            preexec_fn=os.setpgrp,
        )
        assert process.stdin
        assert process.stdout
        process.stdin.write(msgspec.json.encode(self._plan) + b"\n")
        if line := await process.stdout.readline():
            error = msgspec.json.decode(line, type=Report).error
        else:
            error = f"{self._label} {_describe(await process.wait())} while loading"
        if error:
            await self.stop()
            raise StartError(error)
        self.trouble = None
        took_s = round(time.monotonic() - began, 1)
        structlog.get_logger().info("stage warm", stages=self.stages, pid=process.pid, s=took_s)

    async def watch(self) -> None:
        """Restart the process each time it dies, until cancelled."""
        log = structlog.get_logger(stages=self.stages)
        backoff_s = _FIRST_BACKOFF_S
        while True:
            if self._process:
                warm_since = time.monotonic()
                death = f"{self._label} {_describe(await self._process.wait())}"
                self.trouble = f"{death} and is restarting"
                log.error("stage died", cause=death)
                await self.stop()
                self._on_death(self.stages, death)
                if time.monotonic() - warm_since > _LONGEST_BACKOFF_S:
                    backoff_s = _FIRST_BACKOFF_S
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, _LONGEST_BACKOFF_S)
            try:
                await self.start()
            except (StartError, OSError) as error:
                self.trouble = str(error)
                log.error("stage failed to restart", cause=self.trouble)

    async def stop(self) -> None:
        """Kill the process and any that it started. A stage holds nothing that needs saving."""
        if process := self._process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
            assert process.stdin
            process.stdin.close()
            self._process = None


def _describe(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
