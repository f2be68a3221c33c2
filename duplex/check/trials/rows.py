"""Sample jobs are run through a stage directly, as rows, with no ring and no scheduler."""

import asyncio
import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Any

from msgspec.structs import replace

from duplex.check import machine
from duplex.check.findings import Timing
from duplex.stage.checking import Sample
from duplex.stage.contract import BatchStage, EndReason, Stage, StageError, StreamStage
from duplex.stage.payloads import Payload, Prompt

_MAX_STEPS = 200_000
_sessions = itertools.count(1)


class Row:
    """A `Row` is a job that keeps what its stage gives. Each is a session of its own."""

    def __init__(self, stage: Stage, sample: Sample, seed: int) -> None:
        self.session, self.seed, self.sample = next(_sessions), seed, sample
        self.state: Any = None
        self.inbox: deque[Any] = deque()
        self.input_ended = self.is_open = self.is_done = False
        self.outputs: list[Payload] = []
        self.failure: str | None = None
        self._gives = stage.gives

    def own(self, payload: Payload) -> Payload:
        """A prompt names its session, or it would find an earlier run's in the prefix cache."""
        is_prompt = isinstance(payload, Prompt)
        return replace(payload, session=f"check-{self.session}") if is_prompt else payload

    def emit(self, payload: Payload) -> None:
        if type(payload) not in self._gives:
            self.fail(f"it gave a {type(payload).__name__}, which is not among its `gives`")
        elif not self.is_done:
            self.outputs.append(payload)

    def finish(self, reason: EndReason | None = None) -> None:
        self.is_done = True

    def fail(self, message: str) -> None:
        self.failure, self.is_done = message, True


async def run_rows(
    stage: Stage, samples: dict[int, Sample], stall_s: float
) -> tuple[list[list[Payload]], Timing]:
    """Run the samples together, each with its key as its seed. Raises `StageError`."""
    rows = [Row(stage, sample, seed) for seed, sample in samples.items()]
    run = _Steps(stage, rows, stall_s) if isinstance(stage, BatchStage) else None
    if run:
        await run.feed([row.sample.opening for row in rows])
    began_at, cpu_s = time.monotonic(), _cpu_s(stage)
    if run:
        steps_s = await run.finish()
    else:
        assert isinstance(stage, StreamStage)
        each_row = await asyncio.gather(*(_serve(stage, row, stall_s) for row in rows))
        steps_s = [*itertools.chain(*each_row)]
    took_s, cpu_s = time.monotonic() - began_at, _cpu_s(stage) - cpu_s
    for row in rows:
        stage.leave(row.session)
    call_s, steps_s = statistics.fmean(row.sample.call_s for row in rows), steps_s or [0]
    mean_s = statistics.fmean(steps_s)
    batches = tuple(run.batches) if run else ()
    timing = Timing(len(rows), mean_s, max(steps_s), took_s / call_s, cpu_s / call_s, batches)
    return [row.outputs for row in rows], timing


def _cpu_s(stage: Stage) -> float:
    """An engine that does its own batching may do it in processes of its own."""
    return machine.own_usage()[1] if isinstance(stage, StreamStage) else time.process_time()


def _raise_failure(row: Row) -> None:
    if row.failure is not None:
        raise StageError(f"a job failed: {row.failure}")


class _Steps:
    """`_Steps` gives each row of a batch stage a payload, and steps until none is ready."""

    def __init__(self, stage: BatchStage[Any], rows: Sequence[Row], stall_s: float) -> None:
        self._stage, self._rows, self._stall_s = stage, rows, stall_s
        self._steps_s: list[float] = []
        self.batches: list[int] = []

    async def feed(self, inputs: Sequence[Sequence[Payload]]) -> None:
        for tick in itertools.zip_longest(*inputs):
            for row, payload in zip(self._rows, tick, strict=True):
                if payload is not None and not row.is_done:
                    row.inbox.append(row.own(payload))
                    if not row.is_open:
                        row.state, row.is_open = self._stage.open(row), True
            await self._settle()

    async def finish(self) -> list[float]:
        """Run all that follows the opening, and return the time of each of those steps."""
        self._steps_s.clear()
        self.batches.clear()
        await self.feed([row.sample.payloads for row in self._rows])
        for row in self._rows:
            row.input_ended = row.sample.ends
        await self._settle()
        if any(row.is_open and row.input_ended for row in self._rows):
            raise StageError("a job's input had ended, but it was neither ready nor finished")
        for row in self._rows:
            row.finish()
        self._close_finished()
        return self._steps_s

    async def _settle(self) -> None:
        idle_s = 0.0
        while rows := self._close_finished():
            if ready := [row for row in rows if self._stage.is_ready(row)]:
                began_at = time.monotonic()
                self._stage.step(ready)
                self._steps_s.append(time.monotonic() - began_at)
                self.batches.append(len(ready))
                if len(self._steps_s) > _MAX_STEPS:
                    raise StageError(f"its jobs were still ready after {_MAX_STEPS} steps")
            elif (wake_at := self._stage.wake_at()) == math.inf:
                return
            elif idle_s > self._stall_s:
                raise StageError(f"no job was ready for {self._stall_s:g} s")
            else:
                began_at = time.monotonic()
                await asyncio.sleep(min(max(0, wake_at - began_at), self._stall_s))
                idle_s += time.monotonic() - began_at

    def _close_finished(self) -> list[Row]:
        """Return the rows that are still open."""
        for row in self._rows:
            _raise_failure(row)
            if row.is_open and row.is_done:
                row.is_open = False
                self._stage.close(row)
        return [row for row in self._rows if row.is_open]


async def _serve(stage: StreamStage, row: Row, stall_s: float) -> list[float]:
    """A stream stage's steps cannot be seen, so the wait for each output is taken as one."""

    async def inputs() -> AsyncIterator[Payload]:
        for payload in (*row.sample.opening, *row.sample.payloads):
            yield row.own(payload)

    loop = asyncio.get_running_loop()
    times = [time.monotonic()]
    try:
        async with asyncio.timeout(stall_s) as deadline:
            async for output in stage.serve(inputs(), row.seed):
                deadline.reschedule(loop.time() + stall_s)
                if isinstance(output, Payload):
                    times.append(time.monotonic())
                    row.emit(output)
    except TimeoutError:
        raise StageError(f"a job gave nothing for {stall_s:g} s") from None
    _raise_failure(row)
    return [later - earlier for earlier, later in itertools.pairwise(times)]
