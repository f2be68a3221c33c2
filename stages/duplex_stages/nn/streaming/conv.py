"""These causal convolutions take a stream in pieces. Signals are [rows, time, channels].

They are matrix products: with channels last, a window of the input is one stretch of memory.
"""

import torch
from torch import Tensor

from duplex_stages.nn.layers.linear import Linear, Placement
from duplex_stages.nn.streaming.rows import Batch, Rows

# Up to here a CPU spends longer on moving the signal than on reading the weights.
_LIGHT_WEIGHTS = 1 << 17


class _Carry:
    """A `_Carry` keeps each row's latest inputs, which its next windows reach back to."""

    def __init__(self, rows: Rows, steps: int, channels: int, dtype: torch.dtype) -> None:
        self._steps = steps
        self._state = rows.state(steps, channels, dtype=dtype)

    def before(self, x: Tensor, batch: Batch, *, replicate: bool = False) -> Tensor:
        past = batch.read(self._state)
        if replicate:
            past = torch.where(batch.positions[:, None, None] == 0, x[:, :1], past)
        joined = torch.cat([past, x], dim=1)
        batch.write(self._state, joined[:, -self._steps :])
        return joined


def _by_windows(
    placement: Placement, weight: Tensor, bias: Tensor | None, stride: int, dilation: int
) -> Linear:
    """Multiply a copy of every window at once, with weights in any form."""
    _, inputs, kernel = weight.shape
    multiply = placement.linear(weight.transpose(1, 2).flatten(1), bias)

    def convolve(x: Tensor) -> Tensor:
        windows = x.unfold(1, (kernel - 1) * dilation + 1, stride).mT[:, :, ::dilation].contiguous()
        return multiply(windows.view(-1, kernel * inputs)).view(*windows.shape[:2], -1)

    return convolve


def _by_taps(
    placement: Placement, weight: Tensor, bias: Tensor | None, stride: int, dilation: int
) -> Linear:
    """Make one product for each stride of the kernel, without copying the signal.

    The rows are taken as one long signal, and the outputs that straddle two are left out.
    """
    outputs, inputs, _ = weight.shape
    taps = weight.permute(2, 1, 0).contiguous().view(-1, stride * inputs, outputs)
    first, *later = placement.tensor(taps).unbind()
    offset = placement.tensor(torch.zeros(outputs) if bias is None else bias)

    def convolve(x: Tensor) -> Tensor:
        hops = x.reshape(-1, stride * inputs)
        out = torch.addmm(offset, hops, first)
        for shift, tap in enumerate(later, 1):
            out[: -shift * dilation].addmm_(hops[shift * dilation :], tap)
        out = out.view(len(x), -1, outputs)
        return out[:, : -len(later) * dilation] if later else out

    return convolve


class Conv:
    """A `Conv` pads the start of a stream with zeros or, with `replicate`, its first step."""

    def __init__(
        self,
        rows: Rows,
        placement: Placement,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int = 1,
        *,
        dilation: int = 1,
        replicate: bool = False,
    ) -> None:
        """weight [out, in, kernel]. Either `stride` or `dilation` must be 1."""
        _, inputs, kernel = weight.shape
        self._replicate = replicate
        self._carry = None
        if kernel > stride:
            self._carry = _Carry(rows, (kernel - stride) * dilation, inputs, placement.dtype)
        is_light = weight.numel() <= _LIGHT_WEIGHTS and placement.device.type == "cpu"
        by_taps = is_light and inputs > 1 and kernel % stride == 0
        method = _by_taps if by_taps else _by_windows
        self._convolve = method(placement, weight, bias, stride, dilation)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """[rows, time, in] -> [rows, time / stride, out]"""
        if self._carry:
            x = self._carry.before(x, batch, replicate=self._replicate)
        return self._convolve(x)


class DepthwiseConv:
    """A `DepthwiseConv` is a `Conv` that keeps channels apart."""

    def __init__(self, rows: Rows, placement: Placement, weight: Tensor, bias: Tensor) -> None:
        """weight [channels, 1, kernel]"""
        self._taps = placement.tensor(weight[:, 0].T.contiguous())
        self._bias = placement.tensor(bias)
        self._carry = _Carry(rows, len(self._taps) - 1, len(weight), placement.dtype)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """[rows, time, channels] -> the same"""
        windows = self._carry.before(x, batch).unfold(1, len(self._taps), 1).mT
        return (windows * self._taps).sum(dim=2).add_(self._bias)


class TransposedConv:
    """A `TransposedConv` has a kernel of two strides, so each output depends on two inputs.

    That is a plain convolution, whose output channels are the stride's steps side by side.
    """

    def __init__(
        self, rows: Rows, placement: Placement, weight: Tensor, bias: Tensor | None = None
    ) -> None:
        """weight [in, out, 2 * stride]"""
        _, self._outputs, kernel = weight.shape
        taps = weight.unflatten(2, (2, -1)).flip(2).permute(3, 1, 0, 2).flatten(0, 1)
        self._conv = Conv(rows, placement, taps, None if bias is None else bias.repeat(kernel // 2))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """[rows, time, in] -> [rows, time * stride, out]"""
        return self._conv(x, batch).reshape(len(x), -1, self._outputs)


class DepthwiseTransposedConv:
    """A `DepthwiseTransposedConv` is a `TransposedConv` that keeps channels apart."""

    def __init__(self, rows: Rows, placement: Placement, weight: Tensor) -> None:
        """weight [channels, 1, 2 * stride]"""
        self._current, self._previous = placement.tensor(weight[:, 0].T.contiguous()).chunk(2)
        self._carry = _Carry(rows, 1, len(weight), placement.dtype)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """[rows, time, channels] -> [rows, time * stride, channels]"""
        steps = self._carry.before(x, batch)[:, :, None]
        out = torch.addcmul(steps[:, 1:] * self._current, steps[:, :-1], self._previous)
        return out.flatten(1, 2)
