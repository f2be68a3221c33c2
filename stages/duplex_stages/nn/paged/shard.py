"""Each rank runs a shard, and all shards do the same things in the same order."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplex_stages.nn.graphs import Graphs, bucket, can_capture, length_bucket, upload
from duplex_stages.nn.layers.experts import experts_fit_a_graph
from duplex_stages.nn.layers.rope import Rotation
from duplex_stages.nn.paged.attention import Block, CausalMasks, StepLayout, unseen_on_device
from duplex_stages.nn.paged.decoder import Backbone
from duplex_stages.nn.paged.exchange import LocalExchange, RankExchange, gather_all
from duplex_stages.nn.paged.planner import ALIGNMENT, Group, Indices, Keys, Planner
from duplex_stages.nn.paged.slots import SCRATCH_SLOT
from duplex_stages.sleep.parts import put_to_sleep


class Shard:
    """A `Shard` is one rank's decoder and its share of the KV."""

    def __init__(self, backbone: Backbone, pool_size: int, planner: Planner) -> None:
        self._backbone = backbone
        self._planner = planner
        self.store = backbone.new_store(planner.store_size(pool_size))
        self._masks = CausalMasks(self.store.shape[1] + ALIGNMENT)
        self._graphs: StepGraphs | None = None

    def capture_graphs(self, rows: int, length: int) -> None:
        fits = not self._backbone.shape.experts or experts_fit_a_graph(self._backbone.placement)
        if can_capture(self.store.device) and self._planner.ranks == 1 and fits:
            self._graphs = StepGraphs(self._backbone, self.store, rows, length)

    def step(
        self, groups: Sequence[Group], embeddings: Tensor, positions: Indices | None = None
    ) -> Tensor:
        """embeddings [tokens, width] -> hidden states [tokens, width], on every rank."""
        plan, device = self._planner.step(groups), self.store.device
        rotary = plan.positions if positions is None else positions[plan.shares[self._planner.rank]]
        is_text = rotary.ndim == 1 and embeddings.shape[1] == self._backbone.shape.hidden_size
        if self._graphs and is_text and all(group.new == 1 for group in groups):
            return self._graphs.run(embeddings, plan.keys[0], rotary)
        blocks = [
            Block(self._moved(table), self._masks.unseen(seen, table.shape[1], device))
            for table, seen in plan.keys
        ]
        exchange = LocalExchange()
        if self._planner.ranks > 1:
            exchange = RankExchange(plan, self._planner.rank, device, self.store.dtype)
        step = StepLayout(self._moved(rotary), self._moved(plan.written), blocks, exchange)
        hidden = self._backbone(exchange.pick(embeddings), step, self.store)
        return exchange.gather(hidden, exchange.room_for_all(hidden))

    def move(self, had: Indices, has: Indices, by: int) -> None:
        """Move KV between slots, and turn the keys as if they stood `by` positions later."""
        kept, lent, borrowed, written = map(self._moved, self._planner.move(had, has))
        moved = self.store.new_empty(len(written), *self.store.shape[2:])
        turn = torch.tensor([by], device=moved.device)
        rotate = Rotation(moved[:, : moved.shape[1] // 2], turn, self._backbone.frequencies)
        for layer in self.store:
            moved[: len(kept)] = layer[kept]
            if len(lent):
                moved[len(kept) :] = gather_all(layer[lent])[borrowed]
            rotate()
            layer.index_copy_(0, written, moved)

    @torch.inference_mode()
    def sleep(self, held: Indices) -> None:
        """Free the store, and keep in host memory only the KV of the slots that rows still hold."""
        slots = np.unique(self._planner.local(held))
        self._kept = slots, self.store[:, self._moved(slots)].cpu()
        self.store.untyped_storage().resize_(0)
        if self._planner.rank:  # the first rank's weights are its stage's to move
            self._waking = put_to_sleep(self._backbone)

    @torch.inference_mode()
    def wake(self) -> None:
        if self._planner.rank:
            self._waking.close()
        self.store.untyped_storage().resize_(self.store.nbytes)
        slots, kv = self._kept
        self.store[:, self._moved(slots)] = kv.to(self.store.device)

    def _moved(self, indices: Indices) -> Tensor:
        return torch.from_numpy(indices).to(self.store.device)


class StepGraphs:
    """`StepGraphs` pads a step of one token a row to a CUDA graph whose sizes are powers of 2."""

    def __init__(self, backbone: Backbone, store: Tensor, rows: int, length: int) -> None:
        lengths = {length_bucket(each + 1) for each in range(length)}
        sizes = {(bucket(count + 1), each) for count in range(rows) for each in lengths}
        self._embeddings = store.new_zeros(bucket(rows), backbone.shape.hidden_size)
        self._indices = {size: torch.from_numpy(_padding(*size)).to(store.device) for size in sizes}

        def run_padded(size: tuple[int, int]) -> Tensor:
            rotary, last, table = self._indices[size].split([1, 1, size[1]], dim=1)
            block = Block(table, unseen_on_device(last + 1, size[1]))
            step = StepLayout(rotary[:, 0], table.gather(1, last)[:, 0], [block], LocalExchange())
            return backbone(self._embeddings[: size[0]], step, store)

        self._graphs = Graphs(run_padded, sorted(sizes, reverse=True))

    def run(self, embeddings: Tensor, keys: Keys, rotary: Indices) -> Tensor:
        table = keys.table
        rows, length = table.shape
        size = bucket(rows), length_bucket(length)
        padded = _padding(*size)
        padded[:rows, 0] = rotary
        padded[:rows, 1:2] = keys.seen - 1
        padded[:rows, 2:] = table[:, :1]
        padded[:rows, 2 : 2 + length] = table
        upload(self._indices[size], padded)
        self._embeddings[:rows] = embeddings
        return self._graphs(size)[:rows].clone()


def _padding(rows: int, length: int) -> NDArray[np.int64]:
    """Each row's rotary position, last place and table, for rows alone in the scratch slot."""
    indices = np.full((rows, 2 + length), SCRATCH_SLOT)
    indices[:, :2] = 0
    return indices
