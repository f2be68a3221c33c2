"""Many endpoints write words for a cough and report no doubt of them, so the audio is checked."""

import re

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from duplex.audio.formats import Samples
from duplex.stage.payloads import LISTEN_RATE_HZ
from duplex_stages.asr.bursts import syllables_in_bursts
from duplex_stages.asr.speech_presence import SpeechPresence

_SURE_SPEECH = 0.85  # nearly every spoken word reaches this, but only half of whispered ones
_SURE_DESPITE_DOUBT = 0.96  # it takes this much to overrule an endpoint that heard no speech
_MAX_SOUND = 3 * LISTEN_RATE_HZ  # anything longer may be a sentence in loud noise
_MIN_FIT_BURSTS = 3
_MAX_RISE_DB = 35  # in 20 ms
_LOUD_DB = 12  # the body of a sound is within this of its peak
_WINDOW = np.hanning(LISTEN_RATE_HZ // 25)
_HOP = LISTEN_RATE_HZ // 100
_PHONE_BAND = slice(200 // 25, 3400 // 25)  # the window's bins are 25 Hz apart
_STOCK_PHRASES = re.compile(
    r"(?:\W*(?:thank you|thanks|you|bye|ahem|coughs?)\b)+\W*", re.IGNORECASE
)
# Whisper learned to write these where a video ends in silence.
_CREDITS = re.compile(
    r"\W*(?:thank(?:s| you)(?: \w+ much)? for watching\W*$|(?:subtitles|captions) by\b)"
    r"|.*\bamara\.org",
    re.IGNORECASE,
)


def is_invented(text: str, samples: Samples, presence: SpeechPresence, *, is_doubted: bool) -> bool:
    """Whether the audio has no speech, or has doubtful speech and two signs of being a noise.

    A whisper or a word in a bare room is as doubtful as a cough, and may show any one sign.
    The text `is_doubted` if the endpoint itself says that there was probably no speech.
    """
    if len(samples) > _MAX_SOUND:
        return not presence.has_speech(samples)
    if _CREDITS.match(text):
        return True
    if presence.has_speech(samples, _SURE_DESPITE_DOUBT if is_doubted else _SURE_SPEECH):
        return False
    if not presence.has_speech(samples):
        return True
    signs = (
        is_doubted,
        _steepest_rise_db(samples) > _MAX_RISE_DB,
        sum(syllables_in_bursts(samples)) >= _MIN_FIT_BURSTS,
        _STOCK_PHRASES.fullmatch(text) is not None,
    )
    return sum(signs) >= 2


def _steepest_rise_db(samples: Samples) -> float:
    padded = np.pad(samples, (0, 2 * len(_WINDOW)))
    frames = sliding_window_view(padded, len(_WINDOW))[::_HOP] * _WINDOW
    power = np.abs(np.fft.rfft(frames)[:, _PHONE_BAND]) ** 2
    levels_db = 10 * np.log10(power.sum(axis=1) + 1e-12)
    is_loud = levels_db[2:] > levels_db.max() - _LOUD_DB
    return float((levels_db[2:] - levels_db[:-2])[is_loud].max(initial=0))
