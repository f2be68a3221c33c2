"""A checkpoint's tensors are taken strictly, by name and shape, as arrays of any library."""

import json
from abc import ABC, abstractmethod
from itertools import count
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from duplex.stage.contract import StageError
from duplex_stages.hub import ModelFiles

T = TypeVar("T")


class StrictWeights(ABC, Generic[T]):
    """`StrictWeights` raises `StageError` for a tensor that is missing, misshapen or left over."""

    def __init__(self, whose: str, shapes: dict[str, tuple[int, ...]]) -> None:
        self._whose, self._untaken = whose, shapes

    def __contains__(self, name: str) -> bool:
        return name in self._untaken

    def shape(self, name: str) -> tuple[int, ...]:
        """Of a tensor that has not been taken yet."""
        if name not in self._untaken:
            raise StageError(f"{self._whose} lacks the tensor {name}")
        return self._untaken[name]

    def how_many(self, pattern: str) -> int:
        """How many tensors are numbered from 0 on, at the `{}` in `pattern`."""
        return next(index for index in count() if pattern.format(index) not in self)

    def take(self, name: str, *shape: int) -> T:
        """It may be a view of the file. Whoever keeps it copies it, so the file can be unmapped."""
        if (found := self.shape(name)) != shape:
            raise StageError(f"{name} of {self._whose} has shape {found}, where {shape} is due")
        del self._untaken[name]
        return self._read(name)

    def leave_out(self, *prefixes: str) -> None:
        """Pass over a part that the model has no use for: the names that begin as given."""
        for name in [name for name in self._untaken if name.startswith(prefixes)]:
            del self._untaken[name]

    def finish(self, ignoring: tuple[str, ...] = ()) -> None:
        """Refuse a checkpoint with tensors left over, except those whose names end as given."""
        if left := [name for name in self._untaken if not name.endswith(ignoring)]:
            raise StageError(f"{self._whose} has tensors that its architecture lacks: {left[:3]}")
        self._untaken.clear()

    @abstractmethod
    def _read(self, name: str) -> T: ...


class TensorFiles(StrictWeights[T]):
    """`TensorFiles` reads safetensors. Until a tensor is taken, it reads only their headers."""

    framework: ClassVar[str]

    def __init__(
        self, files: ModelFiles, file: str = "model.safetensors", prefixes: tuple[str, ...] = ("",)
    ) -> None:
        """Open `file`, or the shards that its index names, for the names that begin as given."""
        shards = {file} if prefixes else set()
        if shards and not files.find(file) and files.find(f"{file}.index.json"):
            with files.reading(f"{file}.index.json") as path:
                homes = json.loads(path.read_bytes())["weight_map"]
                shards = {shard for name, shard in homes.items() if name.startswith(prefixes)}
        self._homes: dict[str, Path] = {}
        self._mapped: dict[Path, safe_open] = {}
        shapes = {}
        for shard in sorted(shards):
            # For torch the mapping is writable, which Linux refuses if the file exceeds its memory.
            with files.reading(shard) as path, safe_open(path, framework="numpy") as header:
                names = header.keys()
                for name in (name for name in names if name.startswith(prefixes)):
                    self._homes[name] = path
                    shapes[name] = tuple(header.get_slice(name).get_shape())
        super().__init__(f'"{files.name}"', shapes)

    def finish(self, ignoring: tuple[str, ...] = ()) -> None:
        super().finish(ignoring)
        self._mapped.clear()

    def _read(self, name: str) -> T:
        if (path := self._homes.pop(name)) not in self._mapped:
            self._mapped[path] = safe_open(path, framework=self.framework)
        is_last = path not in self._homes.values()  # then the shard can be unmapped
        shard = self._mapped.pop(path) if is_last else self._mapped[path]
        tensor: T = shard.get_tensor(name)
        return tensor


class Arrays(TensorFiles[NDArray[np.float32]]):
    """`Arrays` gives a checkpoint's tensors to numpy, in fp32."""

    framework = "numpy"

    def _read(self, name: str) -> NDArray[np.float32]:
        import ml_dtypes  # noqa: F401  # it teaches numpy bfloat16, and takes 0.6 s to import

        return super()._read(name).astype(np.float32)
