"""Mimi turns 80 ms of sound into eight codes and back, for many streams at once.

    samples > convolutions > transformer > downsample > quantizer > codes
    codes > dequantizer > upsample > transformer > convolutions > samples

Each half stands alone and has its own `rows`. A stream joins those, and is then stepped by slot.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu

from duplex_stages.codecs.mimi.format import CODEBOOKS, FRAME_SAMPLES
from duplex_stages.codecs.mimi.quantizer import Dequantizer, Quantizer
from duplex_stages.codecs.mimi.seanet import Seanet
from duplex_stages.codecs.mimi.weights import NORM_EPS, ROPE_BASE, MimiWeights
from duplex_stages.nn.layers.linear import Linear, Placement
from duplex_stages.nn.streaming.conv import Conv, DepthwiseTransposedConv
from duplex_stages.nn.streaming.ring import KvRing, RingAttention
from duplex_stages.nn.streaming.rows import Batch, Rows
from duplex_stages.nn.streaming.ticker import Ticker

_POSITIONS = 2  # of the transformers, in one frame


class _MimiLayer:
    """A `_MimiLayer` is a transformer layer whose two branches have learned scales."""

    def __init__(self, weights: MimiWeights, stack: str, index: int, placement: Placement) -> None:
        def take(name: str) -> Tensor:
            return weights.tensors[f"{stack}.transformer.layers.{index}.{name}"]

        def norm(name: str) -> Linear:
            return placement.layer_norm(take(f"{name}.weight"), take(f"{name}.bias"), NORM_EPS)

        self._index = index
        self._attention_norm = norm("norm1")
        self._qkv = placement.linear(take("self_attn.in_proj_weight"))
        self._out = placement.linear(take("self_attn.out_proj.weight"))
        self._attention_scale = placement.tensor(take("layer_scale_1.scale"))
        self._mlp_norm = norm("norm2")
        self._up = placement.linear(take("linear1.weight"))
        self._down = placement.linear(take("linear2.weight"))
        self._mlp_scale = placement.tensor(take("layer_scale_2.scale"))

    def __call__(self, x: Tensor, attend: RingAttention) -> Tensor:
        """[tokens, width] -> [tokens, width]"""
        attend.qkv.copy_(self._qkv(self._attention_norm(x)))
        x = torch.addcmul(x, self._out(attend(self._index)), self._attention_scale)
        return torch.addcmul(x, self._down(gelu(self._up(self._mlp_norm(x)))), self._mlp_scale)


class _Transformer:
    """A `_Transformer` is one half's layers, with the KV ring that they attend over."""

    def __init__(self, weights: MimiWeights, stack: str, rows: Rows, placement: Placement) -> None:
        shape = weights.shape
        layers, heads = shape.num_hidden_layers, shape.hidden_size // shape.head_dim
        self._layers = [_MimiLayer(weights, stack, index, placement) for index in range(layers)]
        self._ring = KvRing(rows, layers, heads, shape.head_dim, placement.dtype, ROPE_BASE)

    def __call__(self, latents: Tensor, batch: Batch) -> Tensor:
        """[rows, positions, width] -> the same"""
        attend, x = RingAttention(self._ring, batch), latents.flatten(0, 1)
        for layer in self._layers:
            x = layer(x, attend)
        return x.view_as(latents)


class MimiEncoder:
    """A `MimiEncoder` turns each stream's next frame of samples into codes."""

    def __init__(
        self,
        weights: MimiWeights,
        placement: Placement,
        slots: int,
        *,
        padded: bool | None = None,
        codebooks: int = CODEBOOKS,
    ) -> None:
        """See `Rows` for `padded`."""
        shape, tensors = weights
        self.rows = rows = Rows(slots, placement.device, shape.sliding_window, padded=padded)
        self._convolutions = Seanet("encoder", tensors, rows, placement)
        self._transformer = _Transformer(weights, "encoder_transformer", rows, placement)
        downsample = tensors["downsample.conv.conv.conv.weight"]
        self._downsample = Conv(rows, placement, downsample, stride=_POSITIONS, replicate=True)
        self._quantize = Quantizer(tensors, placement, codebooks)
        self._ticker = Ticker(rows, self.step, torch.zeros(FRAME_SAMPLES), _POSITIONS)

    def __call__(self, slots: Sequence[int], samples: Tensor) -> Tensor:
        """[len(slots), FRAME_SAMPLES] -> codes [len(slots), codebooks]. Other rows sit it out."""
        return self._ticker(slots, samples)

    def step(self, batch: Batch, samples: Tensor) -> Tensor:
        x = self._transformer(self._convolutions(samples[:, :, None], batch), batch)
        return self._quantize(self._downsample(x, batch)[:, 0])


class MimiDecoder:
    """A `MimiDecoder` turns each stream's next codes into a frame of samples."""

    def __init__(
        self, weights: MimiWeights, placement: Placement, slots: int, *, padded: bool | None = None
    ) -> None:
        """See `Rows` for `padded`."""
        shape, tensors = weights
        self.rows = rows = Rows(slots, placement.device, shape.sliding_window, padded=padded)
        self._dequantize = Dequantizer(tensors, placement)
        upsample = tensors["upsample.convtr.convtr.convtr.weight"]
        self._upsample = DepthwiseTransposedConv(rows, placement, upsample)
        self._transformer = _Transformer(weights, "decoder_transformer", rows, placement)
        self._convolutions = Seanet("decoder", tensors, rows, placement)
        self._ticker = Ticker(rows, self.step, torch.zeros(CODEBOOKS).long(), _POSITIONS)

    def __call__(self, slots: Sequence[int], codes: Tensor) -> Tensor:
        """[len(slots), CODEBOOKS] -> samples [len(slots), FRAME_SAMPLES]. Other rows sit it out."""
        return self._ticker(slots, codes)

    def step(self, batch: Batch, codes: Tensor) -> Tensor:
        x = self._upsample(self._dequantize(codes)[:, None], batch)
        return self._convolutions(self._transformer(x, batch), batch)[:, :, 0]
