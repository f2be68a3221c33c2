"""Causal convolutions over streams that come in pieces. Signals are [rows, time, channels].

Each is one matrix product over windows of its input. With channels last a window is a stretch of
memory, and the weights can take any form that a `Placement` has.
"""

import torch
from torch import Tensor

from stages.nn.linear import Placement
from stages.nn.rows import Batch, Rows


class _Carry:
    """Each row's latest inputs, which the first windows of its next piece reach back to."""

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


class Conv:
    """A stream is preceded by zeros or, with `replicate`, by copies of its first step."""

    def __init__(
        self,
        rows: Rows,
        placement: Placement,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int = 1,
        *,
        replicate: bool = False,
    ) -> None:
        """weight [out, in, kernel]"""
        _, inputs, self._kernel = weight.shape
        self._stride, self._replicate = stride, replicate
        self._multiply = placement.linear(weight.transpose(1, 2).flatten(1), bias)
        overlap = self._kernel - stride
        self._carry = _Carry(rows, overlap, inputs, placement.dtype) if overlap else None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """[rows, time, in] -> [rows, time / stride, out]"""
        rows, time, channels = x.shape
        if self._carry:
            x = self._carry.before(x, batch, replicate=self._replicate)
        size = self._kernel * channels
        windows = x.flatten(1).unfold(1, size, self._stride * channels)
        return self._multiply(windows.contiguous().view(-1, size)).view(
            rows, time // self._stride, -1
        )


class TransposedConv:
    """Its kernel is twice its stride, so a stride of output depends on two steps of input.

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
        return self._conv(x, batch).view(len(x), -1, self._outputs)


class DepthwiseTransposedConv:
    """A `TransposedConv` that keeps channels apart."""

    def __init__(self, rows: Rows, placement: Placement, weight: Tensor) -> None:
        """weight [channels, 1, 2 * stride]"""
        self._current, self._previous = placement.tensor(weight[:, 0].T.contiguous()).chunk(2)
        self._carry = _Carry(rows, 1, len(weight), placement.dtype)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """[rows, time, channels] -> [rows, time * stride, channels]"""
        steps = self._carry.before(x, batch)[:, :, None]
        out = torch.addcmul(steps[:, 1:] * self._current, steps[:, :-1], self._previous)
        return out.flatten(1, 2)
