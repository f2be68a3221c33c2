"""Barge-in decides whether words said over a reply stop it, answer it or let it go on."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from duplex.session.context import Context
from duplex.session.effects import SetAside
from duplex.session.history.conversation import TimedWord
from duplex.session.languages.language import Language, is_letter, words_of
from duplex.session.listening.transcription import Transcription
from duplex.session.speaking.response import Response

_HUM = re.compile(r"[mh]+|[aeou]+[hm]*|h[aeu]+[hm]*|u+h+u+h*")
# With this many words someone is talking, however badly they are understood.
_A_SENTENCE = 4
# No backchannel lasts this long, so after it one believable word is enough.
_MAX_BACKCHANNEL_MS = 500
# People answer a question from this long before its end until this long after it.
_MAX_EARLY_MS, _MAX_LATE_MS = 2000, 3000
# What is said this close to a reply's end is an answer to it, question or not.
_LAST_WORDS_MS = 1200
_MAX_KEPT = 16


def is_clear(heard: Transcription) -> bool:
    """Whether even a single word can be believed."""
    levels = heard.thresholds
    return (
        bool(heard.text) and heard.confidence >= levels.word and heard.no_speech <= levels.no_speech
    )


def meant_words(text: str, language: Language) -> list[str]:
    """The words that are neither hums nor backchannels. Only a digit counts each time it comes."""
    words = _without(words_of(text), language.backchannels)
    parts = (part for word in words for part in (word if word.isdigit() else [word]))
    meant = [part for part in parts if not _HUM.fullmatch(part)]
    digits = [*filter(language.is_digit, meant)]
    return [*digits, *dict.fromkeys(part for part in meant if part not in digits)]


def is_dictated(heard: Transcription, language: Language) -> bool:
    """Whether it is only digits and letters, of which some, such as "oh", look like hums."""
    words = words_of(heard.text)
    is_symbols = bool(words) and all(is_letter(word) or language.is_digit(word) for word in words)
    return is_symbols and heard.confidence >= heard.thresholds.phrase


def interrupts(heard: Transcription, language: Language, *, whole: bool) -> bool:
    """Whether speech over a reply is meant to stop it. Unless `whole`, it is only its start."""
    meant, levels = meant_words(heard.text, language), heard.thresholds
    if is_clear(heard) and language.begins_with_stop_word(heard.text):
        return True
    is_enough = whole or heard.voiced_ms >= _MAX_BACKCHANNEL_MS
    if is_clear(heard) and is_enough and meant and heard.confidence >= levels.unhinted_word:
        return True
    if heard.confidence < levels.phrase:
        return len(meant) >= _A_SENTENCE
    # "I" or "the" alone is what a noise is written as, but beside a real word it begins a sentence.
    others = {word for word in words_of(heard.text) if not _HUM.fullmatch(word)}
    return len(meant) > 1 or (bool(meant) and len(others) > 1)


def is_answer(
    at_ms: float, said: Sequence[TimedWord], language: Language, *, is_whole: bool
) -> bool:
    """Whether something that was said `at_ms` into a reply with these words answered it.

    Unless `is_whole`, the reply was cut off, and its last word is not its end.
    """
    questions = (word for word in said if language.is_question(word.text))
    return any(-_MAX_EARLY_MS <= at_ms - word.end_ms <= _MAX_LATE_MS for word in questions) or (
        is_whole and bool(said) and said[-1].end_ms - at_ms <= _LAST_WORDS_MS
    )


def _without(words: list[str], phrases: Sequence[str]) -> list[str]:
    text = f" {'  '.join(words)} "
    for phrase in sorted(phrases, key=len, reverse=True):
        text = text.replace(f" {'  '.join(words_of(phrase))} ", "")
    return text.split()


class OverheardSound(NamedTuple):
    """An `OverheardSound` has its words, its place in the input and its place in the reply."""

    heard: Transcription
    span_ms: tuple[int, int]
    reply: Response
    at_ms: float


class Overheard:
    """`Overheard` keeps a "yes" until the reply's later words show if it was an answer."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.sounds: list[OverheardSound] = []

    def keep(self, sound: OverheardSound) -> None:
        heard, language = sound.heard, self._context.language
        is_likely = heard.confidence >= heard.thresholds.phrase and language.is_answer(heard.text)
        if is_likely or is_clear(heard) or meant_words(heard.text, language):
            self.sounds.append(sound)
            if len(self.sounds) > _MAX_KEPT:
                oldest = self.sounds.pop(0)
                self.set_aside(oldest.heard, oldest.span_ms, "it did not answer the reply")
        else:
            self.set_aside(heard, sound.span_ms, "it had no clear words")

    def take_answers(self) -> list[OverheardSound]:
        """Return the sounds that were answers, and set the others aside."""
        sounds, self.sounds, answers = self.sounds, [], []
        for sound in sounds:
            (heard, span_ms, reply, at_ms), language = sound, self._context.language
            if is_answer(at_ms, reply.item.words, language, is_whole=reply.is_played):
                answers.append(sound)
            else:
                self.set_aside(heard, span_ms, "it neither stopped the reply nor answered it")
        return answers

    def abandon(self, reason: str) -> None:
        """Set aside every sound that is kept."""
        sounds, self.sounds = self.sounds, []
        for sound in sounds:
            self.set_aside(sound.heard, sound.span_ms, reason)

    def set_aside(self, heard: Transcription | None, span_ms: tuple[int, int], reason: str) -> None:
        what, text = "a sound made no turn", (heard.text or heard.discarded) if heard else ""
        self._context.effects.append(SetAside(what, reason, text=text, span_ms=span_ms))
