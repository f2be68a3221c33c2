"""In HiFT, a mel's pitch drives a bank of sines, which a network filters into a spectrum.

Signals are [rows, channels, 1, time], since only 2-D convolutions take their channels last.
A convolution reaches past the end of its row, so the padding is set to zero after each.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d, elu, interpolate, leaky_relu, linear

from duplex_stages.minicpmo.code2wav.config import FRAME_SAMPLES, MEL_BINS, RATE_HZ, HiftShape
from duplex_stages.minicpmo.code2wav.padding import within
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.linear import Linear

_HARMONICS = 9
_VOICED_HZ = 10
_SINE_LEVEL, _VOICED_NOISE, _UNVOICED_NOISE = 0.1, 0.003, 0.1 / 3
_FFT, _HOP = 16, 4
_SPECTRUM = _FFT + 2
# Of each level: its stride and kernel, and the stride and kernel with which the source enters it.
_LEVELS = ((8, 16, 15, 7), (5, 11, 3, 7), (3, 7, 1, 11))
_KERNELS = (3, 7, 11)
_DILATIONS = (1, 3, 5)
_PEAK = 0.99


class Hift:
    """`Hift` turns a mel into sound in two steps, `excite` and then `filter`."""

    def __init__(self, layers: Layers, shape: HiftShape) -> None:
        widths = [MEL_BINS, *[shape.pitch_width] * 5]
        self._pitch_convs = [
            _conv(layers, f"f0_predictor.condnet.{2 * index}", outputs, widths[index], 3)
            for index, outputs in enumerate(widths[1:])
        ]
        self._pitch = layers.affine("f0_predictor.classifier", 1, shape.pitch_width)
        self._mix, self._mix_bias = layers.affine("m_source.l_linear", 1, _HARMONICS)
        self._overtones = layers.placement.tensor(torch.arange(1, _HARMONICS + 1)[:, None])
        self._fourier = _Fourier(layers)
        self._in = _conv(layers, "conv_pre", shape.width, MEL_BINS, 7)
        self._levels = [_Level(layers, i, shape.width >> (i + 1)) for i in range(len(_LEVELS))]
        self._out = _conv(layers, "conv_post", _SPECTRUM, shape.width >> len(_LEVELS), 7)

    def excite(self, mel: Tensor, noise: Tensor, frames: Tensor) -> Tensor:
        """mel [rows, time, bins] and unit noise [rows, samples] -> the source [rows, samples].

        The mel is zero after each row's `frames`.
        """
        x = _signal(mel)
        mask = _mask(frames, x)
        for conv in self._pitch_convs:
            x = elu(conv(x)).mul_(mask)
        pitch_hz = linear(x[:, :, 0].mT, *self._pitch).abs().mT * mask[:, 0]
        turns = (pitch_hz * self._overtones / RATE_HZ % 1).cumsum(-1)
        phases = turns * (2 * math.pi) * FRAME_SAMPLES
        sines = interpolate(phases, scale_factor=FRAME_SAMPLES, mode="linear").sin_()
        # Each harmonic has noise of its own, but once they are mixed that is one louder noise.
        noise = noise * self._mix.norm()
        voiced = _SINE_LEVEL * (self._mix @ sines)[:, 0] + _VOICED_NOISE * noise
        is_voiced = (pitch_hz[:, 0] > _VOICED_HZ).repeat_interleave(FRAME_SAMPLES, -1)
        return torch.tanh(voiced.where(is_voiced, _UNVOICED_NOISE * noise) + self._mix_bias)

    def filter(self, mel: Tensor, source: Tensor, frames: Tensor) -> Tensor:
        """-> [rows, samples]"""
        samples = frames * FRAME_SAMPLES
        spectrum = _signal(self._fourier.analyse(source, samples))
        mask = _mask(samples // _HOP + 1, spectrum)
        spectrum *= mask
        x = self._in(_signal(mel))
        x, counts = x.mul_(_mask(frames, x)), frames
        for level in self._levels:
            x, counts = level(x, spectrum, counts)
        log_magnitude, phase = self._out(leaky_relu(x)).contiguous().chunk(2, 1)
        magnitude, phase = log_magnitude.exp().clamp(max=100) * mask, phase.sin()
        spectrum = torch.cat((magnitude * phase.cos(), magnitude * phase.sin()), 1)
        return self._fourier.synthesise(spectrum, mask).clamp(-_PEAK, _PEAK)


class _Fourier:
    """`_Fourier` is a centred STFT and its inverse, as products with the real and imaginary parts.

    torch's own know nothing of padded rows, and its inverse waits for the device.
    """

    def __init__(self, layers: Layers) -> None:
        window, bins, place = torch.hann_window(_FFT), torch.eye(_FFT // 2 + 1), layers.placement
        forward = torch.fft.rfft(window.diag())
        self._forward = place.tensor(torch.cat((forward.real, forward.imag), 1))
        inverse = torch.fft.irfft(torch.cat((bins, 1j * bins))) * window
        self._inverse = place.tensor(inverse[:, None, None])
        self._weights = place.tensor(window.square()[None, None, None])

    def analyse(self, sound: Tensor, samples: Tensor) -> Tensor:
        """[rows, time] -> [rows, hops, parts]. Each row is mirrored at its own two ends."""
        at = torch.arange(-_FFT // 2, sound.shape[1] + _FFT // 2, device=sound.device).abs()
        at = torch.minimum(at, 2 * (samples[:, None] - 1) - at).clamp(min=0)
        return sound.gather(1, at).unfold(1, _FFT, _HOP) @ self._forward

    def synthesise(self, spectrum: Tensor, mask: Tensor) -> Tensor:
        """[rows, parts, 1, hops] -> [rows, time]"""
        overlap_add = partial(conv_transpose2d, stride=(1, _HOP), padding=(0, _FFT // 2))
        weights = overlap_add(mask, self._weights).clamp(min=1e-6)
        return (overlap_add(spectrum, self._inverse) / weights).flatten(1)


class _Level:
    """A `_Level` upsamples the signal, adds the source to it, and filters the sum."""

    def __init__(self, layers: Layers, index: int, width: int) -> None:
        stride, kernel, source_stride, source_kernel = _LEVELS[index]
        self._stride, self._is_last = stride, index == len(_LEVELS) - 1
        self._up = partial(
            conv_transpose2d,
            weight=_kernel(layers.tensor(f"ups.{index}.weight", 2 * width, width, kernel)),
            bias=layers.tensor(f"ups.{index}.bias", width),
            stride=(1, stride),
            padding=(0, (kernel - stride) // 2),
        )
        shape = width, _SPECTRUM, 1 if self._is_last else 2 * source_stride
        self._source = _conv(layers, f"source_downs.{index}", *shape, stride=source_stride)
        self._source_block = _ResidualBlock(
            layers.under(f"source_resblocks.{index}"), width, source_kernel
        )
        self._blocks = [
            _ResidualBlock(layers.under(f"resblocks.{at}"), width, kernel)
            for at, kernel in enumerate(_KERNELS, index * len(_KERNELS))
        ]

    def __call__(self, x: Tensor, spectrum: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """`counts` are the rows' true lengths, and the new ones are returned too."""
        x, counts = self._up(leaky_relu(x, 0.1)), counts * self._stride
        if self._is_last:  # a centred spectrum has one frame more
            x, counts = torch.cat((x[..., 1:2], x), -1), counts + 1
        mask = _mask(counts, x)
        x = self._source_block(self._source(spectrum).mul_(mask), mask).addcmul_(x, mask)
        total = self._blocks[0](x, mask)
        for block in self._blocks[1:]:
            total += block(x, mask)
        return total.div_(len(self._blocks)), counts


class _ResidualBlock:
    """A `_ResidualBlock` applies dilated convolutions with Snake activations."""

    def __init__(self, layers: Layers, width: int, kernel: int) -> None:
        self._branches = [
            (
                _snake(layers.tensor(f"activations1.{index}.alpha", width)),
                _conv(layers, f"convs1.{index}", width, width, kernel, dilation=dilation),
                _snake(layers.tensor(f"activations2.{index}.alpha", width)),
                _conv(layers, f"convs2.{index}", width, width, kernel),
            )
            for index, dilation in enumerate(_DILATIONS)
        ]

    def __call__(self, x: Tensor, mask: Tensor) -> Tensor:
        for first_snake, first, second_snake, second in self._branches:
            x = torch.addcmul(x, second(second_snake(first(first_snake(x)).mul_(mask))), mask)
        return x


def _snake(alpha: Tensor) -> Linear:
    alpha = alpha[:, None, None]
    inverse = 1 / (alpha + 1e-9)

    def snake(x: Tensor) -> Tensor:
        ripple = (x * alpha).sin_().square_()
        return torch.addcmul(x, ripple, inverse, out=ripple)

    return snake


def _conv(layers: Layers, name: str, *shape: int, stride: int = 1, dilation: int = 1) -> Linear:
    """`shape` is [outputs, inputs, kernel]."""
    weight, bias = layers.affine(name, *shape)
    return partial(
        conv2d,
        weight=_kernel(weight),
        bias=bias,
        stride=(1, stride),
        padding=(0, dilation * (shape[2] - stride) // 2),
        dilation=(1, dilation),
    )


def _mask(counts: Tensor, signal: Tensor) -> Tensor:
    return within(counts, signal.shape[-1])[:, None, None].to(signal.dtype)


def _kernel(weight: Tensor) -> Tensor:
    return weight[:, :, None].contiguous(memory_format=torch.channels_last)


def _signal(x: Tensor) -> Tensor:
    """From [rows, time, channels], which is how it stays in memory."""
    return x.contiguous()[:, None].permute(0, 3, 1, 2)
