"""The end of a turn needs a pause, whose length depends on the words and the models."""

import re
from typing import Literal

from duplex.config.schema import Settings
from duplex.session.languages.language import (
    Language,
    is_letter,
    length_in_words,
    without_closers,
    words_of,
)
from duplex.session.listening.transcription import Transcription

Reason = Literal["question", "answer", "statement", "doubtful", "dictation", "unlikely", "dangling"]

# Each wait is a multiple of `silence_ms`. The first is about the gap between two people's turns.
_WAITS: dict[Reason, float] = {
    "question": 0.4,
    "answer": 0.7,
    "statement": 0.8,
    "doubtful": 2,
    "dictation": 3.2,  # people stop for over a second between groups of digits
    "unlikely": 4,
    "dangling": 8,
}
_EAGERNESS = {"high": 0.5, "medium": 1.0, "low": 2.0}
_MAX_WAIT_MS = 4000  # with the factors above, the limits of OpenAI's `semantic_vad`
# Callers who say more than this are explaining something, and pause between their sentences.
_MAX_SHORT_WORDS = 4
# The start of a question, such as "Is this" or "Can I have", is written like a whole one.
_MAX_OPENING_WORDS = 3
_ABBREVIATION = re.compile(r"[a-z]\.[a-z]\.?$", re.IGNORECASE)  # such as "p.m."
_LAST_LETTER = re.compile(r"\w\W*$")


def wait_ms(reason: Reason, settings: Settings) -> float:
    return min(_WAITS[reason] * settings.silence_ms, _MAX_WAIT_MS) * _EAGERNESS[settings.eagerness]


def is_broken_off(text: str, language: Language) -> bool:
    """Whether a turn that has ended may have stopped in a number, a spelling or a sentence."""
    is_open = _dangles(text, language) and not language.is_question(text)  # "What do you have?"
    return bool(words_of(text)) and (is_open or _is_dictation(text, language))


def reason_to_wait(
    heard: Transcription, language: Language, *, may_end: bool | None, said_before: str
) -> Reason:
    """Classify a pause after some speech.

    `may_end` is what the models think, or None if none has a say. `said_before` is the agent's
    last reply.
    """
    words, ending = words_of(heard.text), without_closers(heard.text)
    if not words:  # a hesitation, and there is nothing to answer yet
        return "doubtful" if heard.error else "unlikely"
    asks = language.is_question(ending)
    is_believed = heard.confidence >= heard.thresholds.turn
    if asks and len(words) > 1 and is_believed:  # a lone "What" is always written as a question
        is_whole = may_end is not False and (
            may_end or not language.ends_with_dangling_word(ending)
        )
        whole: Reason = "question" if length_in_words(ending) > _MAX_OPENING_WORDS else "statement"
        return whole if is_whole else "doubtful"
    if said_before and not asks and language.is_greeting(ending):
        return "doubtful"
    if _is_dictation(ending, language):
        return "dictation"
    if _dangles(ending, language):
        # "I think so." and "Yes, I would" end in such a word too.
        is_closed = ending.endswith(language.full_stops) and not ending.endswith("..")
        return "doubtful" if may_end or (is_closed and may_end is None) else "dangling"
    # The first word of a sentence, cut off, is easily misheard as a whole answer.
    is_answer, levels = language.is_answer(ending), heard.thresholds
    enough = levels.word if is_answer else levels.unhinted_word
    is_fragment = len(words) == 1 and heard.confidence < enough
    was_asked = any(mark in said_before for mark in language.question_marks)
    short: Reason = "doubtful" if is_fragment else "answer" if was_asked else "statement"
    if is_answer:
        return short
    if may_end is False:
        return "unlikely"
    if asks or not is_believed or length_in_words(ending) > _MAX_SHORT_WORDS:
        return "doubtful"
    return short


def _dangles(text: str, language: Language) -> bool:
    is_open = without_closers(text).endswith(language.pause_marks)
    return is_open or language.ends_with_dangling_word(text)


def _is_dictation(text: str, language: Language) -> bool:
    """Whether a turn stops in a number or a spelling, be it only at the first letter."""
    words = words_of(text)
    if language.is_number(words[-1]) or all(map(is_letter, words[-3:])):
        return True
    is_word = _dangles(text, language) or _ABBREVIATION.search(text) or _is_label(text, language)
    return is_letter(words[-1]) and not is_word


def _is_label(text: str, language: Language) -> bool:
    """Whether a turn that ends in a letter is only a thing's name, such as "Plan B."."""
    noun = _LAST_LETTER.sub("", text).strip()
    return noun.isalpha() and length_in_words(noun) < 2 and not _dangles(noun, language)
