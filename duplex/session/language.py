"""What a session needs to know of the language that its caller speaks."""

import re

import msgspec

_WORD = re.compile(r"[^\W_]+(?:['’][^\W_]+)*")


class Language(msgspec.Struct, frozen=True, kw_only=True):
    """The words by which turns are taken, and the stock phrases. Lists are in lower case."""

    interruption_hint: str
    stop_words: tuple[str, ...]
    """One of these at the start of speech ends a reply."""
    backchannels: tuple[str, ...]
    """What a listener says to mean "go on", and what recognisers write down for a noise."""
    answers: tuple[str, ...]
    """Short answers to a question, such as "yes" and "no thanks"."""
    dangling_words: tuple[str, ...]
    """A sentence that stops at one of these has more to come."""
    digit_words: tuple[str, ...]
    question_marks: tuple[str, ...]


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.lower())
