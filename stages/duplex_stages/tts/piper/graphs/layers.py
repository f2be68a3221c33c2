"""Convolutions are written as matrix products, on signals of the shape [steps, channels]."""

import numpy as np
from numpy.typing import NDArray

from duplex_stages.ort.builder import GraphBuilder, Value
from duplex_stages.ort.int8 import quantize_weight
from duplex_stages.tts.piper.graphs.weights import Conv

# Winograd's method evaluates polynomials at these points and at infinity. More points would save
# more products, but each one magnifies the rounding errors.
_POINTS = (0, 1, -1, 1 / 2, -1 / 2, 2, -2, 3 / 4, -3 / 4, 4 / 3, -4 / 3, 1 / 4, -4)
_MAX_TILE = 8


def ints(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)


def length(graph: GraphBuilder, x: Value) -> Value:
    return graph.op("Shape", x, end=1)


def count_to(graph: GraphBuilder, end: Value) -> Value:
    """Return the column [end, 1] of the numbers from 0."""
    numbers = graph.op("Range", np.int64(0), graph.op("Squeeze", end), np.int64(1))
    return graph.reshape(numbers, -1, 1)


def halves(graph: GraphBuilder, x: Value) -> list[Value]:
    return graph.ops(2, "Split", x, axis=1, num_outputs=2)


def windows(graph: GraphBuilder, x: Value, taps: int, dilation: int, padding: int) -> Value:
    """Return [steps, taps, channels], with `padding` zeros at each end of the signal."""
    padded = graph.op("Pad", x, ints(padding, 0, padding, 0)) if padding else x
    steps = graph.op("Sub", length(graph, padded), ints((taps - 1) * dilation))
    rows = graph.op("Add", count_to(graph, steps), dilation * np.arange(taps))
    return graph.op("Gather", padded, rows)


def convolve(graph: GraphBuilder, x: Value, conv: Conv) -> Value:
    return graph.op("Gemm", _patches(graph, x, conv), conv.matrix.T, conv.bias)


def convolve_in_8_bits(graph: GraphBuilder, x: Value, conv: Conv) -> Value:
    """The whole signal has one scale, so that it is rounded once and not once for each tap."""
    if conv.reach:  # before it is rounded, as a zero is then some other byte
        x = graph.op("Pad", x, ints(conv.reach, 0, conv.reach, 0))
    x, scale, zero = graph.ops(3, "DynamicQuantizeLinear", x)
    weight, scales = quantize_weight(conv.matrix)
    operands = _patches(graph, x, conv, is_padded=True), weight.T, scale, scales, zero, None
    return graph.op("com.microsoft.MatMulIntegerToFloat", *operands, conv.bias)


def _patches(graph: GraphBuilder, x: Value, conv: Conv, *, is_padded: bool = False) -> Value:
    if conv.taps == 1:
        return x
    padding = 0 if is_padded else conv.reach
    return graph.reshape(windows(graph, x, conv.taps, conv.dilation, padding), 0, -1)


def convolve_depthwise(graph: GraphBuilder, x: Value, conv: Conv) -> Value:
    near = windows(graph, x, conv.taps, conv.dilation, conv.reach)
    sums = graph.op("ReduceSum", graph.op("Mul", near, conv.weight[:, 0].T), ints(1), keepdims=0)
    return graph.op("Add", sums, conv.bias)


def convolve_transposed(graph: GraphBuilder, x: Value, conv: Conv) -> Value:
    """Each step gives `stride` steps. The (taps - stride) / 2 spare ones at each end are kept."""
    inputs, outputs, _ = conv.weight.shape
    taps = conv.taps // conv.stride
    weight = conv.weight.reshape(inputs, outputs, taps, conv.stride)[:, :, ::-1]
    weight = weight.transpose(2, 0, 3, 1).reshape(taps * inputs, -1)
    near = graph.reshape(windows(graph, x, taps, 1, taps - 1), 0, -1)
    return graph.reshape(
        graph.op("Gemm", near, weight, np.tile(conv.bias, conv.stride)), -1, outputs
    )


def as_image(graph: GraphBuilder, x: Value, channels: int) -> Value:
    """Return [1, channels, 1, steps], which ONNX Runtime keeps in blocks of channels on x86.

    It begins to do so at a pooling or a convolution. This pooling changes no value.
    """
    x = graph.op("Transpose", graph.reshape(x, 1, 1, -1, channels), perm=(0, 3, 1, 2))
    return graph.op("MaxPool", x, kernel_shape=(1, 1))


def from_image(graph: GraphBuilder, x: Value, channels: int) -> Value:
    return graph.reshape(graph.op("Transpose", x, perm=(0, 2, 3, 1)), -1, channels)


def convolve_image(graph: GraphBuilder, x: Value, conv: Conv) -> Value:
    shape = {"pads": (0, conv.reach) * 2, "dilations": (1, conv.dilation)}
    return graph.op("Conv", x, conv.weight[:, :, None], conv.bias, **shape)


def convolve_to_one(graph: GraphBuilder, x: Value, conv: Conv) -> Value:
    """Return [steps] for one output. Each tap's products are made first, as they are few."""
    taps = graph.op("Gemm", conv.weight[0].T, x, transB=1)
    taps = graph.op("Pad", taps, ints(0, conv.reach, 0, conv.reach))
    steps, shifted = length(graph, x), []
    for tap in range(conv.taps):
        start = ints(tap, tap * conv.dilation)
        end = graph.op("Add", graph.op("Mul", steps, ints(0, 1)), start + ints(1, 0))
        shifted.append(graph.op("Slice", taps, start, end))
    return graph.reshape(graph.op("Sum", *shifted, conv.bias), -1)


def convolve_winograd(graph: GraphBuilder, x: Value, conv: Conv) -> Value:
    """Compute a tile of outputs with tile + taps - 1 products, in place of tile * taps.

    See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). A dilated
    convolution is an ordinary one on rows that each hold `dilation` steps.
    """
    op, (outputs, inputs, taps), dilation = graph.op, conv.weight.shape, conv.dilation
    tile = min(_MAX_TILE, len(_POINTS) + 2 - taps)
    points, span = tile + taps - 1, tile * dilation
    into = np.linalg.inv(_powers(points, points)).T
    weight = np.einsum("pt,oit->pio", _powers(points, taps), conv.weight)
    back = _powers(points, tile).T

    steps = length(graph, x)
    tiles = op("Div", op("Add", steps, ints(span - 1)), ints(span))
    after = op("Add", op("Sub", op("Mul", tiles, ints(span)), steps), ints(conv.reach))
    x = op("Pad", x, op("Concat", ints(conv.reach, 0), after, ints(0), axis=0))
    numbers = count_to(graph, tiles)
    starts = graph.reshape(op("Mul", numbers, ints(tile)), 1, -1)
    rows = op("Add", starts, np.arange(points)[:, None])
    x = op("Gather", graph.reshape(x, -1, dilation * inputs), rows)

    x = op("MatMul", into.astype("f"), graph.reshape(x, points, -1))
    x = op("MatMul", graph.reshape(x, points, -1, inputs), weight.astype("f"))
    x = op("MatMul", back.astype("f"), graph.reshape(x, points, -1))
    if conv.bias.any():  # adding to long rows is several times as fast
        x = op("Add", graph.reshape(x, -1, span * outputs), np.tile(conv.bias, span))

    # The steps lie as [tile, tiles, dilation], and belong in the order [tiles, tile, dilation].
    place, phase = np.divmod(np.arange(span), dilation)
    within = op("Add", op("Mul", tiles, place * dilation), phase)
    order = graph.reshape(op("Add", op("Mul", numbers, ints(dilation)), within), -1)
    return op("Gather", graph.reshape(x, -1, outputs), op("Slice", order, ints(0), steps))


def _powers(points: int, terms: int) -> NDArray[np.float64]:
    """Return the matrix that evaluates a polynomial of so many terms at so many points."""
    finite = np.vander(np.array(_POINTS[: points - 1], np.float64), terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]])
