"""Speech is followed frame by frame: how loud it is, and whether it has vowels."""

import itertools
import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from duplex.audio.formats import Samples
from duplex.stage.payloads import LISTEN_RATE_HZ

MEMORY_FRAMES = 64
_MAX_UNMEASURED_FRAMES = 16  # more at once are no cheaper, and would hold up the end of a turn
_LOUDEST_FRAMES = 4
_FRAME_RANGE_DB = 15  # fainter frames would show the line's noise
_MIN_PERIODICITY = 0.4
_MAX_GLIDE_OCTAVES = 0.12
_PITCH_LAGS = slice(LISTEN_RATE_HZ // 400, LISTEN_RATE_HZ // 70)


class Talker:
    """A `Talker` holds the latest frames of one voice. Vowels are known by their steady pitch.

    Pitch is measured only when it is asked for, since many frames at once cost far less for each.
    """

    def __init__(self) -> None:
        self.frames: deque[Samples] = deque(maxlen=MEMORY_FRAMES)
        self.levels_db: deque[float] = deque(maxlen=MEMORY_FRAMES)
        self._unmeasured: list[tuple[Samples, float, bool]] = []
        self._vowels_db: deque[float] = deque(maxlen=MEMORY_FRAMES)
        self._last_pitch = math.nan
        self.is_empty = True

    @property
    def level_db(self) -> float:
        return loudest(self.levels_db)

    @property
    def seconds(self) -> float:
        return sum(map(len, self.frames)) / LISTEN_RATE_HZ

    @property
    def vowels_db(self) -> Collection[float]:
        self._measure()
        return self._vowels_db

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
            if is_sure and glide < _MAX_GLIDE_OCTAVES:
                self._vowels_db.append(level_db)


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
