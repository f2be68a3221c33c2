"""Word times are estimated from spelling, for a synthesiser that gives none."""

import unicodedata
from collections import deque
from collections.abc import Iterable
from typing import Protocol

from duplex.stage.payloads import Word

USUAL_LETTERS_PER_S = 15.0  # English at 150 words a minute


class Pronounced(Protocol):
    """A `Pronounced` word is known as it was written and as it is said."""

    @property
    def written(self) -> str: ...

    @property
    def spoken(self) -> str: ...


def letters(word: Pronounced) -> int:
    """How long a word takes, in letters. A digit or a Chinese character is a syllable or more."""
    slow = sum(char.isdigit() or unicodedata.east_asian_width(char) == "W" for char in word.spoken)
    return max(1, len(word.spoken) + 3 * slow)


class Timing:
    """A `Timing` estimates word times slice by slice.

    While the audio's length is unknown it goes by `samples_per_letter`. After that, the words that
    are left share the audio that is left, so no error carries over to the next clause.
    """

    def __init__(self, words: Iterable[Pronounced], samples_per_letter: float) -> None:
        self._words = deque(words)
        self._samples_per_letter = samples_per_letter
        self._next_start = 0.0

    def add(self, words: Iterable[Pronounced], not_before: int) -> None:
        """Take more words, for audio that is made while its text is still being written."""
        if not self._words:
            self._next_start = max(self._next_start, not_before)
        self._words += words

    def words_in(self, start: int, end: int, received: int, *, complete: bool) -> list[Word]:
        """The words that start in the next slice. All positions are samples into the clause."""
        if complete and self._words:
            self._next_start = min(self._next_start, received)
            left = sum(map(letters, self._words))
            self._samples_per_letter = (received - self._next_start) / left
        words = []
        while self._words and (self._next_start < end or (complete and end == received)):
            word, begins = self._words.popleft(), self._next_start
            self._next_start += letters(word) * self._samples_per_letter
            ends = min(self._next_start, received)
            words.append(Word(word.written, int(begins) - start, round(ends) - start))
        return words
