"""A table says which slot of the KV store holds each position of each row.

Rows may share slots, so a row that starts with another's prefix costs nothing.
"""

import numpy as np
from numpy.typing import NDArray

SCRATCH_SLOT = 0
"""Belongs to no row. Rows that only pad a batch write here."""


class SlotPool:
    """A `SlotPool` counts the rows that hold each slot, and hands out the free ones."""

    def __init__(self, slots: int) -> None:
        self.size = slots + 1
        self._holders = np.zeros(self.size, np.int32)
        self._holders[SCRATCH_SLOT] = 1

    @property
    def free(self) -> int:
        return self.size - int(np.count_nonzero(self._holders))

    @property
    def held(self) -> NDArray[np.int64]:
        return np.flatnonzero(self._holders)

    def new_row(self) -> "Row":
        return Row(self)

    def take(self, count: int) -> NDArray[np.int64]:
        """The lowest free slots, so that the store's pages are touched only as it fills."""
        slots = np.flatnonzero(self._holders == 0)[:count]
        assert len(slots) == count, "the caller checks `free` first"
        self.hold(slots, +1)
        return slots

    def hold(self, slots: NDArray[np.int64], change: int) -> None:
        self._holders[slots] += change

    def is_shared(self, slots: NDArray[np.int64]) -> NDArray[np.bool_]:
        return self._holders[slots] > 1


class Row:
    """A `Row` lists the slots that hold one sequence's cached positions."""

    def __init__(self, pool: SlotPool) -> None:
        self._pool = pool
        self.slots: NDArray[np.int64] = np.empty(0, np.int64)
        self.positions: NDArray[np.int64] = np.empty((0, 3), np.int64)
        """For M-RoPE, its owner sets the time, row and column of each token up to the end of the
        last picture, read or not. Later tokens count on from there. A fork starts with none."""

    def __len__(self) -> int:
        return len(self.slots)

    def last_positions(self, count: int) -> NDArray[np.int64]:
        """[count, 3]"""
        given, start = self.positions, len(self) - count
        lag = len(given) - int(given[-1].max()) - 1 if len(given) else 0
        later = np.arange(max(start, len(given)), len(self)) - lag
        return np.concatenate((given[start : len(self)], later[:, None].repeat(3, axis=1)))

    def grow(self, count: int) -> None:
        self.slots = np.concatenate((self.slots, self._pool.take(count)))

    def truncate(self, length: int) -> None:
        self._pool.hold(self.slots[length:], -1)
        self.slots = self.slots[:length]

    def cut(self, start: int, stop: int) -> NDArray[np.int64]:
        """Take out some positions, and give the later ones slots that no other row holds.

        Returns the slots that the later ones had. The caller moves their KV.
        """
        had = self.slots[stop:]
        own, shared = had.copy(), self._pool.is_shared(had)
        own[shared] = self._pool.take(int(shared.sum()))
        self._pool.hold(had[shared], -1)
        self._pool.hold(self.slots[start:stop], -1)
        self.slots = np.concatenate((self.slots[:start], own))
        return had

    def fork(self, length: int) -> "Row":
        """A new row that shares this one's first `length` positions."""
        row = Row(self._pool)
        row.slots = self.slots[:length]
        self._pool.hold(row.slots, +1)
        return row
