"""The job board lets control overtake the data that is queued in rings.

Each job has a cell, written only by its session and read by stages before every step. A job's id
is its cell's index plus a generation, so a cell's next tenant is never taken for its last.

Every field is one aligned 64-bit word, which no processor tears. A cell is filled before its job's
first chunk is sent, so the doorbell makes it visible in time. A later change may be seen a moment
late, which costs a step at most; one that a sleeping stage must act on is followed by a doorbell.
"""

import mmap
from collections import deque
from collections.abc import Iterable
from typing import Self

from duplex.ipc.memory import allocate

_LIVE_JOB, _DEADLINE_US, _PRIORITY, _CREDIT_MS, _SEED = range(_WORDS := 5)


class Board:
    """A `Board` is a stage's read-only view of the job board."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._words = memoryview(mmap.mmap(fd, 0)).cast("q")
        self._cells = len(self._words) // _WORDS

    def is_live(self, job: int) -> bool:
        return self._words[self._at(job) + _LIVE_JOB] == job

    def retired(self, jobs: Iterable[int]) -> list[int]:
        """Return those that are not live. A stage asks this of all its jobs before every step."""
        words, cells = self._words, self._cells
        return [job for job in jobs if words[job % cells * _WORDS + _LIVE_JOB] != job]

    def deadline(self, job: int) -> float:
        """When the job's listener runs out of audio, on the clock of `time.monotonic`."""
        return self._words[self._at(job) + _DEADLINE_US] / 1e6

    def priority(self, job: int) -> int:
        return self._words[self._at(job) + _PRIORITY]

    def credit_ms(self, job: int) -> int:
        """How much more audio the job's session has room for."""
        return self._words[job % self._cells * _WORDS + _CREDIT_MS]

    def seed(self, job: int) -> int:
        return self._words[self._at(job) + _SEED]

    def _at(self, job: int) -> int:
        return job % self._cells * _WORDS


class BoardWriter(Board):
    """A `BoardWriter` is one gateway's view of the job board, and hands out its part of it."""

    def __init__(self, fd: int, part: int = 0, parts: int = 1, ids_above: int = 0) -> None:
        super().__init__(fd)
        self._own = range(part * self._cells // parts, (part + 1) * self._cells // parts)
        first = (ids_above // self._cells + 1) * self._cells  # never 0, which marks an empty cell
        self._free_ids = deque(first + cell for cell in self._own)

    @classmethod
    def create(cls, cells: int, parts: int = 1) -> Self:
        """Make a board with so many cells in each part, and return the first part."""
        return cls(allocate(parts * cells * _WORDS * 8), 0, parts)

    def clear(self) -> None:
        """Retire whatever jobs a dead writer has left in this part."""
        for cell in self._own:
            self._words[self._at(cell) + _LIVE_JOB] = 0

    def post(self, seed: int) -> int | None:
        """Return the id of a new job, to `steer` before it is sent, or None if there is no cell."""
        if not self._free_ids:
            return None
        job = self._free_ids.popleft()
        self._words[self._at(job) + _SEED] = seed
        self._words[self._at(job) + _LIVE_JOB] = job
        return job

    def steer(self, job: int, deadline: float, priority: int, credit_ms: int) -> None:
        self._words[self._at(job) + _DEADLINE_US] = int(deadline * 1e6)
        self._words[self._at(job) + _PRIORITY] = priority
        self._words[self._at(job) + _CREDIT_MS] = credit_ms

    def retire(self, job: int) -> None:
        assert self.is_live(job)
        self._words[self._at(job) + _LIVE_JOB] = 0
        self._free_ids.append(job + self._cells)
