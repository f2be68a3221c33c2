"""Whisper's encoder and decoder are written as ONNX graphs, straight from a checkpoint.

A few channels of Whisper's residual stream are far larger than the rest, which 8 bits would round
away. So the stream is kept centred and rotated, and each norm's gain moves into the weights that
follow it. That changes no result, and every normalised row then fits the same 8-bit scale.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it lets numpy read bfloat16)
import numpy as np
from safetensors import safe_open

from duplex_stages.asr.whisper.engines.interface import Floats
from duplex_stages.ort import int8
from duplex_stages.ort.builder import GraphBuilder, Value, building

Affine = tuple[Floats, Floats]
"""A weight [outputs, inputs] and its bias."""


def write_graphs(weights: Path, shape: Mapping[str, Any], folder: Path, *, quantized: bool) -> None:
    """`shape` is the checkpoint's config.json."""
    with safe_open(weights, framework="numpy") as checkpoint:
        with building(folder / "encoder.onnx") as graph:
            _Encoder(graph, checkpoint, shape, quantized).write()
        with building(folder / "decoder.onnx") as graph:
            _Decoder(graph, checkpoint, shape, quantized).write()


class _Stack:
    """A `_Stack` writes what both halves have in common. Activations are [rows, width]."""

    half: str

    def __init__(
        self, graph: GraphBuilder, checkpoint: Any, shape: Mapping[str, Any], quantized: bool
    ) -> None:
        self.graph, self.shape = graph, shape
        self._checkpoint, self._quantized = checkpoint, quantized
        self.width, self.heads = shape["d_model"], shape[f"{self.half}_attention_heads"]
        self.layers = [f"{self.half}.layers.{n}" for n in range(shape[f"{self.half}_layers"])]
        rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(self.width, self.width))).Q
        self.rotation = (rotation - rotation.mean(axis=0)).astype(np.float32)

    def tensor(self, name: str) -> Floats:
        return np.asarray(self._checkpoint.get_tensor(f"model.{name}"), np.float32)

    def affine(self, name: str) -> Affine:
        weight = self.tensor(f"{name}.weight")
        if name.endswith("k_proj"):
            return weight, np.zeros(len(weight), np.float32)
        return weight, self.tensor(f"{name}.bias")

    def normalised(self, stream: Value) -> Value:
        ones = np.ones(self.width, np.float32)
        return self.graph.op("SimplifiedLayerNormalization", stream, ones, epsilon=1e-5)

    def read(self, normalised: Value, norm: str, affine: Affine) -> Value:
        """Apply the gain and bias of `norm`, and then `affine`."""
        (gain, shift), (weight, bias) = self.affine(norm), affine
        weight, bias = (weight * gain) @ self.rotation, bias + weight @ shift
        if self._quantized:
            return int8.linear_with_one_scale(self.graph, normalised, weight, bias)
        return self.graph.op("Gemm", normalised, weight, bias, transB=1)

    def add(self, stream: Value, x: Value, name: str, *, has_outliers: bool = False) -> Value:
        """Add a projection of `x` to the stream."""
        graph, (weight, bias) = self.graph, self.affine(name)
        weight, bias = self.rotation.T @ weight, bias @ self.rotation
        if not self._quantized:
            x = graph.op("Gemm", x, weight, bias, transB=1)
        elif has_outliers:
            x = int8.linear(graph, int8.quantize(graph, x), weight, bias)
        else:
            x = int8.linear_with_one_scale(graph, x, weight, bias)
        return graph.op("Add", stream, x)

    def add_attention(
        self, stream: Value, normalised: Value, name: str, audio: list[Value]
    ) -> Value:
        """Every row attends to all the frames of one clip, and to the silence after it."""
        graph, size = self.graph, self.width // self.heads
        weight, bias = self.affine(f"{name}.q_proj")
        x = self.read(normalised, f"{name}_layer_norm", (weight * size**-0.5, bias * size**-0.5))
        x = graph.op("Transpose", graph.reshape(x, 0, self.heads, size), perm=[1, 0, 2])
        keys, values, weighting = audio
        scores = graph.op("Add", graph.op("MatMul", x, keys), weighting)
        x = graph.op("MatMul", graph.op("Softmax", scores), values)
        return self.add_attended(stream, graph.op("Transpose", x, perm=[1, 0, 2]), name)

    def add_attended(self, stream: Value, attended: Value, attention: str) -> Value:
        rows = self.graph.reshape(attended, -1, self.width)
        return self.add(stream, rows, f"{attention}.out_proj")

    def add_feed_forward(self, stream: Value, layer: str) -> Value:
        norm, affine = f"{layer}.final_layer_norm", self.affine(f"{layer}.fc1")
        x = self.graph.op("com.microsoft.Gelu", self.read(self.normalised(stream), norm, affine))
        return self.add(stream, x, f"{layer}.fc2", has_outliers=True)


class _Encoder(_Stack):
    """The `_Encoder` turns one clip into the keys and values that the decoder attends to."""

    half = "encoder"

    def write(self) -> None:
        stream = self._embedded()
        for layer in self.layers:
            name, norm = f"{layer}.self_attn", f"{layer}.self_attn_layer_norm"
            x = self.normalised(stream)
            stream = self.add_attention(stream, x, name, self._keys_and_values(x, norm, name))
            stream = self.add_feed_forward(stream, layer)
        x = self.normalised(stream)
        for index in range(self.shape["decoder_layers"]):
            self._keys_and_values(x, "encoder.layer_norm", f"decoder.layers.{index}.encoder_attn")

    def _keys_and_values(self, x: Value, norm: str, name: str) -> list[Value]:
        """Return those of the clip and then of silence, and a bias for their scores."""
        graph, heads = self.graph, self.shape[f"{name.partition('.')[0]}_attention_heads"]
        for part, order in (("k", [1, 2, 0]), ("v", [1, 0, 2])):
            rows = self.read(x, norm, self.affine(f"{name}.{part}_proj"))
            clip = graph.op("Transpose", graph.reshape(rows, 0, heads, -1), perm=order)
            shape = [("clusters", heads, self.width // heads)[axis] for axis in order]
            silence = graph.input(f"{name}.silent_{part}", np.float32, *shape)
            graph.output(f"{name}.{part}", graph.op("Concat", clip, silence, axis=order.index(0)))
        bias = graph.input(f"{name}.bias", np.float32, heads, 1, "keys")
        return [f"{name}.k", f"{name}.v", bias]

    def _embedded(self) -> Value:
        graph = self.graph
        x = graph.input("features", np.float32, 1, self.shape["num_mel_bins"], "frames")
        for name, stride in (("encoder.conv1", 1), ("encoder.conv2", 2)):
            x = graph.op("Conv", x, *self.affine(name), pads=[1, 1], strides=[stride])
            x = graph.op("com.microsoft.Gelu", x)
        x = graph.op("Transpose", graph.reshape(x, self.width, -1))
        table = self.tensor("encoder.embed_positions.weight")
        positions = graph.op("Slice", table, np.array([0]), graph.op("Shape", x, end=1))
        return graph.op("MatMul", graph.op("Add", x, positions), self.rotation)


class _Decoder(_Stack):
    """The `_Decoder` reads some more tokens in each beam of one clip, and ranks the next."""

    half = "decoder"

    def write(self) -> None:
        graph, table = self.graph, self.tensor("decoder.embed_tokens.weight")
        tokens = graph.input("tokens", np.int64, "beams", "tokens")
        batch = graph.op("Concat", graph.op("Shape", tokens), np.array([self.width]), axis=0)
        # The table is mapped from its file, so only the rows that are used take memory.
        rows = graph.op("Gather", (table @ self.rotation).astype(np.float16), tokens)
        positions = graph.op(
            "Gather",
            self.tensor("decoder.embed_positions.weight") @ self.rotation,
            graph.input("positions", np.int64, "tokens"),
        )
        stream = graph.op("Add", graph.op("Cast", rows, to=1), positions)
        stream = graph.reshape(stream, -1, self.width)
        for index, layer in enumerate(self.layers):
            stream = self._add_self_attention(stream, index, batch)
            stream = self.add_feed_forward(self._add_cross_attention(stream, index), layer)
        x = self.normalised(graph.op("Gather", stream, graph.input("rows", np.int64, "rows")))
        table -= table.mean(axis=0)  # what all tokens share changes no probability
        logits = self.read(x, "decoder.layer_norm", (table, np.zeros(len(table), np.float32)))
        allowed = graph.op("Add", logits, graph.input("suppression", np.float32, len(table)))
        count = graph.input("candidates", np.int64, 1)
        scores, best = graph.ops(2, "TopK", graph.op("LogSoftmax", allowed), count)
        graph.output("logits", logits)
        graph.output("scores", scores)
        graph.output("best", best, np.int64)

    def _add_self_attention(self, stream: Value, index: int, batch: Value) -> Value:
        graph, layer = self.graph, self.layers[index]
        shape = "beams", self.heads, "past", self.width // self.heads
        past = [graph.input(f"past_{part}{index}", np.float32, *shape) for part in "kv"]
        x, norm = self.normalised(stream), f"{layer}.self_attn_layer_norm"
        parts = [self.read(x, norm, self.affine(f"{layer}.self_attn.{n}_proj")) for n in "qkv"]
        inputs = *(graph.op("Reshape", part, batch) for part in parts), None, None, None, *past
        attended, *kept = graph.ops(
            3, "com.microsoft.MultiHeadAttention", *inputs, num_heads=self.heads, unidirectional=1
        )
        for part, value in zip("kv", kept, strict=True):
            graph.output(f"present_{part}{index}", value)
        return self.add_attended(stream, attended, f"{layer}.self_attn")

    def _add_cross_attention(self, stream: Value, index: int) -> Value:
        """All beams share the clip's keys and values."""
        graph, name = self.graph, f"{self.layers[index]}.encoder_attn"
        size = self.width // self.heads
        keys = graph.input(f"{name}.k", np.float32, self.heads, size, "keys")
        values = graph.input(f"{name}.v", np.float32, self.heads, "keys", size)
        bias = graph.input(f"{name}.bias", np.float32, self.heads, 1, "keys")
        return self.add_attention(stream, self.normalised(stream), name, [keys, values, bias])
