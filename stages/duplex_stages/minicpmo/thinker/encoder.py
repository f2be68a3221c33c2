"""The audio encoder is Whisper's, made causal by the second and projected for the Thinker."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import msgspec
import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, scaled_dot_product_attention

from duplex.audio.formats import Samples
from duplex_stages.minicpmo.thinker.entries import (
    FRAMES_PER_POSITION,
    MARGIN_FRAMES,
    POSITIONS_PER_EMBEDDING,
    AudioClip,
    MelStream,
    clip_frames,
)
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.encoder import whisper_layer
from duplex_stages.nn.layers.linear import Placement
from duplex_stages.nn.weights import Weights

_POSITIONS_PER_S = 50
_MARGIN = MARGIN_FRAMES // FRAMES_PER_POSITION
_KERNEL = 3


class AudioEncoderShape(msgspec.Struct, frozen=True):
    """An `AudioEncoderShape` holds what we read of `audio_config`."""

    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    num_mel_bins: int = 80
    max_source_positions: Literal[1500] = 1500
    activation_function: Literal["gelu"] = "gelu"


@dataclass(eq=False)
class EncoderCache:
    """An `EncoderCache` holds what the encoder remembers of one call."""

    mel: MelStream
    kv: Tensor  # [layers, 2, heads, positions, head size]
    length: int = 0


class AudioEncoder:
    """An `AudioEncoder` embeds whole clips, or the next second of many calls at once."""

    def __init__(
        self, shape: AudioEncoderShape, out_width: int, weights: Weights, placement: Placement
    ) -> None:
        self._shape, self._placement = shape, placement
        layers, width = Layers(weights, placement), shape.d_model
        self._conv1 = layers.linear("apm.conv1", width, shape.num_mel_bins, _KERNEL)
        self._conv2 = layers.linear("apm.conv2", width, width, _KERNEL)
        self._places = layers.tensor(
            "apm.embed_positions.weight", shape.max_source_positions, width
        )
        sizes = width, shape.encoder_ffn_dim, shape.encoder_attention_heads
        self._layers = [
            whisper_layer(layers.under(f"apm.layers.{index}"), *sizes)
            for index in range(shape.encoder_layers)
        ]
        self._norm = layers.norm("apm.layer_norm", width)
        self._widen = layers.linear("audio_projection_layer.linear1", out_width, width)
        self._mix = layers.linear("audio_projection_layer.linear2", out_width, out_width)

    def new_cache(self) -> EncoderCache:
        heads, (positions, width) = self._shape.encoder_attention_heads, self._places.shape
        cache = self._places.new_empty(len(self._layers), 2, heads, positions, width // heads)
        return EncoderCache(MelStream(self._shape.num_mel_bins), cache)

    @torch.inference_mode()
    def hear(self, caches: Sequence[EncoderCache], seconds: Sequence[Samples]) -> Tensor:
        """The next second of each call -> [calls, 10, out_width]"""
        frames = [cache.mel.push(second) for cache, second in zip(caches, seconds, strict=True)]
        rows = []
        for cache, row in zip(caches, self._convolve(frames), strict=True):
            if cache.length + len(row) >= len(self._places):
                cache.length = 0  # positions are learned, so the cache cannot slide
            places = self._places[cache.length : cache.length + _POSITIONS_PER_S]
            rows.append(row[-_MARGIN - _POSITIONS_PER_S : -_MARGIN] + places)
            cache.length += _POSITIONS_PER_S
        x = torch.cat(rows)
        for index, layer in enumerate(self._layers):
            kvs = [cache.kv[index, :, :, : cache.length] for cache in caches]
            x = layer(x, partial(_attend_to_caches, kvs))
        return torch.unflatten(self._project(x), 0, (len(caches), -1))

    @torch.inference_mode()
    def encode(self, clip: AudioClip) -> Tensor:
        """[embeddings, out_width]. Each second attends to itself and to those before it."""
        (x,) = self._convolve([clip_frames(clip, self._shape.num_mel_bins)])
        x = x + self._places[: len(x)]
        second = torch.arange(len(x), device=x.device) // _POSITIONS_PER_S
        seen = second <= second[:, None]

        def attend(qkv: Tensor) -> Tensor:
            return scaled_dot_product_attention(qkv[:1], qkv[1:2], qkv[2:], seen)[0]

        for layer in self._layers:
            x = layer(x, attend)
        return self._project(x[: len(x) - len(x) % POSITIONS_PER_EMBEDDING])

    def _convolve(self, frames: Sequence[Samples]) -> Sequence[Tensor]:
        """Each [frames, bins] -> [positions, width], as products that all lengths can share."""
        rows: Sequence[Tensor] = [self._placement.tensor(torch.from_numpy(f)) for f in frames]
        for convolution, stride in (self._conv1, 1), (self._conv2, FRAMES_PER_POSITION):
            windows = [pad(row, (0, 0, 1, 1)).unfold(0, _KERNEL, stride) for row in rows]
            rows = gelu(convolution(torch.cat(windows).flatten(1))).split([*map(len, windows)])
        return rows

    def _project(self, x: Tensor) -> Tensor:
        """Pooling is linear, so it can come before the last product, which is then a fifth."""
        wide = self._widen(self._norm(x)).relu_()
        return self._mix(wide.unflatten(0, (-1, POSITIONS_PER_EMBEDDING)).mean(dim=1))


def _attend_to_caches(caches: Sequence[Tensor], qkv: Tensor) -> Tensor:
    """Each cache is read where it lies, and ends with room for its call's new keys and values."""
    outputs = []
    for cache, new in zip(caches, qkv.split(_POSITIONS_PER_S, dim=2), strict=True):
        cache[:, :, -_POSITIONS_PER_S:] = new[1:]
        outputs.append(scaled_dot_product_attention(new[:1], cache[:1], cache[1:])[0])
    return torch.cat(outputs, dim=1)
