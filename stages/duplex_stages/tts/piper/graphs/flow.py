"""The flow turns frames drawn from the encoder's distributions into the vocoder's latent frames."""

import numpy as np

from duplex_stages.ort.builder import GraphBuilder, Value
from duplex_stages.tts.piper.graphs.layers import convolve, convolve_in_8_bits, halves
from duplex_stages.tts.piper.graphs.weights import Conv, Weights

# VITS reverses the channels before each coupling. Here every other one has its weights reversed.
_COUPLINGS = ((6, -1), (4, 1), (2, -1), (0, 1))


def write_flow(graph: GraphBuilder, weights: Weights, *, in_8_bits: bool) -> None:
    """The halves of the channels take turns to be shifted by a function of the other half."""
    channels = weights.conv("dec.conv_pre").weight.shape[1]
    shifted, kept = halves(graph, graph.input("drawn", np.float32, "frames", channels))
    for n, order in _COUPLINGS:
        pre, post = (weights.conv(f"flow.flows.{n}.{part}") for part in ("pre", "post"))
        x = convolve(graph, kept, Conv(pre.weight[:, ::order], pre.bias))
        x = _wavenet(graph, weights, x, f"flow.flows.{n}.enc", in_8_bits=in_8_bits)
        x = convolve(graph, x, Conv(post.weight[::order], post.bias[::order]))
        shifted, kept = kept, graph.op("Sub", shifted, x)
    graph.output("latent", graph.op("Concat", shifted, kept, axis=1))


def _wavenet(
    graph: GraphBuilder, weights: Weights, x: Value, name: str, *, in_8_bits: bool
) -> Value:
    """Each layer adds to the next one's input, and to the result."""
    op, apply = graph.op, convolve_in_8_bits if in_8_bits else convolve
    layers = list(weights.numbers(name + ".in_layers.{}"))
    skips = []
    for n, speaker in enumerate(weights.for_speaker(f"{name}.cond_layer", len(layers))):
        signal, gate = halves(
            graph, apply(graph, x, weights.conv(f"{name}.in_layers.{n}", speaker))
        )
        gated = op("Mul", op("Tanh", signal), op("Sigmoid", gate))
        skip = apply(graph, gated, weights.conv(f"{name}.res_skip_layers.{n}"))
        if n != layers[-1]:
            residual, skip = halves(graph, skip)
            x = op("Add", x, residual)
        skips.append(skip)
    return op("Sum", *skips)
