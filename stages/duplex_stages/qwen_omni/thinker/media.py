"""Sound and pictures stand in a prompt as tokens, so the writer and its cache take them as text."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Self

from duplex.stage.payloads import Media

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class Medium:
    """A `Medium` is one clip or picture in a prompt."""

    part: Media
    grid: tuple[int, ...]  # its tokens: how many for a clip, or a picture's rows and columns
    embeddings: "Tensor | None" = None  # kept only while it is being read

    def tokens(self) -> list["MediaToken"]:
        name = hashlib.sha256(f"{self.part.digest} {self.grid}".encode()).digest()
        first = int.from_bytes(name[:16])
        return [MediaToken(first, self, index) for index in range(math.prod(self.grid))]


class MediaToken(int):
    """A `MediaToken` has a number far beyond any vocabulary, which follows from its content."""

    medium: Medium
    index: int

    def __new__(cls, first: int, medium: Medium, index: int) -> Self:
        token = super().__new__(cls, first + index)
        token.medium, token.index = medium, index
        return token


def runs(tokens: Sequence[int]) -> Iterator[tuple[slice, Medium, slice]]:
    """Yield where each medium is in `tokens`, and which of its own tokens those are."""
    start = 0
    for medium, run in groupby(tokens, lambda t: t.medium if isinstance(t, MediaToken) else None):
        first, *rest = run
        stop = start + 1 + len(rest)
        if medium and isinstance(first, MediaToken):
            yield slice(start, stop), medium, slice(first.index, first.index + stop - start)
        start = stop


def count_tokens(tokens: Sequence[int], kind: type[Media]) -> int:
    """How many of `tokens` stand for media of this kind."""
    return sum(isinstance(t, MediaToken) and isinstance(t.medium.part, kind) for t in tokens)


def rotary_positions(tokens: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each token's time, row and column, up to the end of the last picture.

    A picture takes one moment, and what follows goes on from its longer side.
    """
    positions: list[tuple[int, int, int]] = []
    now = 0
    for place, medium, own in runs(tokens):
        if len(medium.grid) == 2:
            start = now + place.start - len(positions)
            positions += [(each, each, each) for each in range(now, start)]
            cells = (divmod(index, medium.grid[1]) for index in range(own.start, own.stop))
            positions += [(start, start + row, start + column) for row, column in cells]
            now = start + max(medium.grid)
    return positions
