"""Strict reading of safetensors checkpoints: every tensor is taken once, in the expected shape."""

import json

import torch
from safetensors import safe_open

from duplex.pipeline.stage import StageError
from stages.hub import ModelFiles


class Checkpoint:
    def __init__(self, files: ModelFiles) -> None:
        self._name = files.name
        shards = {"model.safetensors"}
        if not files.find("model.safetensors") and files.find("model.safetensors.index.json"):
            with files.reading("model.safetensors.index.json") as path:
                shards = set(json.loads(path.read_bytes())["weight_map"].values())
        self._untaken: dict[str, safe_open] = {}
        for shard in sorted(shards):
            with files.reading(shard) as path:
                opened = safe_open(path, framework="pt")
                self._untaken |= dict.fromkeys(opened.keys(), opened)

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def take(self, name: str, *shape: int) -> torch.Tensor:
        """Return a view of the file. Whoever keeps it copies it, so the file can be unmapped."""
        if name not in self._untaken:
            raise StageError(f'"{self._name}" lacks the tensor {name}')
        tensor: torch.Tensor = self._untaken.pop(name).get_tensor(name)
        if tensor.shape != shape:
            raise StageError(
                f'{name} of "{self._name}" has shape {tuple(tensor.shape)}, but its config '
                f"implies {shape}"
            )
        return tensor

    def finish(self, ignoring: tuple[str, ...] = ()) -> None:
        """Refuse a checkpoint with tensors left over, except those whose names end as given."""
        if left := [name for name in self._untaken if not name.endswith(ignoring)]:
            raise StageError(f'"{self._name}" has tensors that its architecture lacks: {left[:3]}')
        self._untaken.clear()
