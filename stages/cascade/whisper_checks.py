"""This module checks what Whisper wrote for loops, inventions and a hint read back."""

from duplex.pipeline.payloads import Transcript
from stages.cascade import hints
from stages.cascade.clips import Clip
from stages.cascade.repetition import fold, repeats
from stages.cascade.sound_labels import split_labels
from stages.cascade.whisper import Decoding, Whisper
from stages.cascade.whisper_config import FULL_WINDOW_S

_MAX_SHORT_S = 2  # this holds a word or two, so a loop in it is not the speaker's


def checked(whisper: Whisper, clip: Clip, decoding: Decoding) -> Transcript:
    """Return the transcript of a decoding. A doubtful one may be decoded again."""
    discarded = []
    if not (clip.glance or decoding.is_invented):
        if unhinted := _without_hint(whisper, clip, decoding):
            discarded.append(decoding.text)
            clip, decoding = clip._replace(hint=""), unhinted
        if not clip.partial:
            decoding = _without_loop(whisper, clip, decoding)
    text = decoding.text
    if decoding.is_invented:
        discarded.append(text)
        text = ""
    elif decoding.ran_on and not clip.glance and (text := fold(text)) != decoding.text:
        discarded.append(decoding.text)
    text, labels = split_labels(text)
    return Transcript(
        text,
        decoding.confidence,
        decoding.no_speech,
        language=decoding.language if text else None,
        thresholds=whisper.config.profile.thresholds,
        discarded=" ".join(filter(None, [*discarded, labels])),
    )


def _without_hint(whisper: Whisper, clip: Clip, hinted: Decoding) -> Decoding | None:
    """Return a decoding with no hint, if the words came from the hint and not from the sound."""
    is_sure = hinted.confidence >= whisper.config.profile.thresholds.word
    is_quoted = hints.is_from(hinted.text, clip.hint) or hints.may_echo(hinted.text, clip.hint)
    if not clip.hint or (is_sure and not is_quoted and not hinted.ran_on):
        return None
    unhinted = whisper.decode_again(clip._replace(hint=""), hinted, hinted.window_s)
    if hints.agree(fold(hinted.text), fold(unhinted.text)):
        return None
    # A hint is there to put a misheard word right, as "no" for "now".
    is_one_word = len(set(hinted.text.lower().split())) == 1
    is_word_heard = bool(split_labels(unhinted.text)[0]) and not unhinted.is_invented
    return None if is_word_heard and is_sure and is_one_word else unhinted


def _without_loop(whisper: Whisper, clip: Clip, decoding: Decoding) -> Decoding:
    """A short window can make Whisper repeat itself. A longer one tells if the speaker did."""
    if decoding.ran_on and clip.seconds < _MAX_SHORT_S and len(fold(decoding.text).split()) <= 2:
        return decoding
    for window_s in (min(2 * decoding.window_s, FULL_WINDOW_S), FULL_WINDOW_S):
        is_doubtful = decoding.ran_on or repeats(decoding.text)
        if is_doubtful and not decoding.is_invented and window_s > decoding.window_s:
            earlier, decoding = decoding, whisper.decode_again(clip, decoding, window_s)
            if decoding.text == earlier.text and not decoding.ran_on:
                break
    return decoding
