"""A voice is known by its level and pitch, which each frame has, and by its timbre."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from duplex.audio.formats import Samples
from duplex.stage.payloads import LISTEN_RATE_HZ

MEMORY_FRAMES = 64
_MAX_UNMEASURED_FRAMES = 16  # more at once are no cheaper, and would hold up the end of a turn
_LOUDEST_FRAMES = 4
_MIN_PERIODICITY = 0.4
_MAX_GLIDE_OCTAVES = 0.12
_PITCH_LAGS = slice(LISTEN_RATE_HZ // 400, LISTEN_RATE_HZ // 70)
# A frame's timbre is its mel cepstrum, taken below the top of a phone line's band.
_FFT_SIZE = 512
_BANDS, _MIN_HZ, _MAX_HZ = 40, 60, 3800
# Frames and bands that are further than this below the loudest would show the line's noise.
_FRAME_RANGE_DB, _BAND_RANGE_DB = 20, 40
# Two phrases have only some sounds in common, so this share of their frames is compared.
_CLOSEST_SHARE = 0.1
_DISTANCE_PER_OCTAVE = 5


class Talker:
    """A `Talker` holds the latest frames of one voice. Vowels are known by their steady pitch.

    Pitch is measured only when it is asked for, since many frames at once cost far less for each.
    """

    def __init__(self) -> None:
        self.frames: deque[Samples] = deque(maxlen=MEMORY_FRAMES)
        self.levels_db: deque[float] = deque(maxlen=MEMORY_FRAMES)
        self._unmeasured: list[tuple[Samples, float, bool]] = []
        self._vowels_db: deque[float] = deque(maxlen=MEMORY_FRAMES)
        self._pitches: deque[float] = deque(maxlen=MEMORY_FRAMES)
        self._last_pitch = math.nan
        self.is_empty = True

    @property
    def level_db(self) -> float:
        return loudest(self.levels_db)

    @property
    def vowels_db(self) -> Collection[float]:
        self._measure()
        return self._vowels_db

    @property
    def pitch(self) -> float:
        """The median pitch of the vowels is NaN until there are a few."""
        self._measure()
        is_known = len(self._pitches) >= _LOUDEST_FRAMES
        return statistics.median(self._pitches) if is_known else math.nan

    @property
    def loud_frames(self) -> list[Samples]:
        min_db = self.level_db - _FRAME_RANGE_DB
        return [each for each, db in zip(self.frames, self.levels_db, strict=True) if db > min_db]

    def add(self, samples: Samples, level_db: float, *, is_sure: bool = True) -> None:
        """Take in a frame. Its level counts only if the detector is sure that it is speech."""
        self.is_empty = False
        if is_sure:
            self.levels_db.append(level_db)
            self.frames.append(samples)
        self._unmeasured.append((samples, level_db, is_sure))
        if len(self._unmeasured) == _MAX_UNMEASURED_FRAMES:
            self._measure()

    def _measure(self) -> None:
        frames, self._unmeasured = self._unmeasured, []
        pitches = pitches_of([samples for samples, _, _ in frames])
        for pitch, (_, level_db, is_sure) in zip(pitches, frames, strict=True):
            glide = abs((pitch - self._last_pitch + 0.5) % 1 - 0.5)  # the octave may be misjudged
            self._last_pitch = pitch
            if glide < _MAX_GLIDE_OCTAVES:
                self._pitches.append(pitch)
                if is_sure:
                    self._vowels_db.append(level_db)


class Voice:
    """A `Voice` is what is remembered of the caller's latest turns, whatever their level."""

    def __init__(self) -> None:
        self._pitch = math.nan
        self._frames: deque[Samples] = deque(maxlen=MEMORY_FRAMES)
        self._timbres: Samples | None = None  # most calls have no faint speech to compare

    def learn(self, talker: Talker) -> None:
        if not math.isnan(talker.pitch):
            self._pitch = talker.pitch
        self._frames.extend(talker.frames)  # the loud frames alone may be all of a cough
        self._timbres = None

    def distance(self, talker: Talker) -> float:
        """Return how unlike this voice a talker is. What is not known of either adds nothing."""
        if self._timbres is None:
            self._timbres = _timbres_of(self._frames)
        known, heard = self._timbres, _timbres_of(talker.loud_frames)
        if not (len(known) and len(heard)):
            return 0.0
        squares = np.square(known[:, None] - heard).mean(axis=2)
        nearest = np.sort(np.concatenate([squares.min(axis=0), squares.min(axis=1)]))
        octaves = float(np.nan_to_num(abs(talker.pitch - self._pitch)))
        closest = nearest[int(_CLOSEST_SHARE * len(nearest))]
        return math.sqrt(closest) + _DISTANCE_PER_OCTAVE * octaves


def loudest(levels_db: Collection[float]) -> float:
    """Return the level that several frames reach, the median of only a few, or -inf for none."""
    rank = min(_LOUDEST_FRAMES, (len(levels_db) + 1) // 2)
    return sorted(levels_db)[-rank] if rank else -math.inf


def level_of(samples: Samples) -> float:
    return 10 * math.log10(float(samples.dot(samples)) / len(samples) + 1e-10)


def pitches_of(frames: Sequence[Samples]) -> Iterator[float]:
    """Yield each frame's period on a scale of octaves, or NaN if it has none."""
    for length, alike in itertools.groupby(frames, len):
        rows, size = np.array([*alike]), max(2 * length, 2 * _PITCH_LAGS.stop)
        spectra = np.fft.rfft(rows - rows.mean(axis=1, keepdims=True), size)
        likenesses = np.fft.irfft(np.abs(spectra) ** 2)
        lags = _PITCH_LAGS.start + likenesses[:, _PITCH_LAGS].argmax(axis=1)
        for likeness, lag in zip(likenesses, lags.tolist(), strict=True):
            is_peak = likeness[lag] > max(likeness[lag - 1], _MIN_PERIODICITY * likeness[0])
            yield math.log2(lag) if is_peak else math.nan


def _timbres_of(frames: Collection[Samples]) -> Samples:
    """Return an array of (frames, coefficients)."""
    rows = np.zeros((len(frames), _FFT_SIZE), np.float32)
    for row, samples in zip(rows, frames, strict=True):
        row[: len(samples)] = samples[:_FFT_SIZE]
    window, bands, cosines = _cepstrum_tables()
    # A matrix product of this size would wake BLAS's threads.
    power = np.einsum("fk,bk->fb", np.abs(np.fft.rfft(rows * window)) ** 2, bands)
    floor = power.max(axis=1, keepdims=True) / 10 ** (_BAND_RANGE_DB / 10) + 1e-20
    return np.asarray(10 * np.log10(power + floor) @ cosines, np.float32)


@cache
def _cepstrum_tables() -> tuple[NDArray[np.float64], ...]:
    """Return a window, mel bands and cosines. The last drop the level and stress fine detail."""
    edges_hz = np.geomspace(_MIN_HZ + 700, _MAX_HZ + 700, _BANDS + 2) - 700
    bins_hz = np.fft.rfftfreq(_FFT_SIZE, 1 / LISTEN_RATE_HZ)
    bands = [np.interp(bins_hz, edges_hz[at : at + 3], (0, 1, 0)) for at in range(_BANDS)]
    orders = np.arange(1, _BANDS)
    cosines = np.cos(np.pi * np.outer(np.arange(_BANDS) + 0.5, orders) / _BANDS)
    return np.hanning(_FFT_SIZE), np.array(bands), cosines * np.sqrt(2 * orders / _BANDS)
