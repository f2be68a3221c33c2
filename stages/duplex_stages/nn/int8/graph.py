"""A checkpoint is written out as one graph with 8-bit products, which reads its KV in place.

The graph takes the new tokens of all rows end to end. Only attention sees them row by row, padded
to one length, with each row at the place of its strip in the store.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from duplex_stages.nn.shape import UNUSED_TENSORS, DecoderShape
from duplex_stages.nn.tensor_files import Arrays
from duplex_stages.ort import int8
from duplex_stages.ort.builder import GraphBuilder, Value, building
from duplex_stages.ort.int8 import Floats

Levels = Mapping[str, Floats]
"""The usual size of each channel that enters a product, by the name of the product."""


class ArrayWeights(Protocol):
    """`ArrayWeights` is where a graph gets its tensors, such as `Arrays`."""

    def take(self, name: str, *shape: int) -> Floats: ...

    def __contains__(self, name: str) -> bool: ...


def write_graph(shape: DecoderShape, weights: Arrays, levels: Levels | None, path: Path) -> None:
    """With no `levels`, the graph is less exact, and also gives out what they are measured on."""
    with building(path) as graph:
        _DecoderGraph(graph, shape, weights, levels).write()
    weights.finish(ignoring=UNUSED_TENSORS)


def write_backbone(shape: DecoderShape, weights: ArrayWeights, path: Path) -> None:
    """Write only the layers and the last norm. With no tokens to measure, it balances nothing."""
    with building(path) as graph:
        _DecoderGraph(graph, shape, weights, {}).write_backbone()


class _DecoderGraph:
    """A `_DecoderGraph` adds the nodes of a decoder to a graph."""

    def __init__(
        self, graph: GraphBuilder, shape: DecoderShape, weights: ArrayWeights, levels: Levels | None
    ) -> None:
        self._graph, self._shape, self._weights, self._levels = graph, shape, weights, levels
        self._padded = graph.input("padded", np.int64, "strips", "longest_new")
        self._packed = graph.input("packed", np.int64, "tokens")
        self._counts = graph.input("counts", np.int32, "strips")
        self._lasts = graph.input("lasts", np.int32, "strips")
        self._longest = graph.input("longest", np.int32)
        positions = np.arange(shape.max_position_embeddings, dtype=np.float32)
        angles = np.outer(positions, shape.frequencies)
        self._cos, self._sin = graph.constant(np.cos(angles)), graph.constant(np.sin(angles))

    def write(self) -> None:
        graph, shape = self._graph, self._shape
        size = shape.vocab_size, shape.hidden_size
        head = embeddings = self._weights.take("model.embed_tokens.weight", *size)
        if not shape.tie_word_embeddings:
            head = self._weights.take("lm_head.weight", *size)
        # The table is mapped, so only the rows that are looked up take any memory.
        x = graph.op("Gather", embeddings, graph.input("tokens", np.int64, "tokens"))
        x = graph.op("Gather", self._add_layers(x), graph.input("wanted", np.int64, "wanted"))
        x, head = self._normed(x, "model.norm", head)
        graph.output("logits", int8.linear(graph, int8.quantize(graph, x), head))

    def write_backbone(self) -> None:
        graph, width = self._graph, self._shape.hidden_size
        x = self._add_layers(graph.input("embeddings", np.float32, "tokens", width))
        graph.output("states", self._rms_norm(x, self._weights.take("model.norm.weight", width)))

    def _add_layers(self, x: Value) -> Value:
        for layer in range(self._shape.num_hidden_layers):
            x = self._add_mlp(self._add_attention(x, layer), f"model.layers.{layer}")
        return x

    def _add_attention(self, stream: Value, layer: int) -> Value:
        graph, shape, at = self._graph, self._shape, f"model.layers.{layer}"
        width, dim = shape.hidden_size, shape.head_size
        heads, kv_heads = shape.num_attention_heads, shape.kv_heads
        q, q_bias = self._take(f"{at}.self_attn.q_proj", heads * dim, width)
        k, k_bias = self._take(f"{at}.self_attn.k_proj", kv_heads * dim, width)
        v, v_bias = self._take(f"{at}.self_attn.v_proj", kv_heads * dim, width)
        out, out_bias = self._take(f"{at}.self_attn.o_proj", width, heads * dim)
        # Attention only averages its values, so they can be rotated for the next product at once.
        rotation = int8.block_rotation(dim)
        v, v_bias = int8.rotated(v.T, rotation).T, int8.rotated(v_bias, rotation)

        x, weight = self._normed(stream, f"{at}.input_layernorm", np.concatenate((q, k, v)))
        bias = np.concatenate((q_bias, k_bias, v_bias))
        qkv = self._linear(x, weight, bias)
        if shape.model_type == "qwen3":
            qkv = self._norm_heads(qkv, f"{at}.self_attn")
        size = "strips", kv_heads, "positions", dim
        past = [graph.input(f"{kind}.{layer}", np.float32, *size) for kind in ("keys", "values")]
        attended, *present = graph.ops(
            3,
            "com.microsoft.GroupQueryAttention",
            *(graph.op("Gather", qkv, self._padded), None, None, *past),
            *(self._lasts, self._longest, self._cos, self._sin, *[None] * 7, self._counts),
            num_heads=heads,
            kv_num_heads=kv_heads,
            do_rotary=1,
        )
        for name, value in zip(past, present, strict=True):
            graph.output(f"new.{name}", value)
        attended = graph.op("Gather", graph.reshape(attended, -1, heads * dim), self._packed)
        return self._linear(attended, int8.rotated(out, rotation), out_bias, stream)

    def _norm_heads(self, qkv: Value, at: str) -> Value:
        graph, shape, dim = self._graph, self._shape, self._shape.head_size
        sizes = dim * np.array([shape.num_attention_heads, shape.kv_heads, shape.kv_heads])
        parts = graph.ops(3, "Split", qkv, sizes, axis=1)
        for index, name in enumerate(("q_norm", "k_norm")):
            gains = self._weights.take(f"{at}.{name}.weight", dim)
            normed = self._rms_norm(graph.reshape(parts[index], -1, dim), gains)
            parts[index] = graph.reshape(normed, -1, sizes[index])
        return graph.op("Concat", *parts, axis=1)

    def _add_mlp(self, stream: Value, at: str) -> Value:
        graph, width, inner = self._graph, self._shape.hidden_size, self._shape.intermediate_size
        gate, gate_bias = self._take(f"{at}.mlp.gate_proj", inner, width)
        up, up_bias = self._take(f"{at}.mlp.up_proj", inner, width)
        down, down_bias = self._take(f"{at}.mlp.down_proj", width, inner)
        both = np.concatenate((gate, up))
        x, both = self._normed(stream, f"{at}.post_attention_layernorm", both)
        shift = self._shift(f"{at}.mlp", down)
        both[inner:] /= shift[:, None]
        x = self._linear(x, both, np.concatenate((gate_bias, up_bias / shift)))
        gated, raised = graph.ops(2, "Split", x, axis=1, num_outputs=2)
        x = graph.op("Mul", graph.op("com.microsoft.QuickGelu", gated, alpha=1.0), raised)  # SiLU
        x, down = self._rotate(x, f"{at}.mlp", down * shift)
        return self._linear(x, down, down_bias, stream)

    def _normed(self, x: Value, name: str, weight: Floats) -> tuple[Value, Floats]:
        """Apply the norm before a product, and make both sides of that product fit for 8 bits."""
        gains = self._weights.take(f"{name}.weight", self._shape.hidden_size)
        shift = self._shift(name, weight)
        return self._rotate(self._rms_norm(x, gains / shift), name, weight * shift)

    def _shift(self, name: str, weight: Floats) -> Floats:
        """The factor that moves from each channel of the activations to its column of `weight`.

        Rounding does least harm when a channel is as large on one side as on the other.
        """
        if not self._levels:
            return np.ones(weight.shape[1], np.float32)
        activations, weights = self._levels[name], np.linalg.norm(weight, axis=0)
        shift: Floats = np.sqrt(_relative(activations) / _relative(weights))
        return shift

    def _rotate(self, x: Value, name: str, weight: Floats) -> tuple[Value, Floats]:
        if self._levels is None:
            self._graph.output(name, self._graph.op("Identity", x))
        return int8.rotate(self._graph, x, weight)

    def _rms_norm(self, x: Value, gains: Floats) -> Value:
        epsilon = self._shape.rms_norm_eps
        return self._graph.op("SimplifiedLayerNormalization", x, gains, epsilon=epsilon)

    def _linear(self, x: Value, weight: Floats, bias: Floats, onto: Value | None = None) -> Value:
        quantized = int8.quantize(self._graph, x)
        return int8.linear(self._graph, quantized, weight, bias if bias.any() else None, onto)

    def _take(self, name: str, outputs: int, inputs: int) -> tuple[Floats, Floats]:
        """A projection's weight and bias."""
        bias = np.zeros(outputs, np.float32)
        if f"{name}.bias" in self._weights:
            bias = self._weights.take(f"{name}.bias", outputs)
        return self._weights.take(f"{name}.weight", outputs, inputs), bias


def _relative(sizes: Floats) -> Floats:
    """Compare channels with the median of those in use. A pruned model may use few, or none.

    The floor is for a channel that was idle as it was measured, and may not always be.
    """
    median = np.median(sizes[sizes > 0]) if sizes.any() else 1
    relative: Floats = np.maximum(sizes / median, 0.1)
    return relative
