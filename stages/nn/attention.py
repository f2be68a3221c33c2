"""Causal attention over a KV store, for a step whose rows are at different places."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from stages.nn.rope import Rotation


class Block(NamedTuple):
    """Rows that each take the same number of new tokens."""

    positions: Tensor  # [rows, new]: where the new tokens stand
    table: Tensor  # [rows, length]: each position's slot; past a row's end, any slot it has filled


class Attention:
    """One step's attention. The step's tokens are laid out block by block, then row by row.

    Indices, masks, buffers and even views are made once for all layers: with the caches emptied
    by the weights, each small operation costs a CPU tens of microseconds.
    """

    def __init__(
        self, blocks: Sequence[Block], heads: int, frequencies: Tensor, store: Tensor
    ) -> None:
        """`store` is any layer's: [slots, 2 * kv_heads, dim], keys first."""
        kv_heads, dim = store.shape[1] // 2, store.shape[2]
        positions = torch.cat([block.positions.flatten() for block in blocks])
        self._written = torch.cat([table.gather(1, at).flatten() for at, table in blocks])
        qkv = store.new_empty(len(positions), heads + 2 * kv_heads, dim)
        self.qkv = qkv.flatten(1)
        """Each layer puts its projections here: [tokens, (heads + 2 * kv_heads) * dim]."""
        self.qk = qkv[:, : heads + kv_heads]
        self._kv = qkv[:, heads:]
        self._rotate = Rotation(self.qk, positions, frequencies)
        queries = qkv[:, :heads].unflatten(1, (kv_heads, -1))
        self._blocks = [
            _BlockAttention(block, block_queries, store)
            for block, block_queries in zip(
                blocks, queries.split([block.positions.numel() for block in blocks]), strict=True
            )
        ]

    def __call__(self, store: Tensor) -> Tensor:
        """Rotate `qkv`, store its keys and values, and attend. Returns [tokens, heads * dim]."""
        self._rotate()
        store.index_copy_(0, self._written, self._kv)
        outputs = [attend(store) for attend in self._blocks]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


class _BlockAttention:
    """Heads that share a KV head attend as if they were more queries of one head."""

    def __init__(self, block: Block, queries: Tensor, store: Tensor) -> None:
        """queries [rows * new, kv_heads, heads per kv_head, dim]"""
        (rows, new), length = block.positions.shape, block.table.shape[1]
        self._tokens, self._new = rows * new, new
        self._slots = block.table.flatten()
        self._queries = queries.unflatten(0, (rows, new)).transpose(1, 2)
        self._gathered = store.new_empty(rows * length, *store.shape[1:])
        by_row = self._gathered.unflatten(0, (rows, length)).transpose(1, 2)
        self._keys, self._values = by_row.chunk(2, dim=1)
        at = block.positions[:, :, None].expand(-1, -1, queries.shape[2]).flatten(1)
        unseen = torch.arange(length, device=store.device) > at[:, None, :, None]
        self._mask = torch.zeros_like(unseen, dtype=store.dtype).masked_fill_(unseen, -torch.inf)

    def __call__(self, store: Tensor) -> Tensor:
        torch.index_select(store, 0, self._slots, out=self._gathered)
        queries = self._queries.flatten(2, 3)
        out = scaled_dot_product_attention(queries, self._keys, self._values, self._mask)
        if self._new > 1:
            out = out.unflatten(2, (self._new, -1)).transpose(1, 2)
        return out.reshape(self._tokens, -1)
