"""Continuous batching: any rows, each with any number of new tokens, in one pass."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stages.nn.attention import Block
from stages.nn.decoder import Backbone
from stages.nn.decoder_graphs import StepGraphs
from stages.nn.rope import Rotation
from stages.nn.slots import Row, SlotPool

Indices = tuple[NDArray[np.int64], NDArray[np.int64]]
Model = TypeVar("Model", bound=Backbone)


class Batcher(Generic[Model]):
    """Owns the KV store. A row joins by being given to `step`, and leaves by being truncated."""

    def __init__(self, decoder: Model, slots: int) -> None:
        self.decoder = decoder
        self.pool = SlotPool(slots)
        self._store = decoder.new_store(self.pool.size)
        self._graphs: StepGraphs | None = None

    @torch.inference_mode()
    def capture_graphs(self, rows: int, length: int) -> None:
        """On CUDA, prepare for steps of up to `rows` rows of up to `length` positions."""
        if self._store.is_cuda:
            self._graphs = StepGraphs(
                lambda embeddings, block: self.decoder(embeddings, [block], self._store),
                self._store.new_zeros(self.decoder.shape.hidden_size),
                rows,
                length,
            )

    @torch.inference_mode()
    def step(self, rows: Sequence[Row], embeddings: Sequence[Tensor]) -> list[Tensor]:
        """Append [new, width] embeddings to each row, and return its [new, width] hidden states."""
        counts = [each.shape[0] for each in embeddings]
        for row, count in zip(rows, counts, strict=True):
            row.grow(count)
        groups = self._group(rows, counts)
        order = [index for group in groups for index in group]
        packed = torch.cat([embeddings[index] for index in order])
        blocks = [_indices([rows[i] for i in group], counts[group[0]]) for group in groups]
        try:
            hidden = self._run(packed, blocks)
        except BaseException:
            for row, count in zip(rows, counts, strict=True):
                row.truncate(len(row) - count)  # or half-written KV would be reused
            raise
        pieces = dict(zip(order, hidden.split([counts[index] for index in order]), strict=True))
        return [pieces[index] for index in range(len(rows))]

    @torch.inference_mode()
    def slide(self, row: Row, start: int, stop: int) -> None:
        """Forget positions `start` to `stop` of a row, and turn its later keys back to follow on.

        Those of the later positions that it shares with another row each take a free slot.
        """
        device, kv_heads = self._store.device, self._store.shape[2] // 2
        had = torch.from_numpy(row.cut(start, stop)).to(device)
        has = torch.from_numpy(row.slots[start:]).to(device)
        moved = self._store.new_empty(len(had), *self._store.shape[2:])
        back = torch.tensor([start - stop], device=device)
        rotate = Rotation(moved[:, :kv_heads], back, self.decoder.frequencies)
        for layer in self._store:
            torch.index_select(layer, 0, had, out=moved)
            rotate()
            layer.index_copy_(0, has, moved)

    def _run(self, embeddings: Tensor, blocks: Sequence[Indices]) -> Tensor:
        if self._graphs and all(positions.shape[1] == 1 for positions, _ in blocks):
            return self._graphs.run(embeddings, *blocks[0])
        moved = [Block(*(torch.from_numpy(a).to(embeddings.device) for a in b)) for b in blocks]
        return self.decoder(embeddings, moved, self._store)

    def _group(self, rows: Sequence[Row], counts: Sequence[int]) -> list[list[int]]:
        """Rows attend together, padded to the longest. A CPU pays for padding, a GPU for calls."""
        groups = defaultdict(list)
        for index, (row, count) in enumerate(zip(rows, counts, strict=True)):
            length_class = 0 if self._store.is_cuda else (len(row) // 128).bit_length()
            groups[count, length_class].append(index)
        return list(groups.values())


def _indices(rows: Sequence[Row], new: int) -> Indices:
    """A block's positions and table. A row is padded with its own slot, never a neighbour's."""
    table = np.empty((len(rows), max(map(len, rows))), np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row.slots
        line[len(row) :] = row.slots[0]
    return np.array([len(row) for row in rows])[:, None] + np.arange(-new, 0), table
