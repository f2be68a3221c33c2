"""Types of config keys that several of the cascade's stages have."""

from typing import Annotated

from msgspec import Meta

Device = Annotated[str, Meta(pattern=r"^(cpu|cuda(:\d+)?)$")]


def device_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)
