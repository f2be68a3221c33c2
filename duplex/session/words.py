"""What a transcript says about the speaker's intent: to interrupt, and to go on."""

import re
from collections.abc import Sequence

from duplex.pipeline.config import Settings, TurnConfig
from duplex.session.language import words_of
from duplex.session.transcription import Transcription

_HUM = re.compile(r"[mh]+|[aeou]+[hm]*|h[aeu]+[hm]*|u+h+u+h*")

# Levels of confidence, as whisper-base gives them.
_SURE = 0.8  # whole sentences come above this, and those cut off in mid-flow below
_UNHINTED = 0.6  # a lone word that the hint lacks is, below this, often a misheard "uh-huh"
_LIKELY = 0.5  # the phrases that it makes of a hum or a cough come below this
_PLAUSIBLE = 0.4  # and real single words above this
_SURELY_SPEECH = 0.07  # on `no_speech`, which is what gives away a cough written down as "no"
# With this many words someone is talking, however badly they are understood.
_A_SENTENCE = 4

_PATIENCE = {"high": 0.5, "medium": 1.0, "low": 2.0}
_ANSWER_MS = 200  # about the gap between two people's turns
_LONGEST_WAIT_MS = 4000  # with the factors above, the limits of OpenAI's `semantic_vad`


def is_clear(heard: Transcription) -> bool:
    """Whether even a single word can be believed."""
    return bool(heard.text) and heard.confidence >= _PLAUSIBLE and heard.no_speech <= _SURELY_SPEECH


def interrupts(heard: Transcription, config: TurnConfig, *, whole: bool) -> bool:
    """Whether speech over a reply is meant to stop it. Unless `whole`, it is only its start."""
    words = words_of(heard.text)
    meant = {word for word in _without(words, config.backchannels) if not _HUM.fullmatch(word)}
    if is_clear(heard) and not set(config.stop_words).isdisjoint(words[:2]):
        return True
    if is_clear(heard) and whole and meant and heard.confidence >= _UNHINTED:
        return True
    return len(meant) >= (2 if heard.confidence >= _LIKELY else _A_SENTENCE)


def patience_ms(
    heard: Transcription, settings: Settings, config: TurnConfig, *, sounds_finished: bool
) -> float:
    """How long a pause after these words must be to end the turn."""
    words, window_ms = words_of(heard.text), settings.silence_ms
    if not words:
        return window_ms
    ending = heard.text.rstrip("\"'”’) ")
    asks = ending.endswith(("?", "？", "؟"))
    closed = asks or (ending.endswith((".", "!", "。", "！")) and not ending.endswith(".."))
    sure = closed and sounds_finished and heard.confidence >= _SURE
    if sure and asks and len(words) > 1:  # "What" is written as a question whatever is to follow
        wait_ms = min(_ANSWER_MS, window_ms)
    elif words[-1] in config.dangling_words or ending.endswith((",", "..", "…", "-")):
        # "I think so." and "Yes, I can." end in such a word too, but are closed with confidence.
        wait_ms = 2 * window_ms if sure else _LONGEST_WAIT_MS
    elif sure:
        wait_ms = window_ms
    else:
        wait_ms = (2 if closed and sounds_finished else 3) * window_ms
    return min(wait_ms, _LONGEST_WAIT_MS) * _PATIENCE[settings.eagerness]


def _without(words: list[str], phrases: Sequence[str]) -> list[str]:
    text = f" {'  '.join(words)} "
    for phrase in sorted(phrases, key=len, reverse=True):
        text = text.replace(f" {'  '.join(words_of(phrase))} ", "")
    return text.split()
