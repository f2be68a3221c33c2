"""Matrix products run on 8-bit weights and 8-bit activations, with one scale for each row.

That is two to three times as fast for a batch as scales for small blocks are. But a transformer's
activations have a few channels that are far larger than the rest, and one scale would round the
rest away. So both sides of a product are first rotated, which spreads each channel over many and
leaves the product as it was.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from duplex_stages.ort.builder import GraphBuilder, Value

Floats = NDArray[np.float32]

_LARGEST = 127
_STEP, _ZERO = np.float32(1 / _LARGEST), np.uint8(128)
_MAX_BLOCK = 64


class Quantized(NamedTuple):
    """`Quantized` activations are bytes [rows, width] and the peak of each row [rows, 1]."""

    values: Value
    peaks: Value


def hadamard(size: int) -> Floats:
    """A rotation that gives each of `size` channels, a power of two, an equal part of all."""
    bits = np.arange(size)
    signs = np.where(np.bitwise_count(bits[:, None] & bits) % 2, -1, 1)
    return (signs / math.sqrt(size)).astype(np.float32)


def block_rotation(width: int) -> Floats:
    """A rotation for each block of `width` channels."""
    return hadamard(math.gcd(width, _MAX_BLOCK))


def rotated(weight: Floats, rotation: Floats) -> Floats:
    """Rotate each block of the last axis."""
    return (weight.reshape(-1, len(rotation)) @ rotation).reshape(weight.shape)


def rotate(graph: GraphBuilder, x: Value, weight: Floats) -> tuple[Value, Floats]:
    """Rotate both sides of a product: x [rows, width] and weight [outputs, width].

    One rotation within blocks and one across them mix all channels, at a small part of the cost.
    """
    within = block_rotation(width := weight.shape[1])
    blocks = width // len(within)
    centres = np.arange(blocks) + 0.5
    cosines = np.cos(np.pi / blocks * np.outer(centres, centres)) * math.sqrt(2 / blocks)
    across, shape = cosines.astype(np.float32), (-1, blocks, len(within))
    x = graph.op("MatMul", across, graph.op("MatMul", graph.reshape(x, *shape), within))
    weight = across @ rotated(weight, within).reshape(shape)
    return graph.reshape(x, -1, width), weight.reshape(-1, width)


def quantize(graph: GraphBuilder, x: Value) -> Quantized:
    """x [rows, width]. No row's result depends on another, and a row of zeros gives zeros."""
    peaks = graph.op("ReduceMax", graph.op("Abs", x), np.array([1]))
    return Quantized(graph.op("QuantizeLinear", graph.op("Div", x, peaks), _STEP, _ZERO), peaks)


def linear(
    graph: GraphBuilder,
    x: Quantized,
    weight: Floats,
    bias: Floats | None = None,
    onto: Value | None = None,
) -> Value:
    """weight [outputs, width] -> [rows, outputs], which is added to `onto` if that is given."""
    values, scales = quantize_weight(weight)
    product = graph.op(
        "com.microsoft.MatMulIntegerToFloat", x.values, values.T, _STEP, scales, _ZERO
    )
    if onto is None:
        result = graph.op("Mul", product, x.peaks)
    else:
        result = graph.op("com.microsoft.GatedAdd", onto, product, x.peaks)
    return result if bias is None else graph.op("Add", result, bias)


def linear_with_one_scale(graph: GraphBuilder, x: Value, weight: Floats, bias: Floats) -> Value:
    """As `quantize` and `linear` in one operator, for rows of like size from a single job."""
    values, scales = quantize_weight(weight)
    return graph.op("com.microsoft.DynamicQuantizeMatMul", x, values.T, scales, None, bias)


def quantize_weight(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    """AVX2 adds neighbouring products in 16 bits, so the sum of each pair must fit in 8 too."""
    pairs = weight[:, :-1:2] + weight[:, 1::2]
    peaks = np.maximum(np.abs(weight).max(axis=1), np.abs(pairs).max(axis=1))
    scales = np.maximum(peaks, 1e-20) / _LARGEST
    return np.rint(weight / scales[:, None]).astype(np.int8), scales
