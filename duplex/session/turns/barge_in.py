"""Barge-in decides whether words said over a reply stop it or let it go on."""

import re
from collections.abc import Sequence

from duplex.session.languages.language import Language, words_of
from duplex.session.listening.transcription import Transcription

_HUM = re.compile(r"[mh]+|[aeou]+[hm]*|h[aeu]+[hm]*|u+h+u+h*|[hw]oo+")
# With this many words someone is talking, however badly they are understood.
_A_SENTENCE = 4
# No backchannel lasts this long, so after it one believable word is enough.
_MAX_BACKCHANNEL_MS = 500
# A noise may pass for a word at its start, but not for this long. Then even a doubtful word counts.
_MAX_MISHEARD_MS = 640


def is_clear(heard: Transcription) -> bool:
    """Whether even a single word can be believed."""
    levels = heard.thresholds
    return (
        bool(heard.text) and heard.confidence >= levels.word and heard.no_speech <= levels.no_speech
    )


def meant_words(text: str, language: Language) -> list[str]:
    """The words that are neither hums nor backchannels. Only a number counts each time."""
    words = _without(words_of(text), language.backchannels)
    parts = (part for word in words for part in (word if word.isdigit() else [word]))
    meant = [part for part in parts if not _HUM.fullmatch(part)]
    digits = [*filter(language.is_number, meant)]
    return [*digits, *dict.fromkeys(part for part in meant if part not in digits)]


def is_symbols(text: str, language: Language) -> bool:
    words = words_of(text)
    return bool(words) and all(map(language.is_symbol, words))


def is_dictated(heard: Transcription, language: Language) -> bool:
    """Whether it is only digits and letters, of which some, such as "oh", look like hums."""
    return is_symbols(heard.text, language) and heard.confidence >= heard.thresholds.phrase


def interrupts(heard: Transcription, language: Language, *, whole: bool) -> bool:
    """Whether speech over a reply is meant to stop it. Unless `whole`, it is only its start."""
    meant, levels = meant_words(heard.text, language), heard.thresholds
    if is_clear(heard) and language.begins_with_stop_word(heard.text):
        return True
    is_enough = whole or heard.voiced_ms >= _MAX_BACKCHANNEL_MS
    if is_clear(heard) and is_enough and meant and heard.confidence >= levels.unhinted_word:
        return True
    if whole and meant and is_clear(heard) and is_dictated(heard, language):
        return True  # a recogniser is seldom surer of a lone letter or digit
    is_speech = heard.no_speech <= levels.no_speech or len(meant) >= _A_SENTENCE
    if meant and is_speech and heard.voiced_ms >= _MAX_MISHEARD_MS:
        return True
    if heard.confidence < levels.phrase:
        return False
    # "I" or "the" alone is what a noise is written as, but beside a real word it begins a sentence.
    others = {word for word in words_of(heard.text) if not _HUM.fullmatch(word)}
    return len(meant) > 1 or (bool(meant) and len(others) > 1)


def _without(words: list[str], phrases: Sequence[str]) -> list[str]:
    text = f" {'  '.join(words)} "
    for phrase in sorted(phrases, key=len, reverse=True):
        text = text.replace(f" {'  '.join(words_of(phrase))} ", "")
    return text.split()
