"""Each sequence's KV lies in one strip of the store, where attention reads it without a copy.

Rows that begin alike share a strip. The longest of them grows in place, and any other moves to a
strip of its own when it grows.
"""

import math
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

from duplex.stage.contract import StageError
from duplex_stages.nn.shape import DecoderShape

_MIN_STRIPS = 64
_USUAL_TOKENS = 128  # there are enough strips to fill the store with rows as short as this
# Without this flag, Linux refuses a mapping that is larger than its memory, however little is used.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


class Store:
    """A `Store` reserves addresses for all its strips, and takes memory only as they fill."""

    def __init__(self, shape: DecoderShape, tokens: int, positions: int, batch_size: int) -> None:
        """It holds `tokens` in all, and `positions` in a strip."""
        self._tokens, self._batch_size = tokens, batch_size
        strips = max(_MIN_STRIPS, tokens // _USUAL_TOKENS) + batch_size
        positions += -positions % (mmap.PAGESIZE // 4)  # so that a strip is whole pages
        size = 2 * shape.num_hidden_layers, strips, shape.kv_heads, positions, shape.head_size
        try:
            self._memory = mmap.mmap(-1, 4 * math.prod(size), mmap.MAP_PRIVATE | _NO_RESERVE)
        except OSError as error:
            raise StageError(
                f"the system will not reserve {4 * math.prod(size) / 1e9:.0f} GB of addresses for "
                f'the KV cache ({error}): lower context_tokens, or set quantization to "fp16"'
            ) from error
        if sys.platform == "linux":
            self._memory.madvise(mmap.MADV_NOHUGEPAGE)
        self.kv: NDArray[np.float32] = np.frombuffer(self._memory, np.float32).reshape(size)
        """[the keys and the values of each layer, strips, heads, positions, head_size]"""
        self._holders: list[set[Row]] = [set() for _ in range(strips)]

    @property
    def free(self) -> int:
        """A step may take a strip for each row. Its copies may overdraw until the next step."""
        lengths = [max(map(len, rows)) for rows in self._holders if rows]
        has_strips = len(lengths) + self._batch_size <= len(self._holders)
        return self._tokens - sum(lengths) if has_strips else 0

    def new_row(self) -> "Row":
        return Row(self)

    def hold(self, row: "Row", strip: int) -> None:
        self._holders[strip].add(row)

    def let_go(self, row: "Row", strip: int) -> None:
        """Give back the pages that no other row needs, or shared instructions would keep them."""
        self._holders[strip].remove(row)
        needed = max(map(len, self._holders[strip]), default=0)
        tensor_bytes, strip_bytes, head_bytes, position_bytes, _ = self.kv.strides
        kept = math.ceil(needed * position_bytes / mmap.PAGESIZE) * mmap.PAGESIZE
        if needed >= len(row) or kept == head_bytes:
            return
        for first in range(strip * strip_bytes, len(self._memory), tensor_bytes):
            for head in range(first, first + strip_bytes, head_bytes):
                self._memory.madvise(mmap.MADV_DONTNEED, head + kept, head_bytes - kept)

    def strip_to_grow_in(self, row: "Row") -> int:
        """The row's own if it is the longest there, or else the lowest free one, with a copy."""
        if len(row) and len(row) == max(map(len, self._holders[row.strip])):
            return row.strip
        strip = next(strip for strip, rows in enumerate(self._holders) if not rows)
        self.hold(row, strip)
        if len(row):
            for tensor in self.kv:
                tensor[strip, :, : len(row)] = tensor[row.strip, :, : len(row)]
            self.let_go(row, row.strip)
        return strip


class Row:
    """A `Row` is the first `len(row)` positions of a strip. An empty one has no strip."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._length = self.strip = 0

    def __len__(self) -> int:
        return self._length

    def grow(self, count: int) -> None:
        self.strip = self._store.strip_to_grow_in(self)
        self._length += count

    def truncate(self, length: int) -> None:
        if self._length and not length:
            self._store.let_go(self, self.strip)
        self._length = min(self._length, length)

    def fork(self, length: int) -> "Row":
        row = Row(self._store)
        row._length, row.strip = min(self._length, length), self.strip
        if row._length:
            self._store.hold(row, self.strip)
        return row
