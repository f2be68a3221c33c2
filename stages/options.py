"""Config keys that several stages have."""

from collections.abc import Callable
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

T = TypeVar("T")
Table = TypeVar("Table", bound=Struct)
Device = Annotated[str, Meta(pattern=r"^(cpu|cuda(:\d+)?)$")]
DType = Literal["float32", "bfloat16", "float16"]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Ranks = Annotated[int, Meta(ge=1, le=64)]
"""How many processes share a decoder's KV, each with its own `threads` or the next GPU."""


def for_each_width(make: Callable[[int], T], threads: int, lanes: int) -> dict[bool, T]:
    """By `BatchStage.alone`: what `make` gives for all the threads, and for one lane's."""
    made = {count: make(count) for count in {threads, max(1, threads // lanes)}}
    return {True: made[threads], False: made[min(made)]}


def as_wished(defaults: Table, **wishes: object) -> Table:
    """A config's table with a session's own choices. None leaves a key to the config."""
    return replace(defaults, **{key: value for key, value in wishes.items() if value is not None})


def device_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)
