"""Reading flow.yaml and the .pt files as data: nothing in them is run."""

from typing import Any

import msgspec
import torch
import yaml
from torch import Tensor

from duplex.pipeline.stage import StageError
from stages.hub import ModelFiles
from stages.minicpmo.code2wav.shape import FlowShape

FOLDER = "assets/token2wav"
# How torch names the gain and direction of a normed weight, and how it used to.
_NORMED = (
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
    ("weight_g", "weight_v"),
)


class _PlainLoader(yaml.SafeLoader):
    """Reads a `!new:` tag, which asks for an object to be built, as the table of its arguments."""


def _arguments(loader: yaml.SafeLoader, _: str, node: yaml.MappingNode) -> Any:
    return loader.construct_mapping(node, deep=True)


_PlainLoader.add_multi_constructor("!new:", _arguments)


class _FlowFile(msgspec.Struct):
    flow: FlowShape


def read_flow_shape(files: ModelFiles) -> FlowShape:
    with files.reading(f"{FOLDER}/flow.yaml") as path:
        tables = yaml.load(path.read_bytes(), _PlainLoader)
    try:
        return msgspec.convert(tables, _FlowFile).flow
    except msgspec.ValidationError as error:
        raise StageError(f'cannot run the flow.yaml of "{files.name}": {error}') from None


class TorchFile:
    """Implements `Weights`, as strictly as a `Checkpoint`. Normed weights are multiplied out."""

    def __init__(self, files: ModelFiles, file: str) -> None:
        self._name = f'{file} of "{files.name}"'
        with files.reading(f"{FOLDER}/{file}") as path:
            stored = torch.load(path, map_location="cpu", weights_only=True)
            tensors = {name.removeprefix("generator."): t.float() for name, t in stored.items()}
            for gain, direction in _NORMED:
                for at in [name.removesuffix(gain) for name in tensors if name.endswith(gain)]:
                    weight = tensors.pop(at + direction)
                    lengths = torch.linalg.vector_norm(weight, dim=(1, 2), keepdim=True)
                    tensors[f"{at}weight"] = weight * (tensors.pop(at + gain) / lengths)
        self._untaken: dict[str, Tensor] = tensors

    def length(self, name: str) -> int:
        return len(self._find(name))

    def take(self, name: str, *shape: int) -> Tensor:
        if (found := tuple(self._find(name).shape)) != shape:
            raise StageError(f"{name} in {self._name} has shape {found}, and not {shape}")
        return self._untaken.pop(name)

    def finish(self) -> None:
        if left := list(self._untaken):
            raise StageError(f"{self._name} has tensors that its architecture lacks: {left[:3]}")

    def _find(self, name: str) -> Tensor:
        if name not in self._untaken:
            raise StageError(f"{self._name} lacks the tensor {name}")
        return self._untaken[name]
