"""Strict reading of safetensors checkpoints: every tensor is taken once, in the expected shape."""

import json
from typing import Protocol

import torch
from safetensors import safe_open

from duplex.pipeline.stage import StageError
from stages.hub import ModelFiles


class Weights(Protocol):
    """Where a model gets its tensors: a `Checkpoint`, or `RandomWeights`."""

    def take(self, name: str, *shape: int) -> torch.Tensor: ...


class OptionalWeights(Weights, Protocol):
    """Weights that can be asked whether they have a tensor, such as a bias."""

    def __contains__(self, name: str) -> bool: ...


class Checkpoint:
    def __init__(
        self, files: ModelFiles, file: str = "model.safetensors", prefixes: tuple[str, ...] = ("",)
    ) -> None:
        """Open `file`, or the shards that its index names, for the names that begin as given."""
        self._name = files.name
        shards = {file} if prefixes else set()
        if shards and not files.find(file) and files.find(f"{file}.index.json"):
            with files.reading(f"{file}.index.json") as path:
                homes = json.loads(path.read_bytes())["weight_map"]
                shards = {shard for name, shard in homes.items() if name.startswith(prefixes)}
        self._untaken: dict[str, safe_open] = {}
        for shard in sorted(shards):
            with files.reading(shard) as path:
                opened = safe_open(path, framework="pt")
                names = opened.keys()
                self._untaken |= {name: opened for name in names if name.startswith(prefixes)}

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def shape(self, name: str) -> tuple[int, ...]:
        """Of a tensor that has not been taken yet."""
        return tuple(self._shard(name).get_slice(name).get_shape())

    def take(self, name: str, *shape: int) -> torch.Tensor:
        """Return a view of the file. Whoever keeps it copies it, so the file can be unmapped."""
        tensor: torch.Tensor = self._shard(name).get_tensor(name)
        del self._untaken[name]
        if tensor.shape != shape:
            raise StageError(
                f'{name} of "{self._name}" has shape {tuple(tensor.shape)}, but its config '
                f"implies {shape}"
            )
        return tensor

    def leave_out(self, *prefixes: str) -> None:
        """Pass over a part that the model has no use for: the names that begin as given."""
        for name in [name for name in self._untaken if name.startswith(prefixes)]:
            del self._untaken[name]

    def finish(self, ignoring: tuple[str, ...] = ()) -> None:
        """Refuse a checkpoint with tensors left over, except those whose names end as given."""
        if left := [name for name in self._untaken if not name.endswith(ignoring)]:
            raise StageError(f'"{self._name}" has tensors that its architecture lacks: {left[:3]}')
        self._untaken.clear()

    def _shard(self, name: str) -> safe_open:
        if name not in self._untaken:
            raise StageError(f'"{self._name}" lacks the tensor {name}')
        return self._untaken[name]
