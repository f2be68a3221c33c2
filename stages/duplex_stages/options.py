"""Several stages have these config keys in common."""

from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from duplex.stage.contract import BatchStageConfig, Count

Table = TypeVar("Table", bound=Struct)
Device = Annotated[str, Meta(pattern=r"^(cpu|cuda(:\d+)?)$")]
DType = Literal["float32", "bfloat16", "float16"]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Ranks = Annotated[int, Meta(ge=1, le=64)]
"""How many processes share a decoder's KV, each with its own `threads` or the next GPU."""


class ModelConfig(BatchStageConfig, frozen=True, kw_only=True):
    """A `ModelConfig` names a model that we run ourselves, and says where it runs."""

    model: str
    device: Device = "cpu"
    threads: Count = 2

    def batches_freely(self) -> bool:
        return self.device != "cpu"


class SeededConfig(ModelConfig, frozen=True, kw_only=True):
    """A `SeededConfig` can put a model with random weights in the place of `model`."""

    random_weights_seed: Seed | None = None
    # A tiny one is for trying clients and for load tests. A full one has the published sizes.
    random_size: Literal["tiny", "full"] = "tiny"

    def with_random_weights(self, folder: Path) -> Self:
        return replace(self, random_weights_seed=self.random_weights_seed or 0, random_size="full")

    def has_random_weights(self) -> bool:
        return self.random_weights_seed is not None

    def has_published_size(self) -> bool:
        """A folder may hold a model of any size."""
        if self.random_weights_seed is None:
            return not Path(self.model).expanduser().is_dir()
        return self.random_size == "full"


def dtype_bytes(dtype: DType) -> int:
    return 4 if dtype == "float32" else 2


def dtype_tolerance(dtype: DType) -> float:
    """In 16 bits, a batch of another size rounds differently enough to change a close draw."""
    return 0.02 if dtype == "float32" else 0.25


class TokenSampling(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`TokenSampling` says how a language model that we run draws each token."""

    temperature: Annotated[float, Meta(ge=0)] = 0.7
    top_k: Annotated[int, Meta(ge=0)] = 50
    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.9
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0


class ChatSampling(TokenSampling, frozen=True, kw_only=True):
    """`ChatSampling` also limits the length of a reply."""

    max_tokens: Count = 256


def with_overrides(defaults: Table, **overrides: object) -> Table:
    """A config's table with a session's own choices. None leaves a key to the config."""
    return replace(defaults, **{key: new for key, new in overrides.items() if new is not None})


def device_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)
