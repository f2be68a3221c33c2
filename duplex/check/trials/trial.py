"""A trial loads one stage and exercises it. All of this runs in a child process."""

import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from duplex.check import machine
from duplex.check.findings import Timing
from duplex.check.trials import samples
from duplex.check.trials.comparison import Answer, Difference, difference
from duplex.check.trials.rows import run_rows
from duplex.config.kinds import find_kind
from duplex.memory import give_back_memory
from duplex.stage.checking import Sample
from duplex.stage.contract import Stage, StageConfig, StageError
from duplex.stage.payloads import Prompt

COMPARED_ROWS = 4
_OTHER_ROWS = COMPARED_ROWS + 1  # a row so much further on has another sample and seed
_HOPELESS_SHARE = 2  # of real time. More rows would take minutes and tell nothing.


class Loaded(NamedTuple):
    """`Loaded` is a trial's first result."""

    took_s: float
    taken_bytes: dict[str, int]


class Ran(NamedTuple):
    """`Ran` is the result of running the first so many rows together."""

    timing: Timing
    taken_bytes: dict[str, int]
    answers: list[Answer]
    outputs: list[Sample]
    """Each row's outputs, as a job for the next stage."""


class Alone(NamedTuple):
    """`Alone` has the answers of the first few rows, each of which had the stage to itself."""

    answers: list[Answer]


class Neighboured(NamedTuple):
    """`Neighboured` says how rows changed when the others of their batch were replaced."""

    change: Difference
    could_be_rounding: bool


@dataclass(frozen=True)
class Trial:
    """A `Trial` says what to load, and which numbers of rows to run."""

    config: StageConfig
    opening: Prompt
    counts: Sequence[int]
    stall_s: float
    inputs: Sequence[Sample] = ()
    """These are used if the stage has no samples, and takes nothing that a session sends."""
    compares: bool = False

    async def __call__(self) -> AsyncIterator[Loaded | Ran | Alone | Neighboured]:
        free, began_at = machine.free_bytes(), time.monotonic()
        stage = find_kind(self.config.kind)(self.config)
        await stage.warm(self.opening)
        give_back_memory()
        yield Loaded(time.monotonic() - began_at, _taken(free))
        if not (first := self._sample(stage, 0)):
            return
        if not stage.remote:  # the first use of a shape is slow
            await run_rows(stage, {0: first}, self.stall_s)
        count, small = 1, None
        for count in self.counts:
            yield (ran := await self._run(stage, range(count), free))
            small = ran if 1 < count <= COMPARED_ROWS else small
            if count > 1 and ran.timing.share > _HOPELESS_SHARE:
                break
        if self.compares:
            rows = range(min(count, COMPARED_ROWS))
            yield Alone([(await self._run(stage, [row], {})).answers[0] for row in rows])
            if small:
                yield await self._replace_neighbours(stage, small)

    async def _replace_neighbours(self, stage: Stage, first: Ran) -> Neighboured:
        """Steps of the same shapes round alike, so the rows that stay must give just the same."""
        rows = range(first.timing.rows)
        mixed = await self._run(stage, [row if row % 2 else row + _OTHER_ROWS for row in rows], {})
        change = difference(first.answers[1::2], mixed.answers[1::2])
        is_alike = self.config.has_fixed_shapes() and mixed.timing.batches == first.timing.batches
        if is_alike and not change.is_none:  # some kernels add up in another order each time
            is_alike = difference(first.answers, (await self._run(stage, rows, {})).answers).is_none
        return Neighboured(change, could_be_rounding=not is_alike)

    def _sample(self, stage: Stage, row: int) -> Sample | None:
        instructions = "".join(message.text for message in self.opening.messages)
        return (
            stage.sample(self.config, row)
            or samples.from_session(type(stage), instructions, row)
            or (self.inputs[row % len(self.inputs)] if self.inputs else None)
        )

    async def _run(self, stage: Stage, rows: Sequence[int], free: dict[str, int]) -> Ran:
        jobs = {row: sample for row in rows if (sample := self._sample(stage, row))}
        outputs, timing = await run_rows(stage, jobs, self.stall_s)
        if not any(outputs):
            raise StageError("its jobs gave nothing")
        answers = [Answer.of(map(stage.comparable, each)) for each in outputs[:COMPARED_ROWS]]
        if not all(answer.is_finite for answer in answers):
            raise StageError("it gave numbers that are not finite: is its dtype too narrow?")
        passed_on = [
            job._replace(opening=(), payloads=each)
            for job, each in zip(jobs.values(), outputs[:COMPARED_ROWS], strict=False)
        ]
        return Ran(timing, _taken(free), answers, passed_on)


async def randomised(config: StageConfig, folder: Path) -> AsyncIterator[StageConfig]:
    """Yield the config's variant with random weights, if it has one."""
    if variant := config.with_random_weights(folder):
        yield variant


def _taken(free: dict[str, int]) -> dict[str, int]:
    """A GPU's is the fall in its free memory, since a container cannot see whose it is."""
    cards = machine.gpus() if len(free) > 1 else {}
    taken = {name: max(0, free[name] - gpu.free_bytes) for name, gpu in cards.items()}
    return {machine.HOST: machine.own_usage()[0]} | taken
