"""Echo is taken out of the input: it is silenced, or subtracted where the caller speaks too."""

import math
from collections import deque
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from duplex.audio.formats import Samples, from_pcm16, to_pcm16
from duplex.session.listening.input_buffer import Frame
from duplex.session.listening.loudspeaker import Loudspeaker
from duplex.stage.payloads import LISTEN_RATE_HZ

# The soft ends of a word, such as those of "stop", may lie under the echo, so this much is spared.
_MARGIN = LISTEN_RATE_HZ // 5
_SUBTRACT_EVERY = LISTEN_RATE_HZ // 20
# Spectra of this hop have the same bins at every rate, so nothing needs resampling.
_HOP_S = 0.08
_HOP = round(_HOP_S * LISTEN_RATE_HZ)
_FITTED_BYTES = 2 * 20 * _HOP
_FITS = 3


class EchoRemover:
    """The `EchoRemover` edits the input buffer, once it is known which frames are only echo."""

    def __init__(self, speaker: Loudspeaker) -> None:
        self._speaker = speaker
        self._spared: deque[Frame] = deque()  # echo that a word may yet follow
        self._spoken_until = self._subtracted_until = -math.inf

    def take(self, frame: Frame, heard: bytearray, played_at: float, *, is_echo: bool) -> None:
        """`heard` is the input as it came, up to the end of `frame`. That echoes `played_at`."""
        buffer = frame.buffer
        while self._spared and self._spared[0].end < frame.start - _MARGIN:
            old = self._spared.popleft()
            if old.start >= buffer.start:
                buffer.overwrite(old.start, bytes(2 * (old.end - old.start)))
        if frame.is_speech and not is_echo:
            self._spoken_until = frame.end
            self._spared.clear()
        if frame.start - self._spoken_until >= _MARGIN:
            if is_echo:
                self._spared.append(frame)
        elif frame.end - self._subtracted_until >= _SUBTRACT_EVERY:
            self._subtracted_until = frame.end
            samples = _subtracted(self._speaker, from_pcm16(heard[-_FITTED_BYTES:]), played_at)
            samples = samples[-(frame.end - max(frame.start - _MARGIN, buffer.start)) :]
            buffer.overwrite(frame.end - len(samples), to_pcm16(samples))


def _subtracted(speaker: Loudspeaker, heard: Samples, until: float) -> Samples:
    """Return `heard`, less all that a filter can make of what was played up to `until`.

    The filter is fitted afresh each time, so a slip of the clock does no lasting harm.
    """
    hops = math.ceil(len(heard) / _HOP)
    size = hops * round(_HOP_S * speaker.format.rate_hz)
    played = _spectra(speaker.read(until - hops * _HOP_S, size), hops)
    spectra = _spectra(np.pad(heard, (hops * _HOP - len(heard), 0)), hops)
    bins = min(spectra.shape[1], played.shape[1])
    mixed, played = spectra[:, :bins], played[:, :bins]
    products, powers = mixed * played.conj(), np.abs(played) ** 2
    weights = np.ones((len(mixed), 1), np.float32)
    for _ in range(_FITS):
        totals = (weights * powers).sum(axis=0)
        gains = (weights * products).sum(axis=0) / (totals + totals.max() / 1e5 + 1e-12)
        left = mixed - gains * played
        # The frames that are explained least are the caller's, and count less in the next fit.
        unexplained = (np.abs(left) ** 2).sum(axis=1, keepdims=True)
        weights = 1 / (unexplained + unexplained.mean() / 4 + 1e-12)
    spectra[:, :bins] = left
    frames = np.fft.irfft(spectra) * _window(2 * _HOP)
    return np.asarray(frames[:-1, _HOP:] + frames[1:, :_HOP], np.float32).ravel()[-len(heard) :]


def _spectra(samples: Samples, hops: int) -> NDArray[np.complexfloating]:
    hop = len(samples) // hops
    frames = sliding_window_view(np.pad(samples, hop), 2 * hop)[::hop]
    return np.fft.rfft(frames * _window(2 * hop))


@cache
def _window(size: int) -> Samples:
    """Applied twice to frames that overlap by half, this window adds up to one."""
    return np.sin(np.pi * np.arange(size, dtype=np.float32) / size)
