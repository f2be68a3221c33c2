"""A process of stages is kept alive like any other, and can also be put to sleep."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection

import msgspec

from duplex.pipeline.host.supervisor import StartError, Supervisor
from duplex.pipeline.plan import PULSE, SLEEP, WAKE, ProcessPlan

AWAKE, RESTING, UNLOADED = 0, 1, 2
"""These are the levels of sleep. A resting process has kept its weights, in host memory."""


class StageSupervisor(Supervisor):
    """A `StageSupervisor` keeps a process of stages alive. They hold nothing that needs saving."""

    kind = "stage"
    module = "duplex.pipeline.worker"

    def __init__(
        self, plan: ProcessPlan, hang_timeout_s: float, on_death: Callable[[list[str], str], None]
    ) -> None:
        self.stages = [stage.name for stage in plan.stages]
        super().__init__("+".join(self.stages), hang_timeout_s, stages=self.stages)
        self._process_plan = plan
        self._on_death = on_death
        self.level = AWAKE

    @property
    def is_warm(self) -> bool:
        return super().is_warm and not self.level

    @property
    def trouble(self) -> str | None:
        return None if self.level else super().trouble

    async def sleep(self, level: int, timeout_s: float) -> None:
        """A process that cannot rest is unloaded instead, so its memory is always freed."""
        began = time.monotonic()
        await self.stop_watching()
        if self._is_steady():
            self._deaths_in_a_row = 0
        self.level = level if self.is_warm else UNLOADED
        self._on_death(self.stages, "the server has gone to sleep")
        if self.level == RESTING and (cause := await self._order(SLEEP, timeout_s)):
            self._log.warning("stage is unloaded, as it cannot sleep at level 1", cause=cause)
            self.level = UNLOADED
        if self.level == RESTING:
            self._watching = asyncio.create_task(self._watch_rest())
        else:
            await self.stop()
        self._log.info("stage asleep", sleep_level=self.level, s=round(time.monotonic() - began, 2))

    async def wake(self, timeout_s: float) -> None:
        """Return when the stages can serve. Raises `StartError`, and they are then unloaded."""
        began = time.monotonic()
        await self.stop_watching()
        if self.level == RESTING and (cause := await self._order(WAKE, timeout_s)):
            self._log.warning("stage is loaded anew, as it cannot wake from level 1", cause=cause)
            self.level = UNLOADED
        if self.level == UNLOADED:
            await self.stop()
            try:
                await asyncio.wait_for(self.start(), timeout_s)
            except OSError as error:  # which a timeout is, too
                await self.stop()
                cause = str(error) or f"it took over {timeout_s:g} s (sleep.timeout_s)"
                raise StartError(f"{self._label} failed to load: {cause}") from None
        self.level = AWAKE
        self.begin_watching()
        self._log.info("stage awake", s=round(time.monotonic() - began, 2))

    async def _watch_rest(self) -> None:
        """A resting process is the first that a system short of memory kills. It is not needed."""
        assert self._process
        await self._process.wait()
        self._log.warning("stage has ended in its sleep, and will be loaded anew")
        self.level = UNLOADED
        await self.stop()

    async def _order(self, order: bytes, timeout_s: float) -> str | None:
        """Return why the process has not obeyed, or None if it has."""
        process = self._process
        if not (process and process.stdin and process.stdout) or process.stdin.is_closing():
            return "its process has died"
        process.stdin.write(order)
        try:
            line = await asyncio.wait_for(process.stdout.readline(), timeout_s)
        except TimeoutError:
            return f"it did not answer in {timeout_s:g} s (sleep.timeout_s)"
        if not line.endswith(b"\n"):
            return "its process has died"
        error: str | None = msgspec.json.decode(line.lstrip(PULSE))
        return error

    def _plan(self) -> contextlib.AbstractContextManager[tuple[bytes, Collection[int]]]:
        plan = self._process_plan
        fds = {plan.board}
        for wiring in (stage.wiring for stage in plan.stages):
            rings = (*wiring.inbound.values(), *wiring.outbound.values())
            fds |= {wiring.meter, *(fd for ring in rings for fd in ring.fds)}
        return contextlib.nullcontext((msgspec.json.encode(plan) + b"\n", fds))

    async def _bury(self, death: str) -> None:
        self._on_death(self.stages, death)
