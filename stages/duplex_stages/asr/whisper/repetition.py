"""Whisper sometimes repeats what it has written, so repeated phrases are found and folded."""

import re
from itertools import pairwise

from duplex_stages.asr.whisper.dictation import DIGIT_WORDS

_REPEATED = re.compile(r"\b(\w+)(?:\W+\1\b){3,}|\b(\w.{5,}?)(?:\W+\2\b)+", re.IGNORECASE)
_DICTATED = re.compile(rf"\d|\b(?:{DIGIT_WORDS})\b|^(?:\w\b\W*)+$", re.IGNORECASE)
_WORD = re.compile(r"(\d|[^\W\d]+)\W*")


def repeats(text: str) -> bool:
    """Whether a phrase comes twice in a row, or a word four times, digits and letters aside."""
    return fold(text) != text


def fold(text: str) -> str:
    """Write each repeated phrase once. Digits and spelled letters are left as they are."""

    def once(match: re.Match[str]) -> str:
        unit = match[1] or match[2]
        return match[0] if _DICTATED.search(unit) else unit

    while (folded := _REPEATED.sub(once, text)) != text:
        text = folded
    return text


def copies(text: str) -> list[str]:
    """Split a text that only repeats one phrase into its copies. Any other text is one copy."""
    words = list(_WORD.finditer(text))
    plain = [word[1].lower() for word in words]
    for size in range(1, len(words) // 2 + 1):
        if plain == plain[:size] * (len(words) // size):
            cuts = [0, *(word.start() for word in words[size::size]), len(text)]
            return [text[start:end] for start, end in pairwise(cuts)]
    return [text]
