"""G.711 is converted by table. Each code is a sign, a 3-bit segment and a 4-bit step."""

from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Law = Literal["pcmu", "pcma"]


@cache
def _levels(law: Law) -> NDArray[np.int16]:
    """The 16-bit level of each of the 256 codes."""
    code = np.arange(256)
    bits = code ^ (0xFF if law == "pcmu" else 0x55)
    segment, step = bits >> 4 & 7, bits & 15
    if law == "pcmu":
        size = ((8 * step + 132) << segment) - 132
    else:
        size = np.where(segment == 0, 16 * step + 8, (8 * step + 132) << segment)
    return np.asarray(np.where(code & 0x80, size, -size), np.int16)


@cache
def _codes(law: Law) -> NDArray[np.uint8]:
    """The nearest code to each 16-bit level, indexed by the level's bits."""
    order = np.argsort(_levels(law), kind="stable")
    levels = _levels(law)[order].astype(float)
    every_level = np.arange(65536, dtype=np.uint16).view(np.int16)
    nearest = np.searchsorted((levels[1:] + levels[:-1]) / 2, every_level, side="right")
    return order[nearest].astype(np.uint8)


@cache
def codes_within(level: int, law: Law) -> bytes:
    return bytes(np.flatnonzero(np.abs(_levels(law)) <= level).tolist())


def expand(data: bytes, law: Law) -> bytes:
    return _levels(law)[np.frombuffer(data, np.uint8)].tobytes()


def compress(pcm16: bytes, law: Law) -> bytes:
    return _codes(law).take(np.frombuffer(pcm16, np.uint16)).tobytes()
