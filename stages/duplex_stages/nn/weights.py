"""Weights come from a checkpoint, or from a seed if only the code is to be exercised."""

import math
import zlib
from typing import Protocol

import torch
from torch import Tensor

from duplex_stages.nn.tensor_files import TensorFiles


class Weights(Protocol):
    """`Weights` is where a model gets its tensors, such as a `Checkpoint` or `RandomWeights`."""

    def take(self, name: str, *shape: int) -> Tensor: ...

    def __contains__(self, name: str) -> bool: ...


class Checkpoint(TensorFiles[Tensor]):
    """A `Checkpoint` gives the tensors of safetensors files to torch."""

    framework = "pt"


class RandomWeights:
    """`RandomWeights` makes each tensor from the seed and its name, in any order of taking."""

    def __init__(self, seed: int, device: torch.device | str = "cpu") -> None:
        self._seed = seed
        self._generator = torch.Generator(device)

    def __contains__(self, name: str) -> bool:
        """Optional tensors, such as a decoder's biases, are left out."""
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        """Biases are near 0, other vectors near 1, and the rest keep their input's variance."""
        self._generator.manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        noise = torch.randn(shape, generator=self._generator, device=self._generator.device)
        if name.endswith("bias"):
            return noise.mul_(0.01)
        if noise.numel() == shape[-1]:
            return noise.mul_(0.1).add_(1)
        return noise.div_(math.sqrt(math.prod(shape[1:])))

    def leave_out(self, *prefixes: str) -> None:
        pass

    def finish(self) -> None:
        pass
