"""Silero's weights are put into a leaner graph, which takes several frames of a stream in one run.

The makers' graph spends most of its time on shapes, and on convolutions over four positions or
fewer. Here each layer is one matrix product.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from duplex_stages.ort.builder import GraphBuilder, Value, building

_HOP = _UNITS = 128
_STRIDES = (1, 2, 2, 1)

Weights = dict[str, NDArray[Any]]


def convert(source: Path, target: Path) -> None:
    """The graph takes 16-bit `windows` [frames, streams, 576] and the LSTM's state."""
    tensors = onnx.load(source).graph.initializer
    weights = {each.name.removeprefix("model."): numpy_helper.to_array(each) for each in tensors}
    with building(target) as graph:
        windows = graph.input("windows", np.int16, "frames", "streams", 576)
        state = [graph.input(name, np.float32, 1, "streams", _UNITS) for name in ("h", "c")]
        features = _encode(graph, weights, _spectra(graph, weights, windows))
        shape = graph.op("Concat", graph.op("Shape", windows, end=2), np.array([_UNITS]), axis=0)
        ih, hh, *biases = (
            # PyTorch orders the gates input, forget, cell, output. ONNX puts the output second.
            np.concatenate([np.split(weights[f"decoder.rnn.{name}"], 4)[at] for at in (0, 3, 1, 2)])
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        layer = ih[None], hh[None], np.concatenate(biases)[None]
        steps = graph.op("Reshape", features, shape)
        outputs, h, c = graph.ops(3, "LSTM", steps, *layer, None, *state, hidden_size=_UNITS)
        rows = graph.reshape(graph.op("Relu", outputs), -1, _UNITS)
        head = weights["decoder.decoder.2.weight"][0], weights["decoder.decoder.2.bias"]
        graph.output("speech", graph.op("Sigmoid", graph.op("Gemm", rows, *head)))
        graph.output("next_h", h)
        graph.output("next_c", c)


def _spectra(graph: GraphBuilder, weights: Weights, windows: Value) -> Value:
    """Return the magnitudes of four overlapping spectra for each window: [windows * 4, bins]."""
    samples = graph.op("Cast", windows, to=onnx.TensorProto.FLOAT)
    padded = graph.op("Pad", samples, np.array([0, 0, 0, 0, 0, _HOP // 2]), mode="reflect")
    hops = graph.reshape(padded, -1, 5, _HOP)
    pairs = graph.op("Gather", hops, np.arange(4)[:, None] + np.arange(2), axis=1)
    basis = weights["stft.forward_basis_buffer"][:, 0].T / np.float32(32768)
    parts = graph.op("MatMul", graph.reshape(pairs, -1, 2 * _HOP), basis)
    squares = graph.ops(2, "Split", graph.op("Mul", parts, parts), axis=1, num_outputs=2)
    return graph.op("Sqrt", graph.op("Add", *squares))


def _encode(graph: GraphBuilder, weights: Weights, values: Value) -> Value:
    """Apply the four convolutions, which leave one position: [windows, units]."""
    length = 4
    for number, stride in enumerate(_STRIDES):
        kernel = weights[f"encoder.{number}.reparam_conv.weight"].transpose(2, 1, 0)
        bias = weights[f"encoder.{number}.reparam_conv.bias"]
        if length > stride:
            values = graph.reshape(values, -1, length, kernel.shape[1])
            values = graph.op("Pad", values, np.array([0, 1, 0, 0, 1, 0]))
            taps = np.arange(0, length, stride)[:, None] + np.arange(3)
            values = graph.op("Gather", values, taps, axis=1)
        else:  # there is one output, and the other taps would meet only padding
            kernel = kernel[1 : 1 + length]
        matrix = kernel.reshape(-1, len(bias))
        rows = graph.reshape(values, -1, len(matrix))
        values, length = graph.op("Relu", graph.op("Gemm", rows, matrix, bias)), length // stride
    return values
