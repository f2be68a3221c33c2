"""Short sounds and broken-off sentences, most of them cut from synthesised speech."""

import numpy as np

from duplex.audio.formats import audible_span, from_pcm16
from duplex.audio.resample import resample
from tests.support import speech
from tests.support.caller import RATE_HZ

# Piper garbles a word that stands alone, so short sounds are cut from the start of a sentence.
_AFTER = ("please do not go on with that.", "that is not what I asked about.", "I have a question.")
STOPS = tuple(f"{word}, | {rest}" for word in ("Stop", "No", "Wait") for rest in _AFTER)


def trimmed(samples):
    return samples[audible_span(samples)]


def parts(text, voice, speed=1.0):
    """The audio before and after the bar in `text`, which is spoken as one sentence."""
    piper = speech.voice(voice)
    words = [f" {word}" for word in text.replace("|", "").split()]
    spoken = piper.voice(piper.plan(words, speed, np.random.default_rng(1)), max_s=1e3)
    samples, cut = from_pcm16(spoken.pcm), spoken.words[len(text.split("|")[0].split()) - 1].end
    if ", |" in text:  # in the comma's pause
        reach = spoken.rate_hz // 12
        level = np.convolve(np.abs(samples[cut - reach : cut + reach]), np.ones(400), "valid")
        cut += level.argmin() + 200 - reach
    samples[cut - 200 : cut] *= np.linspace(1, 0, len(samples[cut - 200 : cut]))
    return [resample(part, spoken.rate_hz, RATE_HZ) for part in np.split(samples, [cut])]


def hum(pitch_hz, seconds):
    """The buzz of the mains at 16 kHz, with a mean power of 1."""
    time = np.arange(seconds * 16000) / 16000
    samples = sum(np.sin(2 * np.pi * pitch_hz * k * time) / k for k in range(1, 12))
    return (samples / samples.std()).astype(np.float32)
