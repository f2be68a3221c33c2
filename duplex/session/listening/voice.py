"""A voice is known by its timbre, which does not change with its level."""

from collections import deque
from collections.abc import Collection, Iterable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from duplex.audio.formats import Samples
from duplex.stage.payloads import LISTEN_RATE_HZ

_MEMORY_FRAMES = 96
# A frame's timbre is its mel cepstrum, taken below the top of a phone line's band.
_FFT_SIZE = 512
_BANDS, _COEFFICIENTS, _MAX_HZ = 40, 24, 3800
_BAND_RANGE_DB = 40  # a band further than this below the loudest would show the line's noise
# Two phrases have only some sounds in common, so this share of their frames is compared.
_CLOSEST_SHARE = 0.1


class Voice:
    """A `Voice` is what is remembered of the caller's latest turns."""

    def __init__(self, frames: Iterable[Samples] = ()) -> None:
        self._frames = deque(frames, _MEMORY_FRAMES)
        self._timbres: Samples | None = None  # most calls have no faint speech to compare

    def learn(self, frames: Iterable[Samples]) -> None:
        self._frames.extend(frames)
        self._timbres = None

    def including(self, frames: Iterable[Samples]) -> "Voice":
        """Return a copy that also knows these frames."""
        return Voice([*self._frames, *frames])

    def distance(self, frames: Collection[Samples]) -> float:
        """Return how unlike this voice some speech is, or 0 if nothing is known of either.

        This adds two cosine distances: that of the mean timbres, and that of the closest frames.
        Two turns of one caller are typically 0.35 apart, and those of two people 0.85.
        """
        if not (self._frames and frames):
            return 0.0
        if self._timbres is None:
            self._timbres = _timbres_of(self._frames)
        known, heard = self._timbres, _timbres_of(frames)
        apart = 1 - np.vecdot(known[:, None], heard)
        closest = np.quantile([*apart.min(axis=0), *apart.min(axis=1)], _CLOSEST_SHARE)
        return float(closest + 1 - _unit(known.mean(axis=0)) @ _unit(heard.mean(axis=0)))


def _timbres_of(frames: Collection[Samples]) -> Samples:
    """Return a unit vector for each frame."""
    rows = np.zeros((len(frames), _FFT_SIZE), np.float32)
    for row, samples in zip(rows, frames, strict=True):
        row[: len(samples)] = samples[:_FFT_SIZE]
    window, bands, cosines = _cepstrum_tables()
    # A matrix product of this size would wake BLAS's threads.
    power = np.einsum("fk,bk->fb", np.abs(np.fft.rfft(rows * window)) ** 2, bands)
    floor = power.max(axis=1, keepdims=True) / 10 ** (_BAND_RANGE_DB / 10) + 1e-20
    return _unit(np.log(power + floor) @ cosines)


def _unit(vectors: Samples) -> Samples:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-9))


@cache
def _cepstrum_tables() -> tuple[NDArray[np.float64], ...]:
    """Return a window, mel bands and cosines. The last drop the level and stress fine detail."""
    edges_hz = np.geomspace(700, _MAX_HZ + 700, _BANDS + 2) - 700
    bins_hz = np.fft.rfftfreq(_FFT_SIZE, 1 / LISTEN_RATE_HZ)
    bands = [np.interp(bins_hz, edges_hz[at : at + 3], (0, 1, 0)) for at in range(_BANDS)]
    orders = np.arange(1, _COEFFICIENTS)
    cosines = np.cos(np.pi * np.outer(np.arange(_BANDS) + 0.5, orders) / _BANDS)
    return np.hanning(_FFT_SIZE), np.array(bands), cosines * np.sqrt(orders)
