"""The code predictor, or sub-talker, draws the codes of a frame that follow its first."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.linear import Linear
from duplex_stages.nn.paged.attention import Block, StepLayout, unseen_on_device
from duplex_stages.nn.paged.decoder import Backbone
from duplex_stages.nn.paged.exchange import LocalExchange
from duplex_stages.nn.shape import DecoderShape
from duplex_stages.options import ModelConfig
from duplex_stages.threads import step_threads

_Pass = Callable[[Tensor, int, int], Tensor]
"""It takes x [rows * new, width], the count of rows and the pass's number, and gives the states."""


class CodePredictor:
    """A `CodePredictor` begins each frame with empty KV, so its passes have fixed shapes."""

    def __init__(
        self,
        shape: DecoderShape,
        layers: Layers,
        talker_width: int,
        codebooks: int,
        config: ModelConfig,
    ) -> None:
        size, width, placement = shape.vocab_size, shape.hidden_size, layers.placement
        self._passes = _passes(shape, layers, codebooks, config)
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

    def __call__(
        self, hidden: Tensor, first: Tensor, draw: Callable[[int, Tensor], Tensor]
    ) -> list[Tensor]:
        """Return the codes [rows] of each later codebook, as `draw` picks them from its logits.

        `hidden` is the Talker's state that gave the first code, and `first` is the Talker's
        embedding of that code. Both are [rows, the Talker's width].
        """
        codes: list[Tensor] = []
        x = torch.stack([hidden, first], dim=1).flatten(0, 1)
        with self._passes() as run:
            for at, head in enumerate(self._heads):
                if codes:
                    x = torch.embedding(self._tables[at - 1], codes[-1])
                states = run(self._project(x), len(hidden), at)
                codes.append(draw(at + 1, head(states if at else states[1::2].contiguous())))
        return codes

    def embed(self, codes: Tensor) -> Tensor:
        """[frames, codebooks - 1] -> the sums of their embeddings [frames, the Talker's width]"""
        return self._tables[self._books, codes].sum(dim=1)


def _passes(
    shape: DecoderShape, layers: Layers, codebooks: int, config: ModelConfig
) -> Callable[[], AbstractContextManager[_Pass]]:
    """Return what is entered for one frame's passes."""
    if layers.placement.int8:
        from duplex_stages.nn.int8.conversion import can_convert  # it loads ONNX Runtime

        if can_convert(shape):
            return _Int8Predictor(shape, layers, codebooks, config).passes
    backbone = Backbone(shape, layers.weights, layers.placement, layers.prefix)
    rows = config.batch_size
    store = backbone.new_store(rows * codebooks)
    slots = torch.arange(rows * codebooks, device=store.device).view(rows, codebooks)
    layouts = {
        count: [_layout(slots[:count, : at + 2], 1 if at else 2) for at in range(codebooks - 1)]
        for count in range(1, rows + 1)
    }
    return lambda: nullcontext(lambda x, count, at: backbone(x, layouts[count][at], store))


class _Int8Predictor:
    """An `_Int8Predictor` makes a pass in one run of ONNX Runtime, whose products are faster."""

    def __init__(
        self, shape: DecoderShape, layers: Layers, codebooks: int, config: ModelConfig
    ) -> None:
        from duplex_stages.nn.int8.passes import Int8Passes

        self._all_threads = step_threads(config, alone=True)
        self._run = Int8Passes(shape, _AsArrays(layers), config, codebooks)

    @contextmanager
    def passes(self) -> Iterator[_Pass]:
        threads = torch.get_num_threads()
        self._run.use_threads(alone=threads >= self._all_threads)
        torch.set_num_threads(1)  # or its idle threads would spin on the cores that a pass needs
        try:
            yield lambda x, rows, at: torch.from_numpy(self._run(x.numpy(), rows, at + 2))
        finally:
            torch.set_num_threads(threads)


class _AsArrays:
    """`_AsArrays` gives the tensors under a prefix to numpy."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers

    def take(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self._layers.tensor(name, *shape).numpy()

    def __contains__(self, name: str) -> bool:
        return self._layers.prefix + name in self._layers.weights


def _layout(table: Tensor, new: int) -> StepLayout:
    """Of a pass in which each row takes the last `new` slots of its line in the table."""
    rows, length = table.shape
    positions = torch.arange(length - new, length, device=table.device).repeat(rows, 1)
    block = Block(table.contiguous(), unseen_on_device(positions + 1, length))
    return StepLayout(positions.flatten(), table[:, -new:].flatten(), [block], LocalExchange())
