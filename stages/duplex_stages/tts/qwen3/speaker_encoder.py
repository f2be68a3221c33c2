"""The speaker encoder, an ECAPA-TDNN, makes one vector of a clip. It runs once, on the CPU."""

from itertools import pairwise

import msgspec
import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad

from duplex.audio.formats import Samples
from duplex_stages.mel import vocoder_mel
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.linear import Linear

_FFT, _HOP = 1024, 256


class SpeakerShape(msgspec.Struct, frozen=True):
    """A `SpeakerShape` has the makers' defaults, as a checkpoint may state only what differs."""

    sample_rate: int = 24_000
    mel_dim: int = 128
    enc_dim: int = 1024
    enc_channels: tuple[int, ...] = (512, 512, 512, 512, 1536)
    enc_kernel_sizes: tuple[int, ...] = (5, 3, 3, 3, 1)
    enc_dilations: tuple[int, ...] = (1, 2, 3, 4, 1)
    enc_attention_channels: int = 128
    enc_res2net_scale: int = 8
    enc_se_channels: int = 128


class SpeakerEncoder:
    """A `SpeakerEncoder` works on signals of [channels, time]."""

    def __init__(self, shape: SpeakerShape, layers: Layers) -> None:
        self._shape = shape
        channels, inner = shape.enc_channels, shape.enc_attention_channels
        first, *middle, last = zip(shape.enc_kernel_sizes, shape.enc_dilations, strict=True)
        self._first = _conv(layers, "blocks.0.conv", channels[0], shape.mel_dim, *first)
        self._blocks = [
            _res2net(shape, layers.under(f"blocks.{at + 1}"), *sizes, *middle[at])
            for at, sizes in enumerate(pairwise(channels[:-1]))
        ]
        width = channels[-1]
        self._merge = _conv(layers, "mfa.conv", width, width, *last)
        self._attend = _conv(layers, "asp.tdnn.conv", inner, 3 * width)
        self._score = _conv(layers, "asp.conv", width, inner)
        self._project = _conv(layers, "fc", shape.enc_dim, 2 * width)

    def __call__(self, samples: Samples) -> Tensor:
        rate_hz = self._shape.sample_rate
        mel = vocoder_mel(samples, rate_hz, _FFT, _HOP, self._shape.mel_dim, rate_hz // 2)
        x, outputs = self._first(torch.from_numpy(mel).T).relu(), []
        for block in self._blocks:
            outputs.append(x := block(x))
        x = self._merge(torch.cat(outputs)).relu()
        overall = _moments(x, torch.full_like(x, 1 / x.shape[1])).expand(-1, x.shape[1])
        scores = self._score(self._attend(torch.cat([x, overall])).relu().tanh())
        return self._project(_moments(x, scores.softmax(dim=1)))[:, 0]


def _conv(
    layers: Layers, name: str, outputs: int, inputs: int, kernel: int = 1, dilation: int = 1
) -> Linear:
    weight, bias = layers.affine(name, outputs, inputs, kernel)
    edge = dilation * (kernel // 2)
    return lambda x: conv1d(pad(x, (edge, edge), "reflect"), weight, bias, dilation=dilation)


def _res2net(
    shape: SpeakerShape, layers: Layers, inputs: int, width: int, kernel: int, dilation: int
) -> Linear:
    scale, group = shape.enc_res2net_scale, width // shape.enc_res2net_scale
    before, after = (
        _conv(layers, "tdnn1.conv", width, inputs),
        _conv(layers, "tdnn2.conv", width, width),
    )
    chain = [
        _conv(layers, f"res2net_block.blocks.{at}.conv", group, group, kernel, dilation)
        for at in range(scale - 1)
    ]
    squeeze = _conv(layers, "se_block.conv1", shape.enc_se_channels, width)
    excite = _conv(layers, "se_block.conv2", width, shape.enc_se_channels)

    def block(x: Tensor) -> Tensor:
        groups = list(before(x).relu().chunk(scale))
        for at, conv in enumerate(chain, 1):
            groups[at] = conv(groups[at] + groups[at - 1] if at > 1 else groups[at]).relu()
        y = after(torch.cat(groups)).relu()
        return x + y * excite(squeeze(y.mean(dim=1, keepdim=True)).relu()).sigmoid()

    return block


def _moments(x: Tensor, weights: Tensor) -> Tensor:
    """Each channel's weighted mean, and then each one's deviation: [2 * channels, 1]."""
    mean = (weights * x).sum(dim=1, keepdim=True)
    variance = (weights * (x - mean).square()).sum(dim=1, keepdim=True)
    return torch.cat([mean, variance.clamp(min=1e-12).sqrt()])
