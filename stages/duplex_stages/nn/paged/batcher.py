"""Continuous batching runs any rows, each with any number of new tokens, in one pass."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from duplex_stages.nn.graphs import can_capture
from duplex_stages.nn.paged.decoder import Backbone
from duplex_stages.nn.paged.planner import Group, Planner
from duplex_stages.nn.paged.ranks import Followers, Recipe
from duplex_stages.nn.paged.shard import Shard
from duplex_stages.nn.paged.slots import Row, SlotPool
from duplex_stages.sleep.parts import Sleeper


class Batcher(Sleeper):
    """A `Batcher` owns the KV. A row joins in `step`, and leaves by being truncated."""

    def __init__(self, decoder: Backbone, slots: int, recipe: Recipe | None = None) -> None:
        """With a `recipe` for several ranks, the slots are spread over them, and we are rank 0."""
        self.decoder = decoder
        self.pool = SlotPool(slots)
        self.shard = Shard(decoder, self.pool.size, Planner(0, recipe.ranks if recipe else 1))
        self._followers = None
        if recipe and recipe.ranks > 1:
            self._followers = Followers(recipe, decoder.placement, self.pool.size)

    @torch.inference_mode()
    def capture_graphs(self, rows: int, length: int) -> None:
        """On one CUDA device, prepare for steps of up to `rows` rows of `length` positions."""
        self.shard.capture_graphs(rows, length)

    @torch.inference_mode()
    def step(self, rows: Sequence[Row], embeddings: Sequence[Tensor]) -> list[Tensor]:
        """Append [new, width] embeddings to each row, and return its [new, width] hidden states."""
        counts = [each.shape[0] for each in embeddings]
        for row, count in zip(rows, counts, strict=True):
            row.grow(count)
        grouped = self._group(rows, counts)
        order = [index for group in grouped for index in group]
        packed = torch.cat([embeddings[index] for index in order])
        groups = [Group([rows[i].slots for i in group], counts[group[0]]) for group in grouped]
        rotary = None
        if any(len(row.positions) for row in rows):
            rotary = np.concatenate([rows[index].last_positions(counts[index]) for index in order])
            if (rotary == rotary[:, :1]).all():
                rotary = rotary[:, 0]  # outside a picture the axes agree, which is plain RoPE
        try:
            with self._on_all_ranks("step", groups, packed, rotary):
                hidden = self.shard.step(groups, packed, rotary)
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
        move = row.cut(start, stop), row.slots[start:], start - stop
        with self._on_all_ranks("move", *move):
            self.shard.move(*move)

    def sleep(self) -> None:
        with self._on_all_ranks("sleep", held := self.pool.held):
            self.shard.sleep(held)

    def wake(self) -> None:
        with self._on_all_ranks("wake"):
            self.shard.wake()

    def close(self) -> None:
        """End the other ranks, which otherwise last as long as this process."""
        if self._followers:
            self._followers.close()

    def _on_all_ranks(self, method: str, *arguments: object) -> AbstractContextManager[None]:
        return self._followers.doing(method, *arguments) if self._followers else nullcontext()

    def _group(self, rows: Sequence[Row], counts: Sequence[int]) -> list[list[int]]:
        """Rows attend together, padded to the longest. A CPU pays for padding, a GPU for calls."""
        groups, is_padded = defaultdict(list), can_capture(self.shard.store.device)
        for index, (row, count) in enumerate(zip(rows, counts, strict=True)):
            length_class = 0 if is_padded else (len(row) // 128).bit_length()
            groups[count, length_class].append(index)
        return list(groups.values())
