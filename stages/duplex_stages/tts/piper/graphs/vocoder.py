"""The vocoder, a HiFi-GAN, turns any run of a clause's latent frames into samples.

Before each stage the signal is cut down to what the run depends on. So slices join as if the
clause had been voiced whole, and their context costs little.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from duplex_stages.ort.builder import GraphBuilder, Value
from duplex_stages.tts.piper.graphs.layers import (
    convolve,
    convolve_transposed,
    convolve_winograd,
    ints,
    length,
)
from duplex_stages.tts.piper.graphs.weights import Conv, Weights

_SLOPE, _LAST_SLOPE = 0.1, 0.01

_Block = list[list[Conv]]  # each inner list is a chain whose result is added to its input


class _Stage(NamedTuple):
    """A `_Stage` raises the rate, and then takes the mean of several residual blocks."""

    upsampler: Conv
    blocks: list[_Block]

    @property
    def reach(self) -> int:
        return max(sum(conv.reach for chain in block for conv in chain) for block in self.blocks)

    @property
    def spare(self) -> int:
        """How many steps the upsampler gives beyond each end of its input."""
        return (self.upsampler.taps - self.upsampler.stride) // 2


def write_vocoder(graph: GraphBuilder, weights: Weights, *, winograd: bool) -> None:
    """The input "run" is the first frame to voice, and the one after the last."""
    op, fast = graph.op, partial(convolve_winograd if winograd else convolve, graph)
    first = weights.conv("dec.conv_pre", *weights.for_speaker("dec.cond"))
    stages, last = _stages(weights), weights.conv("dec.conv_post")
    latent = graph.input("latent", np.float32, "frames", first.weight.shape[1])
    run, frames = graph.input("run", np.int64, 2), length(graph, latent)

    def crop(x: Value, origin: Value, rate: int, margin: int) -> tuple[Value, Value]:
        """`origin` is where `x` starts in the clause, of which a frame is now `rate` steps."""
        edges = op("Add", op("Mul", run, ints(rate)), ints(-margin, margin))
        edges = op("Min", op("Max", edges, ints(0)), op("Mul", frames, ints(rate)))
        start, end = graph.ops(2, "Split", op("Sub", edges, origin), num_outputs=2)
        return op("Slice", x, start, end), op("Add", origin, start)

    margins = [last.reach]  # what each upsampler's input needs, and then the last convolution's
    for stage in reversed(stages):
        margins.insert(0, -(-(margins[0] + stage.reach + stage.spare) // stage.upsampler.stride))

    x, origin = crop(latent, graph.constant(ints(0)), 1, margins[0] + first.reach)
    x, rate, scale = convolve(graph, x, first), 1, 1.0
    for stage, before, after in zip(stages, margins, margins[1:], strict=False):
        x, origin = crop(x, origin, rate, before)
        x = op("LeakyRelu", x, alpha=_SLOPE)
        x = convolve_transposed(graph, x, stage.upsampler.scaled(scale))
        rate *= stage.upsampler.stride
        origin = op("Sub", op("Mul", origin, ints(stage.upsampler.stride)), ints(stage.spare))
        x, origin = crop(x, origin, rate, after + stage.reach)
        x = op("Sum", *(_residual(graph, x, block, fast) for block in stage.blocks))
        scale = 1 / len(stage.blocks)  # the next weights divide the sum
    x = fast(op("LeakyRelu", x, alpha=_LAST_SLOPE), last.scaled(scale))
    graph.output("samples", op("Tanh", crop(x, origin, rate, 0)[0]))


def _residual(
    graph: GraphBuilder, x: Value, block: _Block, apply: Callable[[Value, Conv], Value]
) -> Value:
    for chain in block:
        y = x
        for conv in chain:
            y = apply(graph.op("LeakyRelu", y, alpha=_SLOPE), conv)
        x = graph.op("Add", x, y)
    return x


def _stages(weights: Weights) -> list[_Stage]:
    """A voice of high quality has two convolutions to a chain, and the others have one."""
    lists = ("convs",) if weights.has_conv("dec.resblocks.0.convs.0") else ("convs1", "convs2")
    blocks = [
        [
            [weights.conv(f"dec.resblocks.{block}.{each}.{chain}") for each in lists]
            for chain in weights.numbers(f"dec.resblocks.{block}.{lists[0]}.{{}}")
        ]
        for block in weights.numbers(f"dec.resblocks.{{}}.{lists[0]}.0")
    ]
    upsamplers = [weights.conv(f"dec.ups.{n}") for n in weights.numbers("dec.ups.{}")]
    size = len(blocks) // len(upsamplers)
    return [_Stage(conv, blocks[n * size :][:size]) for n, conv in enumerate(upsamplers)]
