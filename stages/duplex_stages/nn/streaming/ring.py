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
from duplex_stages.nn.streaming import int8
from duplex_stages.nn.streaming.rows import Batch, Rows, Run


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
        *,
        in_8_bits: bool = False,
    ) -> None:
        self.capacity, self.heads, self.dim, self.dtype = rows.capacity, heads, dim, dtype
        size = layers, rows.slots, 2 * heads, self.capacity + 1, dim
        self.store = torch.zeros(size, dtype=torch.int8 if in_8_bits else dtype, device=rows.device)
        """Keys, then values. The last column is never read: idle rows write there."""
        self.scales = self.store.new_zeros(*size[:-1], 1, dtype=dtype) if in_8_bits else None
        """In 8 bits, what the numbers of each key and value are to be multiplied by."""
        self.pinned = rows.state(dtype=torch.int64)
        """How many of a row's first positions stay while the rest of its ring turns."""
        self.frequencies = torch.from_numpy(rope_frequencies(dim, rope_base, {})).to(rows.device)
        self._rows = rows
        rows.on_reset(self._clear)

    def save(self, slot: int) -> Tensor:
        """A copy of all that a row has had, before its ring wraps: [layers, 2 * heads, n, ...]."""
        had = slice(None), slot, slice(None), slice(self._rows.counts[slot])
        if self.scales is None:
            return self.store[had].clone()
        return int8.pack(self.store[had], self.scales[had])

    def restore(self, slot: int, saved: Tensor, shift: int = 0) -> None:
        """Put what was saved at the head of a ring, as if it had come `shift` positions later."""
        head = self.store[:, slot, :, : saved.shape[2]]
        if self.scales is None:
            head.copy_(saved)
            if shift:
                self._turn(head[:, : self.heads], shift)
            return
        scales = self.scales[:, slot, :, : saved.shape[2]]
        head[:], scales[:] = int8.unpack(saved, self.dim, self.dtype)
        if shift:
            keys, key_scales = head[:, : self.heads], scales[:, : self.heads]
            keys[:], key_scales[:] = int8.quantize(self._turn(keys * key_scales, shift))

    def _turn(self, keys: Tensor, shift: int) -> Tensor:
        rope.Rotation(keys, torch.full((1,), shift, device=keys.device), self.frequencies)()
        return keys

    def _clear(self, slot: int) -> None:
        # Masking is not enough: a NaN times a weight of zero is a NaN. A step that failed may have
        # written without counting, so this goes by the ring and not by the counter.
        self.store[:, slot].zero_()
        if self.scales is not None:
            self.scales[:, slot].zero_()


class RingAttention:
    """A `RingAttention` serves one step, and makes its indices and masks once for all layers."""

    def __init__(self, ring: KvRing, batch: Batch) -> None:
        store, heads, new = ring.store, ring.heads, batch.new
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
        self._scales = None if ring.scales is None else ring.scales.transpose(2, 3)

        qkv = store.new_empty(positions.numel(), 3 * heads, ring.dim, dtype=ring.dtype)
        self.qkv = qkv.flatten(1)
        """Each layer puts its projections here: [rows * new, 3 * heads * dim]."""
        self._rotate = rope.Rotation(qkv[:, : 2 * heads], positions.flatten(), ring.frequencies)
        by_row = qkv.unflatten(0, (-1, new))
        self._kv, queries = by_row[:, :, heads:], by_row[:, :, :heads].transpose(1, 2)

        self._attend: _Masked | _Ragged
        if _Ragged.suits(ring, new):
            self._attend = _Ragged(ring, batch, queries)
        else:
            longest = max(run.length for run in batch.runs)
            masks = _mask(positions, pinned, turning, longest, ring.dtype)
            self._attend = _Masked(ring, batch, queries, masks)

    def __call__(self, layer: int) -> Tensor:
        """Rotate `qkv`, store its keys and values, and attend: [rows * new, heads * dim]."""
        self._rotate()
        kv = self._kv
        if self._scales is not None:
            kv, scales = int8.quantize(kv)
            self._scales[layer].index_put_(self._written, scales)
        self._by_column[layer].index_put_(self._written, kv)
        return self._attend(layer).reshape(len(self.qkv), -1)


class _Masked:
    """`_Masked` attends over each run's rings as far as its longest is filled."""

    def __init__(self, ring: KvRing, batch: Batch, queries: Tensor, masks: Tensor) -> None:
        """queries [rows, heads, new, dim]"""
        runs, store, scales, heads = batch.runs, ring.store, ring.scales, ring.heads
        if scales is not None:  # so that only one row's ring, of one layer, is widened at a time
            runs = tuple(
                Run(run.first + at, 1, run.length) for run in runs for at in range(run.rows)
            )
        sizes = [run.rows for run in runs]
        self._parts = [
            (
                run_queries,
                store[:, run.slots, :heads, : run.length],
                store[:, run.slots, heads:, : run.length],
                None if scales is None else scales[:, run.slots, :, : run.length].split(heads, 2),
                mask[..., : run.length],
            )
            for run, run_queries, mask in zip(
                runs, queries.split(sizes), masks.split(sizes), strict=True
            )
        ]

    def __call__(self, layer: int) -> Tensor:
        outputs = []
        for queries, all_keys, all_values, scales, mask in self._parts:
            keys, values = all_keys[layer], all_values[layer]
            if scales:
                keys = keys.to(queries.dtype).mul_(scales[0][layer])
                values = values.to(queries.dtype).mul_(scales[1][layer])
            outputs.append(scaled_dot_product_attention(queries, keys, values, mask))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).transpose(1, 2)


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
    """`_Ragged` tells a CUDA kernel where each head's ring starts and how much is filled.

    A mask would have it read every row of the bucket to the length of the longest. One new position
    needs none, as it sees all that is filled.
    """

    @staticmethod
    def suits(ring: KvRing, new: int) -> bool:
        store = ring.store
        if not store.is_cuda or new > 1:
            return False
        if ring.scales is not None:
            return ring.dim.bit_count() == 1
        return (
            store.dtype != torch.float32
            and store.shape[-1] % 8 == 0
            and torch.backends.cuda.is_flash_attention_available()
            and torch.cuda.get_device_capability(store.device) >= (8, 0)
        )

    def __init__(self, ring: KvRing, batch: Batch, queries: Tensor) -> None:
        """queries [rows, heads, 1, dim]"""
        (run,), columns = batch.runs, ring.capacity + 1
        self._ring, self._queries, self._length = ring, queries, run.length
        self._values_at = ring.heads * columns
        filled = (batch.positions + 1).clamp(max=ring.capacity)
        if batch.active is not None:
            filled = torch.where(batch.active, filled, 1)
        self._filled = filled[:, None].expand(-1, ring.heads).flatten().int().contiguous()
        self._each = torch.arange(len(self._filled) + 1, device=filled.device, dtype=torch.int32)
        slots, heads = run.first + self._each // ring.heads, self._each % ring.heads
        self._starts = (slots * 2 * ring.heads + heads) * columns

    def __call__(self, layer: int) -> Tensor:
        store, scales, dim = self._ring.store[layer], self._ring.scales, self._ring.dim
        if scales is not None:
            from duplex_stages.nn.streaming.int8_kernel import attend  # a CPU has no Triton

            queries = self._queries.contiguous().view(-1, dim)
            return attend(queries, store, scales[layer], self._starts, self._filled)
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
        return out
