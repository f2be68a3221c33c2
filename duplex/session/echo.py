"""Telling the agent's own voice, come back through the caller's microphone, from the caller's."""

import numpy as np
from numpy.typing import NDArray

from duplex.audio.formats import AudioFormat, Samples, from_pcm16
from duplex.audio.resample import resample
from duplex.pipeline.payloads import LISTEN_RATE_HZ
from duplex.session.frame import Frame
from duplex.session.language import words_of

_MEMORY_S = 2
_LONGEST_DELAY_S = 0.6
_FRAME_S = 0.032
# A quarter of a second of other speech matches ours at 0.2, or up to 0.55 in the same voice.
# Echo in a room does at 0.7 and more.
_SAME_WAVEFORM = 0.65
# Someone who repeats the agent's words is about as loud as it is. Its echo is not.
_QUIETER = 0.35
_MARGIN = 2.0
_FFT_STEP = 8192  # its multiples have only small factors


class Echo:
    """Once one sound has been found to be echo, its level is known and the rest is masked."""

    def __init__(self) -> None:
        self._format = AudioFormat()
        self._sent = bytearray()
        self._peak: float | None = None
        self._said = ""
        self._audible_until = 0.0
        self._gain = 0.0
        self._met_lately = False

    def begin_reply(self, audio_format: AudioFormat) -> None:
        if not self._met_lately:  # the caller has put on headphones
            self._gain = 0.0
        self._format, self._sent, self._met_lately = audio_format, bytearray(), False

    def note_sent(self, audio: bytes, text: str, played_by: float) -> None:
        self._sent += audio
        self._peak = None
        del self._sent[: -_MEMORY_S * self._format.rate_hz * self._format.sample_bytes]
        self._said = (self._said + text)[-100:]
        self._audible_until = played_by + _LONGEST_DELAY_S

    def note_paused(self, paused: bool, now: float) -> None:
        """The client has been told to stop its player, or to start it again."""

    def is_possible(self, now: float) -> bool:
        return bool(self._sent) and now < self._audible_until

    def masks(self, frame: Frame, now: float) -> bool:
        """Whether a frame is no louder than the known echo could be."""
        if frame.is_taken or not (frame.is_speech and self._gain and self.is_possible(now)):
            return False
        pcm = frame.pcm
        if self._peak is None:
            self._peak = _peak_level(self._format.decode(bytes(self._sent)), self._format.rate_hz)
        masked = _peak_level(from_pcm16(pcm), LISTEN_RATE_HZ) < _MARGIN * self._gain * self._peak
        self._met_lately |= masked
        return masked

    def explains(self, pcm: bytes, text: str = "") -> bool:
        """Whether a sound is echo: by its waveform, or if a speaker has bent that, by its words."""
        ours = resample(
            self._format.decode(bytes(self._sent)), self._format.rate_hz, LISTEN_RATE_HZ
        )
        heard = from_pcm16(pcm)
        if not (ours.any() and heard.any()):
            return False
        likeness, gain = _best_match(heard, ours)
        words, said = words_of(text), " ".join(words_of(self._said))
        quotes_us = len(set(words)) > 1 and f" {' '.join(words)} " in f" {said} "
        if likeness < _SAME_WAVEFORM and not (quotes_us and gain < _QUIETER):
            return False
        self._gain, self._met_lately = max(self._gain, gain), True
        return True


def _peak_level(samples: Samples, rate_hz: int) -> float:
    size = min(len(samples), int(_FRAME_S * rate_hz))
    frames = samples[: len(samples) // size * size].reshape(-1, size)
    return float(np.sqrt(np.square(frames).mean(axis=1).max()))


def _best_match(heard: Samples, ours: Samples) -> tuple[float, float]:
    """The highest normalised correlation at any delay, and how much louder `heard` is there.

    Slopes are compared, not samples: a voice's lowest harmonics match any other's at its pitch.
    """
    size = len(heard)
    padded = np.pad(ours.astype(float), size)
    our_slopes, slopes = np.diff(padded, prepend=0), np.diff(heard, prepend=0)
    points = -(-len(padded) // _FFT_STEP) * _FFT_STEP
    spectrum = np.fft.rfft(our_slopes, points) * np.fft.rfft(slopes, points).conj()
    energies = _window_energies(our_slopes, size)
    products = np.fft.irfft(spectrum, points)[1 : 1 + len(energies)]
    likeness = np.abs(products) / np.sqrt(energies * np.square(slopes).sum())
    best = likeness.argmax()
    gain = np.sqrt(np.square(heard).sum() / _window_energies(padded, size)[best])
    return float(likeness[best]), float(gain)


def _window_energies(signal: NDArray[np.floating], size: int) -> NDArray[np.floating]:
    """Near-silence would match anything by chance, so it counts for a hundredth of the loudest."""
    running = np.cumsum(np.square(signal))
    energies = running[size:] - running[:-size]
    return np.asarray(np.maximum(energies, energies.max() / 100))
