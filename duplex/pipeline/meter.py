"""A stage counts its own steps, in shared memory that only it writes.

The server reads them without a lock. They may be a step out of date, which does no harm.
"""

import mmap
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple, Self

from duplex.ipc.memory import allocate

_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


class SharedHistogram(NamedTuple):
    """A `SharedHistogram` has a cell for each bound, one for the rest, and one for the sum."""

    bounds: Sequence[float]
    cells: "memoryview[float]"

    def add(self, value: float) -> None:
        self.cells[bisect_left(self.bounds, value)] += 1
        self.cells[-1] += value


class Meter:
    """A `Meter` holds the sizes and durations of one stage's steps."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._cells = cells = memoryview(mmap.mmap(fd, 0)).cast("d")
        middle = 3 + len(_SIZES) + 2
        self.batch_sizes = SharedHistogram(_SIZES, cells[3:middle])
        self.step_seconds = SharedHistogram(_SECONDS, cells[middle:])

    @classmethod
    def create(cls) -> Self:
        return cls(allocate(8 * (3 + len(_SIZES) + 2 + len(_SECONDS) + 2)))

    @property
    def crowded_s(self) -> float:
        """The time spent on steps that kept another caller's urgent work waiting."""
        return self._cells[0]

    @property
    def demand_s(self) -> float:
        """For how long callers' turns and replies have needed the whole of the stage's process."""
        return self._cells[1]

    @property
    def cpu_demand_s(self) -> float:
        """As `demand_s`, but without the time that the system gave to other programs."""
        return self._cells[2]

    def note_demand(self, seconds: float, cpu_s: float) -> None:
        self._cells[1] += seconds
        self._cells[2] += cpu_s

    def note_step(self, size: int, seconds: float, *, crowding: float) -> None:
        """`crowding` is how far the step was to blame for another caller's wait, from 0 to 1."""
        self.batch_sizes.add(size)
        self.step_seconds.add(seconds)
        self._cells[0] += crowding * seconds
