"""The decoder turns one frame of codes into sound at each step, for many streams at once.

    Qwen3-TTS:   codes > dequantizer > convolution > transformer > upsampler > samples
    Qwen3-Omni:  codes > mean of embeddings        > transformer > upsampler > samples

Every layer is causal and keeps its own past, so a stream equals one pass over all its frames.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from duplex.audio.formats import Samples
from duplex_stages.codecs.mimi.quantizer import Dequantizer
from duplex_stages.codecs.qwen.shape import CodecShape, QuantizedCodecShape
from duplex_stages.codecs.qwen.upsampler import Layer, Upsampler, conv
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.experts import gated_mlp
from duplex_stages.nn.layers.rope import pair_halves
from duplex_stages.nn.streaming.ring import KvRing, RingAttention
from duplex_stages.nn.streaming.rows import Batch, Rows
from duplex_stages.nn.streaming.ticker import Ticker


class SavedStream(NamedTuple):
    """A `SavedStream` is all that the decoder remembers of one row."""

    states: tuple[int, list[Tensor]]
    ring: Tensor


class CodecDecoder:
    """A `CodecDecoder` steps the streams that have joined its `rows`, each by its slot."""

    def __init__(
        self, shape: CodecShape, layers: Layers, slots: int, *, padded: bool | None = None
    ) -> None:
        """The type of `shape` says which model's decoder this is. See `Rows` for `padded`."""
        self.shape, placement, width = shape, layers.placement, shape.hidden_size
        self.rows = rows = Rows(slots, placement.device, shape.sliding_window, padded=padded)
        stack, depth = layers.under("pre_transformer"), shape.num_hidden_layers
        self._layers = [_CodecLayer(shape, stack, index) for index in range(depth)]
        heads = shape.num_attention_heads
        self._ring = KvRing(rows, depth, heads, shape.head_size, placement.dtype, shape.rope_base)
        self._finish = norm = placement.rms_norm(
            stack.tensor("norm.weight", width), shape.rms_norm_eps
        )
        if isinstance(shape, QuantizedCodecShape):
            self._embed = _dequantizing(shape, layers, rows)
            project = stack.linear("output_proj", shape.latent_dim, width)
            self._finish = lambda x: project(norm(x))
            self._upsampler = Upsampler(shape, layers, rows, shape.latent_dim, trims=False)
        else:
            self._embed = _averaging(shape, layers)
            self._upsampler = Upsampler(shape, layers, rows, width, trims=True)
        self._ticker = Ticker(rows, self.step, torch.zeros(shape.num_quantizers).long())

    def __call__(self, slots: Sequence[int], frames: Sequence[Sequence[int]]) -> list[Samples]:
        """Return each frame's samples. Qwen3-Omni's first has fewer. Other rows sit it out."""
        made = [self.rows.counts[slot] * self.shape.frame_samples for slot in slots]
        sounds = self._ticker(slots, torch.tensor(frames)).cpu().numpy()
        delay = self._upsampler.delay
        return [sound[max(0, delay - had) :] for sound, had in zip(sounds, made, strict=True)]

    def step(self, batch: Batch, codes: Tensor) -> Tensor:
        """[rows, codebooks] -> [rows, samples in a frame]"""
        attend, x = RingAttention(self._ring, batch), self._embed(codes, batch)
        for layer in self._layers:
            x = layer(x, attend)
        return self._upsampler(self._finish(x)[:, None], batch)

    def save(self, slot: int) -> SavedStream:
        return SavedStream(self.rows.save(slot), self._ring.save(slot))

    @torch.inference_mode()
    def restore(self, slot: int, saved: SavedStream) -> None:
        """Have a slot that was just reset go on from where a stream was saved."""
        self.rows.restore(slot, saved.states)
        self._ring.restore(slot, saved.ring)


class _CodecLayer:
    """A `_CodecLayer` is attention and a gated MLP, each with a learned scale."""

    def __init__(self, shape: CodecShape, stack: Layers, index: int) -> None:
        take, placement = stack.under(f"layers.{index}").tensor, stack.placement
        width, inner, eps = shape.hidden_size, shape.intermediate_size, shape.rms_norm_eps
        dim, heads_width = shape.head_size, shape.num_attention_heads * shape.head_size
        q, k, v = (take(f"self_attn.{part}_proj.weight", heads_width, width) for part in "qkv")
        gate_up = [take(f"mlp.{part}_proj.weight", inner, width) for part in ("gate", "up")]
        self._index = index
        self._attention_norm = placement.rms_norm(take("input_layernorm.weight", width), eps)
        self._qkv = placement.linear(torch.cat([pair_halves(q, dim), pair_halves(k, dim), v]))
        self._out = placement.linear(take("self_attn.o_proj.weight", width, heads_width))
        self._attention_scale = take("self_attn_layer_scale.scale", width)
        self._mlp_norm = placement.rms_norm(take("post_attention_layernorm.weight", width), eps)
        down = take("mlp.down_proj.weight", width, inner)
        self._mlp = gated_mlp(placement.linear(torch.cat(gate_up)), placement.linear(down))
        self._mlp_scale = take("mlp_layer_scale.scale", width)

    def __call__(self, x: Tensor, attend: RingAttention) -> Tensor:
        """[rows, width] -> [rows, width]"""
        attend.qkv.copy_(self._qkv(self._attention_norm(x)))
        x = torch.addcmul(x, self._out(attend(self._index)), self._attention_scale)
        return torch.addcmul(x, self._mlp(self._mlp_norm(x)), self._mlp_scale)


def _dequantizing(shape: QuantizedCodecShape, layers: Layers, rows: Rows) -> Layer:
    dim, size = shape.codebook_dim, shape.codebook_size
    sizes: dict[str, tuple[int, ...]] = {}
    for branch, books in (("rvq_first", 1), ("rvq_rest", shape.num_quantizers - 1)):
        sizes[f"quantizer.{branch}.input_proj.weight"] = dim // 2, dim, 1
        sizes[f"quantizer.{branch}.output_proj.weight"] = dim, dim // 2, 1
        for book in (f"quantizer.{branch}.vq.layers.{level}._codebook" for level in range(books)):
            sizes |= {f"{book}.embedding_sum": (size, dim // 2), f"{book}.cluster_usage": (size,)}
    tensors = {name: layers.weights.take(layers.prefix + name, *sizes[name]) for name in sizes}
    dequantize = Dequantizer(tensors, layers.placement, shape.num_quantizers)
    mix = conv(layers.under("pre_conv"), rows, shape.latent_dim, dim, 3)
    project = layers.linear("pre_transformer.input_proj", shape.hidden_size, shape.latent_dim)
    return lambda codes, batch: project(mix(dequantize(codes)[:, None], batch)[:, 0])


def _averaging(shape: CodecShape, layers: Layers) -> Layer:
    books, size = shape.num_quantizers, shape.codebook_size
    table = layers.tensor("code_embedding.weight", books * size, shape.hidden_size)
    starts = torch.arange(books, device=table.device) * size
    return lambda codes, batch: torch.embedding(table, codes + starts).mean(dim=1)
