"""The vocoder, a HiFi-GAN, turns any run of a clause's latent frames into samples.

Before each stage the signal is cut down to what the run depends on. So slices join as if the
clause had been voiced whole, and their context costs little.
"""

import platform
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from duplex_stages.ort.builder import GraphBuilder, Value
from duplex_stages.tts.piper.graphs.layers import (
    as_image,
    convolve,
    convolve_image,
    convolve_to_one,
    convolve_transposed,
    convolve_winograd,
    from_image,
    ints,
    length,
)
from duplex_stages.tts.piper.graphs.weights import Conv, Weights

_SLOPE, _LAST_SLOPE = 0.1, 0.01
# The last stages are bound by memory, so a CPU runs them on tiles that stay in its cache.
_TILED_STAGES, _TILE_FRAMES = 2, 16
# With so few channels, Winograd's transforms cost more than they save over x86's direct kernel.
_MAX_DIRECT_CHANNELS = 32

_Convolve = Callable[[GraphBuilder, Value, Conv], Value]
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


class _Signal(NamedTuple):
    """A `_Signal` is a stretch of a clause, from the step `origin`, at `rate` steps a frame."""

    x: Value
    origin: Value
    rate: int


def write_vocoder(graph: GraphBuilder, weights: Weights, *, for_cpu: bool) -> None:
    """The input "run" is the first frame to voice, and the one after the last."""
    _Vocoder(graph, weights, for_cpu).write()


class _Vocoder:
    """A `_Vocoder` adds the nodes of a vocoder to a graph."""

    def __init__(self, graph: GraphBuilder, weights: Weights, for_cpu: bool) -> None:
        self._graph, self._for_cpu = graph, for_cpu
        self._first = weights.conv("dec.conv_pre", *weights.for_speaker("dec.cond"))
        self._stages, self._last = _stages(weights), weights.conv("dec.conv_post")
        self._latent = graph.input("latent", np.float32, "frames", self._first.weight.shape[1])
        self._frames = length(graph, self._latent)
        # What each upsampler's input needs beyond the run, and then the last convolution's.
        self._margins = [self._last.reach]
        for stage in reversed(self._stages):
            needed = self._margins[0] + stage.reach + stage.spare
            self._margins.insert(0, -(-needed // stage.upsampler.stride))

    def write(self) -> None:
        graph, op = self._graph, self._graph.op
        run = graph.input("run", np.int64, 2)
        signal = _Signal(self._latent, graph.constant(ints(0)), 1)
        signal = self._crop(signal, run, self._margins[0] + self._first.reach)
        signal = signal._replace(x=convolve(graph, signal.x, self._first))
        for index in range(len(self._stages))[:-_TILED_STAGES]:
            signal = self._stage(signal, run, index)
        if not self._for_cpu:
            graph.output("samples", self._samples(signal, run))
            return
        start, end = graph.ops(2, "Split", run, num_outputs=2)
        frames = op("Sub", end, start)
        tiles = op("Div", op("Add", frames, ints(_TILE_FRAMES - 1)), ints(_TILE_FRAMES))

        def tile(number: Value) -> Value:
            edges = op("Div", op("Mul", op("Add", number, ints(0, 1)), frames), tiles)
            return self._samples(signal, op("Add", start, edges))

        graph.output("samples", graph.concat_loop(op("Squeeze", tiles), tile))

    def _samples(self, signal: _Signal, run: Value) -> Value:
        graph = self._graph
        for index in range(len(self._stages))[-_TILED_STAGES:]:
            signal = self._stage(signal, run, index)
        x = graph.op("LeakyRelu", signal.x, alpha=_LAST_SLOPE)
        x = convolve_to_one(graph, x, self._last.scaled(1 / len(self._stages[-1].blocks)))
        return graph.op("Tanh", self._crop(signal._replace(x=x), run, 0).x)

    def _stage(self, signal: _Signal, run: Value, index: int) -> _Signal:
        """The result is the sum of the blocks. The next weights divide it."""
        graph, op, stage = self._graph, self._graph.op, self._stages[index]
        upsampler = stage.upsampler.scaled(1 / len(stage.blocks) if index else 1)
        x, origin, rate = self._crop(signal, run, self._margins[index])
        x = convolve_transposed(graph, op("LeakyRelu", x, alpha=_SLOPE), upsampler)
        origin = op("Sub", op("Mul", origin, ints(upsampler.stride)), ints(stage.spare))
        signal = _Signal(x, origin, rate * upsampler.stride)
        signal = self._crop(signal, run, self._margins[index + 1] + stage.reach)
        return signal._replace(x=self._blocks(signal.x, stage))

    def _blocks(self, x: Value, stage: _Stage) -> Value:
        graph, channels = self._graph, len(stage.upsampler.bias)

        def summed(x: Value, apply: _Convolve) -> Value:
            return graph.op("Sum", *(_residual(graph, x, block, apply) for block in stage.blocks))

        if not self._for_cpu:
            return summed(x, convolve)
        if channels > _MAX_DIRECT_CHANNELS or platform.machine() != "x86_64":
            return summed(x, convolve_winograd)
        return from_image(graph, summed(as_image(graph, x, channels), convolve_image), channels)

    def _crop(self, signal: _Signal, run: Value, margin: int) -> _Signal:
        op, (x, origin, rate) = self._graph.op, signal
        edges = op("Add", op("Mul", run, ints(rate)), ints(-margin, margin))
        edges = op("Min", op("Max", edges, ints(0)), op("Mul", self._frames, ints(rate)))
        start, end = self._graph.ops(2, "Split", op("Sub", edges, origin), num_outputs=2)
        return _Signal(op("Slice", x, start, end), op("Add", origin, start), rate)


def _residual(graph: GraphBuilder, x: Value, block: _Block, apply: _Convolve) -> Value:
    for chain in block:
        y = x
        for conv in chain:
            y = apply(graph, graph.op("LeakyRelu", y, alpha=_SLOPE), conv)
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
