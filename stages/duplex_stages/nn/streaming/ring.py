"""Each row attends to its latest positions, whose keys and values lie in a ring of its own.

    ring = KvRing(rows, layers, heads, dim, dtype)   once
    attend = RingAttention(ring, batch)              once a step
    attend.qkv.copy_(projections)                    in each layer: Q, K, then V, head by head
    x = attend(layer)

A step's tokens are laid out row by row: [rows * new, ...]. All its positions are written before any
attends, as in Kyutai's streaming, so in a full ring the first of two sees one entry less.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from duplex_stages.nn.layers import rope
from duplex_stages.nn.shape import rope_frequencies
from duplex_stages.nn.streaming.rows import Batch, Rows


class KvRing:
    """A `KvRing` stores the keys and values of every row and layer, overwriting the oldest."""

    def __init__(
        self,
        rows: Rows,
        layers: int,
        heads: int,
        dim: int,
        dtype: torch.dtype = torch.float32,
        rope_base: float = 10_000.0,
    ) -> None:
        self.capacity, self.heads, self.dim = rows.capacity, heads, dim
        size = layers, rows.slots, 2 * heads, self.capacity + 1, dim
        self.store = torch.zeros(size, dtype=dtype, device=rows.device)
        """Keys, then values. The last column is never read: idle rows write there."""
        self.pinned = rows.state(dtype=torch.int64)
        """How many of a row's first positions stay while the rest of its ring turns."""
        self.frequencies = torch.from_numpy(rope_frequencies(dim, rope_base, {})).to(rows.device)
        self._rows = rows
        rows.on_reset(self._clear)

    def save(self, slot: int) -> Tensor:
        """A copy of all that a row has had, before its ring wraps: [layers, 2 * heads, n, dim]."""
        return self.store[:, slot, :, : self._rows.counts[slot]].clone()

    def restore(self, slot: int, saved: Tensor, shift: int = 0) -> None:
        """Put what was saved at the head of a ring, as if it had come `shift` positions later."""
        head = self.store[:, slot, :, : saved.shape[2]].copy_(saved)
        if shift:
            by = torch.full((1,), shift, device=saved.device)
            rope.Rotation(head[:, : self.heads], by, self.frequencies)()

    def _clear(self, slot: int) -> None:
        # Masking is not enough: a NaN times a weight of zero is a NaN. A step that failed may have
        # written without counting, so this goes by the ring and not by the counter.
        self.store[:, slot].zero_()


class RingAttention:
    """A `RingAttention` serves one step, and makes its indices and masks once for all layers."""

    def __init__(self, ring: KvRing, batch: Batch) -> None:
        store, heads, new = ring.store, ring.heads, batch.new
        self._store = store
        positions = batch.positions[:, None] + torch.arange(new, device=store.device)
        pinned = batch.read(ring.pinned)[:, None]
        turning = ring.capacity - pinned
        columns = torch.where(
            positions < pinned, positions, pinned + (positions - pinned) % turning
        )
        if batch.active is not None:
            columns = torch.where(batch.active[:, None], columns, ring.capacity)
        self._written = batch.slots[:, None], columns
        self._by_column = store.transpose(2, 3)

        qkv = store.new_empty(positions.numel(), 3 * heads, ring.dim)
        self.qkv = qkv.flatten(1)
        """Each layer puts its projections here: [rows * new, 3 * heads * dim]."""
        self._rotate = rope.Rotation(qkv[:, : 2 * heads], positions.flatten(), ring.frequencies)
        by_row = qkv.unflatten(0, (-1, new))
        self._kv, queries = by_row[:, :, heads:], by_row[:, :, :heads].transpose(1, 2)

        self._ragged = _Ragged(ring, batch, queries) if _Ragged.suits(store, new) else None
        if not self._ragged:
            sizes = [run.rows for run in batch.runs]
            longest = max(run.length for run in batch.runs)
            masks = _mask(positions, pinned, turning, longest, store.dtype).split(sizes)
            self._parts = [
                (
                    run_queries,
                    store[:, run.slots, :heads, : run.length],
                    store[:, run.slots, heads:, : run.length],
                    mask[..., : run.length],
                )
                for run, run_queries, mask in zip(
                    batch.runs, queries.split(sizes), masks, strict=True
                )
            ]

    def __call__(self, layer: int) -> Tensor:
        """Rotate `qkv`, store its keys and values, and attend: [rows * new, heads * dim]."""
        self._rotate()
        self._by_column[layer].index_put_(self._written, self._kv)
        if self._ragged:
            return self._ragged(self._store[layer])
        outputs = [
            scaled_dot_product_attention(queries, keys[layer], values[layer], mask)
            for queries, keys, values, mask in self._parts
        ]
        out = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return out.transpose(1, 2).reshape(len(self.qkv), -1)


def _mask(
    positions: Tensor, pinned: Tensor, turning: Tensor, length: int, dtype: torch.dtype
) -> Tensor:
    """What to add to the scores: [rows, 1, new, at least `length`]."""
    # CUDA's kernel would copy a mask whose lines are not aligned, in every layer.
    columns = torch.arange(-(-length // 16) * 16, device=positions.device)
    last = positions[:, -1:]
    unturned = (columns < pinned) | (columns > last)
    held = torch.where(unturned, columns, last - (last - columns) % turning)
    unseen = held[:, None, None, :] > positions[:, None, :, None]
    return torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)


class _Ragged:
    """`_Ragged` tells FlashAttention where each head's ring starts and how much is filled.

    A mask would have it read every row of the bucket to the length of the longest. One new position
    needs none, as it sees all that is filled.
    """

    @staticmethod
    def suits(store: Tensor, new: int) -> bool:
        return (
            store.is_cuda
            and new == 1
            and store.dtype != torch.float32
            and store.shape[-1] % 8 == 0
            and torch.backends.cuda.is_flash_attention_available()
            and torch.cuda.get_device_capability(store.device) >= (8, 0)
        )

    def __init__(self, ring: KvRing, batch: Batch, queries: Tensor) -> None:
        """queries [rows, heads, 1, dim]"""
        (run,), columns = batch.runs, ring.capacity + 1
        self._queries, self._length = queries, run.length
        self._values_at = ring.heads * columns
        filled = (batch.positions + 1).clamp(max=ring.capacity)
        if batch.active is not None:
            filled = torch.where(batch.active, filled, 1)
        self._filled = filled[:, None].expand(-1, ring.heads).flatten().int().contiguous()
        self._each = torch.arange(len(self._filled) + 1, device=filled.device, dtype=torch.int32)
        slots, heads = run.first + self._each // ring.heads, self._each % ring.heads
        self._starts = (slots * 2 * ring.heads + heads) * columns

    def __call__(self, store: Tensor) -> Tensor:
        rows, _, _, dim = self._queries.shape
        entries = store.view(-1, 1, dim)
        out: Tensor = torch.ops.aten._flash_attention_forward(
            self._queries.reshape(-1, 1, dim),
            entries[: -self._values_at],
            entries[self._values_at :],
            self._each,
            self._starts,
            max_q=1,
            max_k=self._length,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            seqused_k=self._filled,
        )[0]
        return out.reshape(rows, -1)
