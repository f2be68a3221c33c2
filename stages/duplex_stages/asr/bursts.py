"""A burst is a stretch of speech between gaps. Its syllables are counted from loudness alone."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from duplex.audio.formats import Samples
from duplex_stages.mel import HOP, log_levels

_BANDS, _VOWEL_BANDS = 40, slice(3, 24)  # about 250 to 2,300 Hz, which leaves out hum and hiss
_SMOOTHING_FRAMES = 5  # a frame is 10 ms
_GAP_DB = 25  # a gap between words is this far under the loudest vowel
_MIN_FRAMES = 10  # a shorter gap is a consonant, and a shorter burst is a click
_PAUSE_FRAMES = 35
_SYLLABLE_DIP_DB = 4


def syllables_in_bursts(samples: Samples) -> list[int]:
    """Return the number of syllables in each burst."""
    levels_db, bursts = _bursts(samples)
    return [_peaks(levels_db[burst]) for burst in bursts]


def after_last_gap(samples: Samples) -> Samples | None:
    """Return what follows the last gap between two bursts, if there is one."""
    _, bursts = _bursts(samples)
    return samples[bursts[-2][-1] * HOP :] if len(bursts) > 1 else None


def split_at_first_pause(samples: Samples) -> list[Samples]:
    """Cut speech in two in the middle of its first long gap, if it has one."""
    return np.split(samples, _cuts(samples, _PAUSE_FRAMES)[:1])


def split_at_middle_gap(samples: Samples) -> list[Samples]:
    """Cut speech in two with half of its bursts on each side, if it has more than one."""
    cuts = _cuts(samples, 0)
    return np.split(samples, cuts[len(cuts) // 2 :][:1])


def _cuts(samples: Samples, min_frames: int) -> list[int]:
    """Return the sample in the middle of each gap that is longer than this."""
    gaps = ((before[-1], after[0]) for before, after in pairwise(_bursts(samples)[1]))
    return [(start + end) // 2 * HOP for start, end in gaps if end - start > min_frames]


def _bursts(samples: Samples) -> tuple[Samples, list[NDArray[np.intp]]]:
    """Return the level of each frame, and the loud frames of each burst."""
    power = (10 ** log_levels(samples, _BANDS)[:, _VOWEL_BANDS]).sum(axis=1)
    levels_db = 10 * np.log10(np.convolve(power, np.ones(_SMOOTHING_FRAMES), "same"))
    loud = np.flatnonzero(levels_db > levels_db.max() - _GAP_DB)
    bursts = np.split(loud, np.flatnonzero(np.diff(loud) > _MIN_FRAMES) + 1)
    return levels_db, [burst for burst in bursts if len(burst) >= _MIN_FRAMES]


def _peaks(levels_db: Samples) -> int:
    """Count the peaks that have a clear dip between them."""
    before, after = np.maximum.accumulate(levels_db), np.maximum.accumulate(levels_db[::-1])[::-1]
    in_dip = np.minimum(before, after) - levels_db > _SYLLABLE_DIP_DB
    return 1 + int(np.count_nonzero(np.diff(in_dip))) // 2
