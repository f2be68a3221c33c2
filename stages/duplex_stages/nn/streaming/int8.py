"""In 8 bits, each head's key or value at each position is whole numbers and one scale."""

import torch
from torch import Tensor

_MOST = 127


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """[..., dim] -> int8 [..., dim], and scales [..., 1] of x's type. A NaN stays in its scale."""
    scales = x.abs().amax(-1, keepdim=True).div_(_MOST).clamp_(min=torch.finfo(x.dtype).tiny)
    # The quotient needs more than bfloat16's 8 bits, and a scale that was rounded down overshoots.
    return (x / scales.float()).round_().clamp_(-_MOST, _MOST).to(torch.int8), scales


def pack(numbers: Tensor, scales: Tensor) -> Tensor:
    """Both as one int8 tensor, in which each scale's bytes follow its numbers."""
    return torch.cat((numbers, scales.view(torch.int8)), -1)


def unpack(packed: Tensor, dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return packed[..., :dim], packed[..., dim:].contiguous().view(dtype)
