"""Small layers that the flow's encoder and DiT both have. Their input is [..., time, width]."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from stages.nn.checkpoint import Weights
from stages.nn.linear import Linear, Placement


@dataclass(frozen=True)
class Layers:
    """Makes layers of the tensors whose names begin with `prefix`."""

    weights: Weights
    placement: Placement
    prefix: str = ""

    def under(self, name: str) -> "Layers":
        return Layers(self.weights, self.placement, f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.placement.tensor(self.weights.take(self.prefix + name, *shape))

    def affine(self, name: str, *shape: int) -> tuple[Tensor, Tensor]:
        return self.tensor(f"{name}.weight", *shape), self.tensor(f"{name}.bias", shape[0])

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        return self.fused([name], outputs, inputs)

    def fused(self, names: list[str], outputs: int, inputs: int) -> Linear:
        """Several layers with the same input, as one product."""
        weights, biases = zip(*(self.affine(name, outputs, inputs) for name in names), strict=True)
        return self.placement.linear(torch.cat(weights), torch.cat(biases))

    def norm(self, name: str, width: int, eps: float = 1e-5) -> Linear:
        weight, bias = self.affine(name, width)
        return partial(layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=eps)

    def conv(self, name: str, width: int, kernel: int) -> Linear:
        """Unpadded. It is one product over the shifted input, which needs no transposing."""
        weight, bias = self.affine(name, width, width, kernel)
        product = self.placement.linear(weight.transpose(1, 2).flatten(1), bias)
        # Left as a view with overlapping rows, the input would be multiplied at half the speed.
        return lambda x: product(x.unfold(-2, kernel, 1).mT.flatten(-2).contiguous())
