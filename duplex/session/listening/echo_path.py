"""The echo path is the delay and the loss between the loudspeaker and the microphone."""

from functools import cache

import numpy as np
import numpy.fft
import numpy.ma  # numpy loads these at their first use, which would hold up every call
from numpy.typing import NDArray

from duplex.audio.formats import Samples
from duplex.session.listening.loudspeaker import Loudspeaker
from duplex.stage.payloads import LISTEN_RATE_HZ

Powers = NDArray[np.float64]

MAX_DELAY_S = 1.7
MAX_COMPARED_S = 0.768
_MIN_DELAY_S = -0.09  # a player can be a little ahead of our account of it
_SEARCH_S = 2.56  # the three above together, and a whole number of samples at every rate
_SEARCH_RATE_HZ = 8000
_PHONE_BAND = slice(round(300 * _SEARCH_S), round(3400 * _SEARCH_S))
_WHITENING_BINS = 96

FRAME_S = 0.032
_BANDS = 28  # of 125 Hz each, from 125 Hz
_BAND_BINS = 4
# A room's reverberation falls by at least this factor in a frame: 60 dB in 0.65 s.
_DECAY = 0.5
_TAIL_FRAMES = 10
# A frame is not only echo if this share of it is over so many times the power expected.
_MARGIN = 6.0
_MIN_EXCESS = 0.3
_MAX_GAIN = 4.0
_LEARNING_RATE = 0.08
_PEAK_DECAY = 0.98
_MIN_NOISE = 1e-8  # about -73 dBFS
_NOISE_RISE = 1.05  # in a frame


class EchoPath:
    """An `EchoPath` predicts the echo's power in each band, from what was played before."""

    def __init__(self, delay_s: float, heard: Powers, played: Powers) -> None:
        """Begin with one gain for all bands, from some frames of echo."""
        self.delay_s = delay_s
        self._gains = np.full(_BANDS, min(float(heard.sum() / played.sum()), _MAX_GAIN))
        self._peaks = np.full(_BANDS, played.max() / 10)
        powers = heard.sum(axis=1)
        self._noise = max(_MIN_NOISE, min(float(powers.min()), float(powers.max()) / 300))

    def covers(self, heard: Powers, played: Powers) -> NDArray[np.bool_]:
        """Return, for each frame, whether the echo and the line's noise account for it."""
        expected = played * self._gains
        excess = np.maximum(heard - _MARGIN * expected, 0).sum(axis=-1)
        return np.asarray(excess < _MIN_EXCESS * heard.sum(axis=-1) + _MARGIN * self._noise)

    def growth(self, heard: Powers, played: Powers) -> float:
        """Return how much louder the echo has become. A quantile leaves out the caller's bands."""
        expected = played * self._gains
        loud = expected >= expected.max() / 100
        return max(1.0, float(np.quantile(heard[loud] / expected[loud], 0.6)))

    def learn(self, heard: Powers, played: Powers) -> None:
        """Refine each band's gain from a frame of echo, as far as that band was played in it."""
        if (played * self._gains).sum() > _MARGIN * self._noise:
            self._peaks = np.maximum(played, _PEAK_DECAY * self._peaks)
            gains = np.minimum(heard / played, 2 * _MARGIN * self._gains)
            self._gains += _LEARNING_RATE * played / self._peaks * (gains - self._gains)

    def follow_noise(self, heard: Powers) -> None:
        self._noise = max(_MIN_NOISE, min(float(heard.sum()), _NOISE_RISE * self._noise))


def band_powers(frames: Samples) -> Powers:
    """Return the power in each band of frames that last `FRAME_S`, whatever their rate."""
    spectrum = np.fft.rfft(frames * _window(frames.shape[-1]))
    powers = np.abs(spectrum[..., _BAND_BINS : _BAND_BINS * (_BANDS + 1)]) ** 2
    return np.asarray(powers.reshape(*frames.shape[:-1], _BANDS, _BAND_BINS).sum(axis=-1))


def played_powers(speaker: Loudspeaker, start: float, count: int) -> Powers:
    """Return what may sound in `count` frames from `start`, with reverberation and some jitter."""
    size, total = round(FRAME_S * speaker.format.rate_hz), _TAIL_FRAMES + count + 1
    samples = speaker.read(start - _TAIL_FRAMES * FRAME_S, total * size)
    powers = band_powers(samples.reshape(total, size)) + 1e-14
    return np.asarray((_reverberation(count) * powers).max(axis=1))


def find_delay(speaker: Loudspeaker, heard: Samples, start: float) -> tuple[float, float]:
    """Return the delay at which a sound is most like what was played, and how alike, up to 1.

    Both are whitened first: a voice's strongest harmonics match any other's at its pitch.
    """
    played = speaker.read(start - MAX_DELAY_S, round(_SEARCH_S * speaker.format.rate_hz))
    if not (played.any() and heard.any()):
        return 0.0, 0.0
    ours = _whitened(np.fft.rfft(played))
    lags = round((MAX_DELAY_S - _MIN_DELAY_S) * _SEARCH_RATE_HZ)
    size = len(heard) * _SEARCH_RATE_HZ // LISTEN_RATE_HZ
    theirs = np.fft.irfft(_whitened(np.fft.rfft(heard, round(_SEARCH_S * LISTEN_RATE_HZ))))[:size]
    running = np.cumsum(np.fft.irfft(ours) ** 2)
    energies = (running[size:] - running[:-size])[:lags]
    # Near-silence would match anything by chance, so it counts for a part of the whole.
    energies = np.maximum(energies, running[-1] / 100) * np.square(theirs).sum()
    products = np.fft.irfft(ours * np.fft.rfft(theirs, len(running)).conj())[:lags]
    likeness = np.abs(products) / np.sqrt(energies + 1e-20)
    best = int(likeness.argmax())
    return MAX_DELAY_S - best / _SEARCH_RATE_HZ, float(likeness[best])


def _whitened(spectrum: NDArray[np.complexfloating]) -> NDArray[np.complex128]:
    band = spectrum[_PHONE_BAND]
    envelope = np.convolve(np.abs(band), np.ones(_WHITENING_BINS), "same")
    flat = np.zeros(round(_SEARCH_S * _SEARCH_RATE_HZ) // 2 + 1, np.complex128)
    flat[_PHONE_BAND] = band / (envelope + envelope.max() / 50 + 1e-20)
    return flat


@cache
def _reverberation(count: int) -> NDArray[np.float64]:
    """Return the share of each played frame that sounds in each heard one: (heard, played, 1)."""
    ages = np.arange(count)[:, None] + _TAIL_FRAMES - np.arange(_TAIL_FRAMES + count + 1)
    return np.where(ages < -1, 0, _DECAY ** np.maximum(np.abs(ages) - 1, 0))[:, :, None]


@cache
def _window(size: int) -> NDArray[np.float64]:
    return np.hanning(size) / size
