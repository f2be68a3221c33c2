"""Several stages have these config keys in common."""

from typing import Annotated, Literal, TypeVar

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
