"""Whisper can count the digits in a few seconds of speech, so a number is read in pieces."""

from collections.abc import Sequence

import numpy as np

from duplex_stages.asr import hints
from duplex_stages.asr.bursts import split_at_first_pause, split_at_middle_gap, syllables_in_bursts
from duplex_stages.asr.sound_labels import split_labels
from duplex_stages.asr.speech_presence import SpeechPresence
from duplex_stages.asr.spoken_language import ENGLISH
from duplex_stages.asr.whisper import dictation
from duplex_stages.asr.whisper.clips import PIECE_MARGIN, Clip, split_at_pauses
from duplex_stages.asr.whisper.dictation import is_miscounted
from duplex_stages.asr.whisper.model import Decoding, Whisper
from duplex_stages.asr.whisper.repetition import fold

# The hint makes a digit of any sound: with about 0.4 of a hum, and with up to 0.7 of a cough.
_MAX_GUESS_CONFIDENCE, _MIN_CLEAR_CONFIDENCE = 0.45, 0.75


def read_pieces(
    whisper: Whisper, clip: Clip, language: str, presence: SpeechPresence, *, is_number: bool
) -> list[Decoding]:
    """Decode each piece that has speech. What follows the first is taken to be a number."""
    pieces: list[Decoding] = []
    for stretch in split_at_first_pause(clip.samples):
        for samples in filter(presence.has_speech, split_at_pauses(stretch, *dictation.PIECE_S)):
            hint = dictation.HINT if (is_number or pieces) and language == ENGLISH else ""
            parts = _counted(whisper, Clip(np.pad(samples, PIECE_MARGIN), language, hint=hint))
            pieces += filter(_has_words, parts)
    return pieces


def _has_words(piece: Decoding) -> bool:
    is_guess = piece.confidence < _MAX_GUESS_CONFIDENCE and piece.text.isdigit()
    return bool(split_labels(piece.text)[0]) and not (piece.is_invented or is_guess)


def _counted(whisper: Whisper, clip: Clip) -> list[Decoding]:
    """Decode a piece, and halve it until its digits are clear and as many as were said."""
    piece, bursts = _piece(whisper, clip), syllables_in_bursts(clip.samples)
    if piece.language != ENGLISH:
        return [piece]
    is_unclear = bool(dictation.digits(piece.text)) and not are_clear([piece])
    if not (clip.hint and len(bursts) > 1 and (is_unclear or is_miscounted(piece.text, bursts))):
        return [piece._replace(text=dictation.recounted(piece.text, bursts))]
    halves = (clip._replace(samples=each) for each in split_at_middle_gap(clip.samples))
    parts = [part for half in halves for part in _counted(whisper, half)]
    return parts if are_clear(parts) else [piece]


def are_clear(pieces: Sequence[Decoding]) -> bool:
    return all(each.confidence >= _MIN_CLEAR_CONFIDENCE for each in pieces)


def _piece(whisper: Whisper, clip: Clip) -> Decoding:
    [decoding] = whisper.decode([clip])
    is_lost = decoding.ran_on and not dictation.has_long_run(decoding.text)
    if clip.hint and (is_lost or hints.may_echo(decoding.text, clip.hint)):
        decoding = whisper.decode_again(clip._replace(hint=""), decoding, decoding.window_s)
    text = decoding.text
    if decoding.ran_on:
        text = dictation.cut_to_length(fold(text), clip.seconds)
    if clip.hint and dictation.is_only_digits(text):
        text = dictation.figures(text)
    return decoding._replace(text=text)
