"""The code predictor, or sub-talker, draws the codes of a frame that follow its first."""

from collections.abc import Callable

import torch
from torch import Tensor

from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.linear import Linear
from duplex_stages.nn.paged.attention import Block, StepLayout, unseen_on_device
from duplex_stages.nn.paged.decoder import Backbone
from duplex_stages.nn.paged.exchange import LocalExchange
from duplex_stages.nn.shape import DecoderShape


class CodePredictor:
    """A `CodePredictor` begins each frame with empty KV, so its passes have fixed shapes."""

    def __init__(
        self, shape: DecoderShape, layers: Layers, talker_width: int, codebooks: int, rows: int
    ) -> None:
        size, width, placement = shape.vocab_size, shape.hidden_size, layers.placement
        self._backbone = Backbone(shape, layers.weights, placement, layers.prefix)
        self._project: Linear = lambda x: x
        if width != talker_width:
            self._project = layers.linear("small_to_mtp_projection", width, talker_width)
        books = range(codebooks - 1)
        self._tables = torch.stack(
            [
                layers.tensor(f"model.codec_embedding.{at}.weight", size, talker_width)
                for at in books
            ]
        )
        self._books = torch.arange(len(books), device=placement.device)
        self._heads = [
            placement.linear(layers.tensor(f"lm_head.{at}.weight", size, width)) for at in books
        ]
        self._store = self._backbone.new_store(rows * codebooks)
        slots = torch.arange(rows * codebooks, device=placement.device).view(rows, codebooks)
        self._layouts = {
            count: [_layout(slots[:count, : at + 2], 1 if at else 2) for at in books]
            for count in range(1, rows + 1)
        }

    def __call__(
        self, hidden: Tensor, first: Tensor, draw: Callable[[int, Tensor], Tensor]
    ) -> list[Tensor]:
        """Return the codes [rows] of each later codebook, as `draw` picks them from its logits.

        `hidden` is the Talker's state that gave the first code, and `first` is the Talker's
        embedding of that code. Both are [rows, the Talker's width].
        """
        codes: list[Tensor] = []
        x = torch.stack([hidden, first], dim=1).flatten(0, 1)
        for at, layout in enumerate(self._layouts[len(hidden)]):
            if codes:
                x = torch.embedding(self._tables[at - 1], codes[-1])
            states = self._backbone(self._project(x), layout, self._store)
            codes.append(draw(at + 1, self._heads[at](states if at else states[1::2].contiguous())))
        return codes

    def embed(self, codes: Tensor) -> Tensor:
        """[frames, codebooks - 1] -> the sums of their embeddings [frames, the Talker's width]"""
        return self._tables[self._books, codes].sum(dim=1)


def _layout(table: Tensor, new: int) -> StepLayout:
    """Of a pass in which each row takes the last `new` slots of its line in the table."""
    rows, length = table.shape
    positions = torch.arange(length - new, length, device=table.device).repeat(rows, 1)
    block = Block(table.contiguous(), unseen_on_device(positions + 1, length))
    return StepLayout(positions.flatten(), table[:, -new:].flatten(), [block], LocalExchange())
