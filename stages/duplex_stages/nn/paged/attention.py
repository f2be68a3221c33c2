"""Paged attention is causal attention over a KV store, for rows at different positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from duplex_stages.nn.layers.rope import Rotation
from duplex_stages.nn.paged.exchange import LocalExchange


class Block(NamedTuple):
    """A `Block` describes rows that each take the same number of new tokens."""

    table: Tensor  # [rows, length]: the slots of each row's keys, then any slot that it has filled
    unseen: Tensor  # [rows, new, length]: which of those a token may not attend to


class StepLayout(NamedTuple):
    """A `StepLayout` orders a step's tokens by block, then by row. A rank computes a share."""

    positions: Tensor  # [share], or with M-RoPE [share, 3]: time, row and column
    written: Tensor  # [tokens]: the slot that each one's keys and values go to
    blocks: Sequence[Block]
    exchange: LocalExchange


class Attention:
    """An `Attention` serves all the layers of one step.

    Indices, masks, buffers and even views are made once for all layers: with the caches emptied
    by the weights, each small operation costs a CPU tens of microseconds.
    """

    def __init__(self, step: StepLayout, heads: int, frequencies: Tensor, store: Tensor) -> None:
        """`store` is any layer's: [slots, 2 * kv_heads, dim], keys first."""
        kv_heads, dim = store.shape[1] // 2, store.shape[2]
        self._written, self._exchange, self._heads = step.written, step.exchange, heads
        share = store.new_empty(len(step.positions), heads + 2 * kv_heads, dim)
        self.qkv = share.flatten(1)
        """Each layer puts its projections here: [share, (heads + 2 * kv_heads) * dim]."""
        self.qk = share[:, : heads + kv_heads]
        self._rotate = Rotation(self.qk, step.positions, frequencies)
        self._all = step.exchange.room_for_all(self.qkv)
        qkv = self._all.unflatten(1, (-1, dim))
        self._kv = qkv[:, heads:]
        queries = qkv[:, :heads].unflatten(1, (kv_heads, -1))
        sizes = [block.unseen.shape[:2].numel() for block in step.blocks]
        self._blocks = [
            _BlockAttention(block, block_queries, store)
            for block, block_queries in zip(step.blocks, queries.split(sizes), strict=True)
        ]

    def __call__(self, store: Tensor) -> Tensor:
        """Rotate `qkv`, store its keys and values, and attend. Returns [share, heads * dim]."""
        self._rotate()
        self._exchange.gather(self.qkv, self._all)
        store.index_copy_(0, self._written, self._kv)
        outputs = [attend(store, self._exchange) for attend in self._blocks]
        attended = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return self._exchange.merge(attended, self._heads)


class _BlockAttention:
    """A `_BlockAttention` treats the heads that share a KV head as more queries of one head."""

    def __init__(self, block: Block, queries: Tensor, store: Tensor) -> None:
        """queries [rows * new, kv_heads, heads per kv_head, dim]"""
        rows, new, length = block.unseen.shape
        self._tokens, self._new = rows * new, new
        self._slots = block.table.flatten()
        self._queries = queries.unflatten(0, (rows, new)).transpose(1, 2)
        self._gathered = store.new_empty(rows * length, *store.shape[1:])
        by_row = self._gathered.unflatten(0, (rows, length)).transpose(1, 2)
        self._keys, self._values = by_row.chunk(2, dim=1)
        mask = store.new_zeros(rows, 1, new, queries.shape[2], length)
        self._mask = mask.masked_fill_(block.unseen[:, None, :, None], -torch.inf).flatten(2, 3)

    def __call__(self, store: Tensor, exchange: LocalExchange) -> Tensor:
        torch.index_select(store, 0, self._slots, out=self._gathered)
        queries = self._queries.flatten(2, 3)
        out = exchange.attend(queries, self._keys, self._values, self._mask)
        if self._new > 1:
            out = out.unflatten(2, (self._new, -1)).transpose(1, 2)
        return out.reshape(self._tokens, -1)


class CausalMasks:
    """`CausalMasks` cuts each line of a mask from one strip, so 128k positions take 256 kB."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self.strip = np.arange(2 * longest) >= longest
        self.strip.flags.writeable = False

    def unseen(self, seen: NDArray[np.int64], length: int, device: torch.device) -> Tensor:
        """[rows, new] counts of keys -> [rows, new, length]. Only that piece goes to the device."""
        if seen.shape[1] == 1:
            return unseen_on_device(torch.from_numpy(seen).to(device), length)
        lines = sliding_window_view(self.strip, length)[self._longest - seen]
        return torch.from_numpy(lines).to(device)


def unseen_on_device(seen: Tensor, length: int) -> Tensor:
    """For the steps of every tick, which must need no copy if a graph is to hold them."""
    return torch.arange(length, device=seen.device) >= seen[:, :, None]
