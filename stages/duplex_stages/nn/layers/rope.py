"""Rotary positions pair adjacent channels here, so that a rotation is one complex product."""

import torch
from torch import Tensor


class Rotation:
    """A `Rotation` rotates whatever is in `heads` when it is called, in place and in fp32."""

    def __init__(self, heads: Tensor, positions: Tensor, frequencies: Tensor) -> None:
        """heads [tokens, heads, head_dim]; positions [tokens], or [tokens, pairs] for each pair"""
        spread = positions[:, None, None] if positions.ndim == 1 else positions[:, None]
        angles = spread * frequencies
        self._turns = torch.polar(torch.ones_like(angles), angles)
        self._heads = heads
        self._wide = heads.float()
        self._pairs = torch.view_as_complex(self._wide.unflatten(-1, (-1, 2)))

    def __call__(self) -> None:
        if self._wide is self._heads:
            self._pairs.mul_(self._turns)
        else:
            self._wide.copy_(self._heads)
            self._pairs.mul_(self._turns)
            self._heads.copy_(self._wide)


def pair_halves(weight: Tensor, head_dim: int) -> Tensor:
    """Reorder query or key channels that pair i with i + head_dim / 2, as in transformers."""
    return torch.unflatten(weight, 0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
