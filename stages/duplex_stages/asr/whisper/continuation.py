"""Alone, "U" is written as "You" and "I" as "Bye", so a letter is read after those before it."""

import numpy as np

from duplex.stage.payloads import Transcript
from duplex_stages.asr.whisper import dictation
from duplex_stages.asr.whisper.clips import Clip
from duplex_stages.asr.whisper.model import Whisper


def next_symbol(whisper: Whisper, clip: Clip, alone: Transcript) -> Transcript | None:
    """Return the clip as one more letter or digit of a dictation, if it is clearly that.

    `alone` is its transcript without the earlier speech.
    """
    levels = whisper.config.profile.thresholds
    if not (clip.earlier and clip.is_final and (kind := dictation.last_symbol(clip.earlier.text))):
        return None
    written = dictation.last_symbol(alone.text)
    if dictation.units(alone.text) > (1 if written else 2):  # "C" can be written as "See you"
        return None
    if written == kind and alone.confidence >= levels.unhinted_word:
        return None
    joined = Clip(np.concatenate([clip.earlier.samples, clip.samples]), clip.expected_language)
    decoding = whisper.decode_after(joined, clip.earlier.text)
    text = decoding.text.lstrip(" .,-")
    if kind == "letter" and text.lower().rstrip(".,?!") == "oh":
        text = "O."  # as a digit, it would make the next letter pass for one too
    # A hum after a number could pass for "M", so a letter must follow a letter.
    is_symbol = dictation.units(text) == 1 and dictation.last_symbol(text) == kind
    if not (is_symbol and decoding.confidence >= levels.phrase):
        return None
    return Transcript(text, decoding.confidence, decoding.no_speech, decoding.language, levels)
