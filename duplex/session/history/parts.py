"""An item has one text or one piece of speech, and each of its pictures has a place in that."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

Shown = TypeVar("Shown")
Said = TypeVar("Said")


def within_text(text: str, pictures: Iterable[tuple[int, Shown]]) -> Iterator[str | Shown]:
    """Cut the text at each picture's place. A line break that follows a picture is left out."""
    start = 0
    for at, picture in pictures:
        if at > start:
            if piece := text[start:at]:
                yield piece
            start = at + text.startswith("\n", at)
        yield picture
    if rest := text[start:]:
        yield rest


def around_speech(speech: Said, pictures: Iterable[tuple[int, Shown]]) -> list[Said | Shown]:
    """Neither speech nor its transcript is cut, so a picture comes before all of it or after."""
    before: list[Shown] = []
    after: list[Shown] = []
    for at, picture in pictures:
        (after if at else before).append(picture)
    return [*before, speech, *after]
