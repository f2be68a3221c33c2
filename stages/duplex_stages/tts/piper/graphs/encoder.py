"""The encoder gives each phoneme a distribution of latent frames, and a duration."""

import math

import numpy as np
from onnx import TensorProto

from duplex_stages.ort.builder import GraphBuilder, Value
from duplex_stages.tts.piper.graphs.layers import (
    convolve,
    convolve_depthwise,
    count_to,
    halves,
    ints,
    length,
)
from duplex_stages.tts.piper.graphs.weights import Conv, Weights

# These are fixed in VITS's code, and so are not among a voice's weights.
_DURATION_FLOWS = (7, 5, 3)
_SPLINE_BOUND = 5.0
_MIN_BIN_SHARE = _MIN_SLOPE = 1e-3


def write_encoder(graph: GraphBuilder, weights: Weights) -> None:
    """Durations are in frames, at the voice's own speed and not yet rounded."""
    table = weights.table("input")
    ids = graph.input("ids", np.int64, "ids")
    x = graph.op("Gather", table * np.float32(math.sqrt(table.shape[1])), ids)
    for n in weights.numbers("enc_p.encoder.attn_layers.{}.conv_q"):
        attended = _attend(graph, weights, x, f"enc_p.encoder.attn_layers.{n}")
        x = _norm(graph, weights, graph.op("Add", x, attended), f"enc_p.encoder.norm_layers_1.{n}")
        widen, narrow = (weights.conv(f"enc_p.encoder.ffn_layers.{n}.conv_{i}") for i in (1, 2))
        fed = convolve(graph, graph.op("Relu", convolve(graph, x, widen)), narrow)
        x = _norm(graph, weights, graph.op("Add", x, fed), f"enc_p.encoder.norm_layers_2.{n}")
    means, log_spreads = halves(graph, convolve(graph, x, weights.conv("enc_p.proj")))
    graph.output("means", means)
    graph.output("spreads", graph.op("Exp", log_spreads))
    graph.output("durations", _durations(graph, weights, x))


def _norm(graph: GraphBuilder, weights: Weights, x: Value, name: str) -> Value:
    return graph.op("LayerNormalization", x, weights[f"{name}.gamma"], weights[f"{name}.beta"])


def _attend(graph: GraphBuilder, weights: Weights, x: Value, name: str) -> Value:
    """Within a short window, each distance between two phonemes has a key and a value too."""
    op = graph.op
    [near_keys], [near_values] = weights[f"{name}.emb_rel_k"], weights[f"{name}.emb_rel_v"]
    window, width = near_keys.shape
    heads = len(weights.conv(f"{name}.conv_q").weight) // width

    def project(part: str, *order: int) -> Value:
        projected = convolve(graph, x, weights.conv(f"{name}.conv_{part}"))
        return op("Transpose", graph.reshape(projected, 0, heads, width), perm=order)

    def pick(rows: Value, columns: Value) -> Value:
        return op("GatherElements", rows, op("Expand", columns, ints(heads, 1, 1)), axis=2)

    queries = op("Mul", project("q", 1, 0, 2), np.float32(width**-0.5))
    places = count_to(graph, length(graph, x))
    distances = op("Sub", op("Transpose", places), op("Sub", places, ints(window // 2 + 1)))
    near_scores = op("MatMul", queries, np.pad(near_keys, ((1, 1), (0, 0))).T)
    near_scores = pick(near_scores, op("Clip", distances, np.int64(0), np.int64(window + 1)))
    shares = op("Softmax", op("Add", op("MatMul", queries, project("k", 1, 2, 0)), near_scores))
    padded = op("Pad", shares, ints(0, 0, window // 2, 0, 0, window // 2))
    near = op("MatMul", pick(padded, op("Add", places, np.arange(window))), near_values)
    mixed = op("Add", op("MatMul", shares, project("v", 1, 0, 2)), near)
    mixed = graph.reshape(op("Transpose", mixed, perm=(1, 0, 2)), 0, -1)
    return convolve(graph, mixed, weights.conv(f"{name}.conv_o"))


def _durations(graph: GraphBuilder, weights: Weights, text: Value) -> Value:
    """Two channels of noise take turns to bend each other, and one ends as the log duration."""
    text = convolve(graph, text, weights.conv("dp.pre", *weights.for_speaker("dp.cond")))
    text = convolve(graph, _separable(graph, weights, text, "dp.convs"), weights.conv("dp.proj"))
    bent, kept = halves(graph, graph.input("noise", np.float32, "ids", 2))
    for name in (f"dp.flows.{n}" for n in _DURATION_FLOWS):
        x = graph.op("Add", convolve(graph, kept, weights.conv(f"{name}.pre")), text)
        x = _separable(graph, weights, x, f"{name}.convs")
        bent, kept = kept, _invert_spline(graph, bent, x, weights.conv(f"{name}.proj"))
    shift, scale = weights.affine("dp.flows.0")
    return graph.op("Exp", graph.op("Mul", graph.op("Sub", kept, shift[0]), scale[0]))


def _separable(graph: GraphBuilder, weights: Weights, x: Value, name: str) -> Value:
    for n in weights.numbers(name + ".convs_sep.{}"):
        y = convolve_depthwise(graph, x, weights.conv(f"{name}.convs_sep.{n}"))
        y = graph.op("Gelu", _norm(graph, weights, y, f"{name}.norms_1.{n}"))
        y = convolve(graph, y, weights.conv(f"{name}.convs_1x1.{n}"))
        x = graph.op("Add", x, graph.op("Gelu", _norm(graph, weights, y, f"{name}.norms_2.{n}")))
    return x


def _invert_spline(graph: GraphBuilder, y: Value, features: Value, projection: Conv) -> Value:
    """Solve spline(x) = y. See Durkan and others, "Neural Spline Flows" (2019), equations 6-8."""
    op = graph.op
    bins = (len(projection.weight) + 1) // 3
    raw = convolve(graph, features, projection)
    widths, heights, slopes = graph.ops(3, "Split", raw, ints(bins, bins, bins - 1), axis=1)

    def knots(sizes: Value) -> Value:
        shares = op("Softmax", op("Mul", sizes, np.float32(projection.weight.shape[1] ** -0.5)))
        sums = 2 * _SPLINE_BOUND * np.triu(np.ones((bins, bins + 1), "f"), 1)
        least = _MIN_BIN_SHARE * sums.sum(axis=0) - _SPLINE_BOUND
        return op("Gemm", shares, sums * (1 - _MIN_BIN_SHARE * bins), least)

    xs, ys = knots(widths), knots(heights)
    slopes = op("Add", op("Softplus", slopes), np.float32(_MIN_SLOPE))
    slopes = op("Pad", slopes, ints(0, 1, 0, 1), np.float32(1))
    inside = op("Clip", y, np.float32(-_SPLINE_BOUND), np.float32(_SPLINE_BOUND))
    passed = op("GreaterOrEqual", inside, op("Slice", ys, ints(1), ints(-1), ints(1)))
    ends = op("Add", op("ReduceSum", op("Cast", passed, to=TensorProto.INT64), ints(1)), ints(0, 1))
    (x0, x1), (y0, y1), (slope0, slope1) = (
        halves(graph, op("GatherElements", each, ends, axis=1)) for each in (xs, ys, slopes)
    )
    width, height, rise = op("Sub", x1, x0), op("Sub", y1, y0), op("Sub", inside, y0)
    slope = op("Div", height, width)
    bend = op("Mul", rise, op("Sub", op("Add", slope0, slope1), op("Add", slope, slope)))
    a = op("Add", op("Mul", height, op("Sub", slope, slope0)), bend)
    b = op("Sub", op("Mul", height, slope0), bend)
    minus_2c = op("Mul", op("Add", slope, slope), rise)
    square = op("Add", op("Mul", b, b), op("Mul", op("Add", a, a), minus_2c))
    share = op("Div", minus_2c, op("Add", b, op("Sqrt", op("Relu", square))))
    # Beyond its bounds, the spline goes on with a slope of one.
    return op("Sum", x0, op("Mul", share, width), op("Sub", y, inside))
