"""The audio encoder convolves each second alone, and attends within blocks of eight seconds."""

import math
from typing import Literal

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d, gelu, pad, scaled_dot_product_attention

from duplex.audio.formats import from_pcm16
from duplex.stage.payloads import AudioPart
from duplex_stages.mel import HOP, log_mel
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.encoder import whisper_layer

_SHRINK = 8  # three convolutions, each with a stride of 2


class AudioShape(msgspec.Struct, frozen=True):
    """An `AudioShape` holds what we read of `audio_config`."""

    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    downsample_hidden_size: int
    output_dim: int
    num_mel_bins: int
    n_window: int  # half of a piece, in frames
    n_window_infer: int  # a block, in frames
    activation_function: Literal["gelu"] = "gelu"

    def tokens_of(self, clip: AudioPart) -> int:
        return self.tokens_in(_frames(clip))

    def tokens_in(self, frames: int) -> int:
        pieces, rest = divmod(frames, 2 * self.n_window)
        return pieces * math.ceil(2 * self.n_window / _SHRINK) + math.ceil(rest / _SHRINK)


class AudioEncoder:
    """An `AudioEncoder` embeds one whole clip at a time."""

    def __init__(self, shape: AudioShape, layers: Layers) -> None:
        self._shape, self._placement = shape, layers.placement
        width, channels = shape.d_model, shape.downsample_hidden_size
        self._convolutions = [
            layers.affine(f"conv2d{number}", channels, inputs, 3, 3)
            for number, inputs in enumerate((1, channels, channels), 1)
        ]
        flat = channels * math.ceil(shape.num_mel_bins / _SHRINK)
        self._widen = layers.placement.linear(layers.tensor("conv_out.weight", width, flat))
        rates = 10_000 ** -torch.linspace(0, 1, width // 2)
        angles = torch.arange(shape.tokens_in(2 * shape.n_window))[:, None] * rates
        self._places = layers.placement.tensor(torch.cat((angles.sin(), angles.cos()), dim=1))
        sizes = width, shape.encoder_ffn_dim, shape.encoder_attention_heads
        self._layers = [
            whisper_layer(layers.under(f"layers.{index}"), *sizes, has_key_bias=True)
            for index in range(shape.encoder_layers)
        ]
        self._norm = layers.norm("ln_post", width)
        self._mix = layers.linear("proj1", width, width)
        self._project = layers.linear("proj2", shape.output_dim, width)

    def __call__(self, clip: AudioPart) -> Tensor:
        """[tokens, the Thinker's width]"""
        shape, frames = self._shape, _frames(clip)
        samples = np.pad(from_pcm16(clip.data) if clip.data else [0.0], (0, 2 * HOP), "reflect")
        mel = torch.from_numpy(log_mel(samples, shape.num_mel_bins, frames))
        piece = min(frames, 2 * shape.n_window)
        x = pad(self._placement.tensor(mel), (0, -frames % piece))
        x = x.unflatten(1, (-1, 1, piece)).permute(1, 2, 0, 3)
        for weight, bias in self._convolutions:
            x = gelu(conv2d(x, weight, bias, stride=2, padding=1))
        x = self._widen(x.permute(0, 3, 1, 2).flatten(2))
        x = (x + self._places[: x.shape[1]]).flatten(0, 1)[: shape.tokens_in(frames)]
        for layer in self._layers:
            x = layer(x, self._attend)
        return self._project(gelu(self._mix(self._norm(x))))

    def _attend(self, qkv: Tensor) -> Tensor:
        blocks = qkv.split(self._shape.tokens_in(self._shape.n_window_infer), dim=2)
        return torch.cat([scaled_dot_product_attention(*each.chunk(3))[0] for each in blocks], 1)


def _frames(clip: AudioPart) -> int:
    return max(1, len(clip.data) // 2 // HOP)
