"""The resampler works on a stream, and holds back only about a millisecond.

Libraries that filter by FFT work in blocks: soxr holds back up to 37 ms from 24 kHz and 115 ms from
8 kHz, which would be added to every turn decision. This is a direct polyphase filter instead.
"""

import math
from functools import lru_cache

import numpy as np

from duplex.audio.formats import Samples

_ZERO_CROSSINGS = 20  # on each side; with the window below, flat to 80% of the lower Nyquist rate
_CUTOFF = 0.92
_KAISER_BETA = 8.0  # aliases are 80 dB down
_PER_PHASE = 32  # with fewer outputs for each filter, it is quicker to gather them all


@lru_cache(maxsize=16)
def _filters(up: int, down: int) -> Samples:
    """One low-pass filter for each place an output can fall between two inputs: [up, taps]."""
    cutoff = _CUTOFF * min(1, up / down)
    half = math.ceil(_ZERO_CROSSINGS / cutoff)
    distance = np.arange(1 - half, half + 1) - np.arange(up)[:, None] / up
    taps = np.sinc(cutoff * distance) * np.i0(_KAISER_BETA * np.sqrt(1 - (distance / half) ** 2))
    filters: Samples = (taps / taps.sum(axis=1, keepdims=True)).astype(np.float32)
    return filters


class Resampler:
    """A `Resampler` gives the same samples however its input is cut up."""

    _held: Samples
    _next: int  # where the next output falls in `_held`, in 1/up of an input sample

    def __init__(self, from_hz: int, to_hz: int) -> None:
        common = math.gcd(from_hz, to_hz)
        self._up, self._down = to_hz // common, from_hz // common
        self._filters = _filters(self._up, self._down)
        self._taps = self._filters.shape[1]
        self._restart()

    def push(self, samples: Samples) -> Samples:
        if self._up == self._down:
            return samples
        held = np.concatenate((self._held, samples))
        span = (len(held) - self._taps + 1) * self._up
        places = range(self._next, span, self._down)
        out = np.empty(len(places), np.float32)
        # What `sliding_window_view` gives, without the checks that cost more than the filtering.
        shape = max(0, len(held) - self._taps + 1), self._taps
        windows: Samples = np.ndarray(shape, held.dtype, held.data, strides=held.strides * 2)
        if len(places) >= _PER_PHASE * self._up:
            # Each filter reads evenly spaced windows, in place.
            for first in range(self._up):
                start, phase = divmod(self._next + first * self._down, self._up)
                np.vecdot(
                    windows[start :: self._down], self._filters[phase], out=out[first :: self._up]
                )
        else:
            starts, phases = np.divmod(np.arange(self._next, span, self._down), self._up)
            np.vecdot(windows[starts], self._filters[phases], out=out)
        used, self._next = divmod(self._next + len(places) * self._down, self._up)
        self._held = held[used:]
        return out

    def flush(self) -> Samples:
        """Return what is held back, and start a new stream."""
        if self._up == self._down:
            return np.empty(0, np.float32)
        rest = self.push(np.zeros(self._taps // 2, np.float32))
        self._restart()
        return rest

    def _restart(self) -> None:
        self._held = np.zeros(self._taps // 2 - 1, np.float32)
        self._next = 0


def resample(samples: Samples, from_hz: int, to_hz: int) -> Samples:
    resampler = Resampler(from_hz, to_hz)
    return np.concatenate((resampler.push(samples), resampler.flush()))
