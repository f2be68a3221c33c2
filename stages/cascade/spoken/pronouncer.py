"""The pronouncer gives each written word its spoken form."""

from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta

Language = Annotated[str, Meta(pattern=r"^(auto|[A-Za-z]{2,3}([-_][A-Za-z0-9]+)*)$")]


class SpokenWord(NamedTuple):
    """A word is kept as it was written and as it is said, each with the space before it."""

    written: str
    spoken: str


def spoken_text(words: Sequence[SpokenWord]) -> str:
    return "".join(word.spoken for word in words).strip()


class Pronouncer:
    """A pronouncer holds the rules of one voice, and is shared by all its replies."""

    def __init__(self, language: str, lexicon: Mapping[str, str]) -> None:
        self.language = language
        self.lexicon = lexicon
