"""The upsampler takes one latent a frame up to samples. Signals are [rows, time, channels]."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu

from duplex_stages.codecs.qwen.shape import CodecShape
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.linear import Linear
from duplex_stages.nn.streaming.conv import Conv, DepthwiseConv, TransposedConv
from duplex_stages.nn.streaming.rows import Batch, Rows

Layer = Callable[[Tensor, Batch], Tensor]
_KERNEL = 7
_DILATIONS = (1, 3, 9)


class Upsampler:
    """An `Upsampler` is ConvNeXt blocks, and then levels of Snake and convolutions.

    With `trims`, each level's transposed convolution also drops its first stride, as Qwen3-Omni's
    do. A step keeps its shape all the same: what was dropped is held at zero, as the padding that
    later convolutions would see, and the first `delay` samples of a stream mean nothing.
    """

    def __init__(
        self, shape: CodecShape, layers: Layers, rows: Rows, width: int, *, trims: bool
    ) -> None:
        self.delay = 0
        self._layers: list[Layer] = []
        for index, ratio in enumerate(shape.upsampling_ratios):
            self._layers.append(_widening(layers.under(f"upsample.{index}.0"), width, ratio))
            self._layers.append(_conv_next(layers.under(f"upsample.{index}.1"), rows, width))
        channels = shape.decoder_dim
        self._layers.append(conv(layers.under("decoder.0"), rows, channels, width, _KERNEL))
        for level, stride in enumerate(shape.upsample_rates, 1):
            block = layers.under(f"decoder.{level}.block")
            self._layers.append(_transposed(block, rows, channels, stride))
            channels //= 2
            self.delay = (self.delay + trims) * stride
            self._layers += [
                _residual(block.under(str(index)), rows, channels, dilation, self.delay)
                for index, dilation in enumerate(_DILATIONS, 2)
            ]
        snake = _snake(layers.under(f"decoder.{level + 1}"), channels)
        last = conv(layers.under(f"decoder.{level + 2}"), rows, 1, channels, _KERNEL)
        self._layers.append(lambda x, batch: last(_blanked(snake(x), batch, self.delay), batch))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """[rows, 1, width] -> [rows, samples in a frame]"""
        for layer in self._layers:
            x = layer(x, batch)
        return x[:, :, 0].float().clamp(-1, 1)


def conv(
    layers: Layers, rows: Rows, outputs: int, inputs: int, kernel: int, dilation: int = 1
) -> Conv:
    weight, bias = layers.affine("conv", outputs, inputs, kernel)
    return Conv(rows, layers.placement, weight, bias, dilation=dilation)


def _widening(layers: Layers, width: int, ratio: int) -> Layer:
    """A transposed convolution whose kernel is its stride is one product, and has no past."""
    weight, bias = layers.affine("conv", width, width, ratio)
    product = layers.placement.linear(weight.permute(2, 1, 0).flatten(0, 1), bias.repeat(ratio))
    return lambda x, batch: product(x).view(len(x), -1, width)


def _conv_next(layers: Layers, rows: Rows, width: int) -> Layer:
    mix = DepthwiseConv(rows, layers.placement, *layers.affine("dwconv.conv", width, 1, _KERNEL))
    norm, scale = layers.norm("norm", width, 1e-6), layers.tensor("gamma", width)
    up, down = (
        layers.linear("pwconv1", 4 * width, width),
        layers.linear("pwconv2", width, 4 * width),
    )
    return lambda x, batch: torch.addcmul(x, down(gelu(up(norm(mix(x, batch))))), scale)


def _transposed(block: Layers, rows: Rows, channels: int, stride: int) -> Layer:
    snake = _snake(block.under("0"), channels)
    weight = block.tensor("1.conv.weight", channels, channels // 2, 2 * stride)
    up = TransposedConv(rows, block.placement, weight, block.tensor("1.conv.bias", channels // 2))
    return lambda x, batch: up(snake(x), batch)


def _residual(layers: Layers, rows: Rows, channels: int, dilation: int, delay: int) -> Layer:
    first, second = (_snake(layers.under(name), channels) for name in ("act1", "act2"))
    wide = conv(layers.under("conv1"), rows, channels, channels, _KERNEL, dilation)
    narrow = conv(layers.under("conv2"), rows, channels, channels, 1)

    def unit(x: Tensor, batch: Batch) -> Tensor:
        return narrow(second(wide(_blanked(first(x), batch, delay), batch)), batch).add_(x)

    return unit


def _snake(layers: Layers, channels: int) -> Linear:
    """x + sin(ax)^2 / b, where the checkpoint holds the logarithms of a and b."""
    frequency = layers.tensor("alpha", channels).exp()
    gain = 1 / (layers.tensor("beta", channels).exp() + 1e-9)

    def snake(x: Tensor) -> Tensor:
        waves = (x * frequency).sin_().square_()
        return torch.addcmul(x, waves, gain, out=waves)

    return snake


def _blanked(x: Tensor, batch: Batch, steps: int) -> Tensor:
    """Zero the first `steps` of each stream, in place."""
    if not steps:
        return x
    at = batch.positions[:, None] * x.shape[1] + torch.arange(x.shape[1], device=x.device)
    return x.masked_fill_((at < steps)[:, :, None], 0)
