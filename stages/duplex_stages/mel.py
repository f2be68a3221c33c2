"""Whisper hears log-mel frames of 16 kHz audio, 100 to a second. Vocoders have another kind."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from duplex.audio.formats import Samples
from duplex.stage.payloads import LISTEN_RATE_HZ

HOP = 160
_FFT = 400
_HANN = np.hanning(_FFT + 1)[:-1].astype(np.float32)
_LOG_SILENCE = -10.0


@cache
def _triangles(
    bins: int, size: int = _FFT, rate_hz: int = LISTEN_RATE_HZ, top_hz: int = 8000
) -> Samples:
    """Slaney's mel filters, each of unit area: [bins, size / 2 + 1]."""
    # His scale is linear up to 1 kHz, which is 15 mels, and then takes 27 mels to reach 6.4 kHz.
    mels = np.linspace(0, 15 + 27 * np.log(top_hz / 1000) / np.log(6.4), bins + 2)
    edges_hz = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    hz = np.fft.rfftfreq(size, 1 / rate_hz)
    corners = sliding_window_view(edges_hz, 3)
    filters = [np.interp(hz, edges, [0, 2 / (edges[2] - edges[0]), 0]) for edges in corners]
    return np.array(filters, np.float32)


def log_levels(padded: Samples, bins: int) -> Samples:
    """[frames, bins]: the log10 of each band's energy, in every whole window of `padded`."""
    power = np.abs(np.fft.rfft(sliding_window_view(padded, _FFT)[::HOP] * _HANN)) ** 2
    # Not a matrix product: BLAS would wake threads of its own, to spin beside the model's.
    energy = np.vecdot(power[:, None], _triangles(bins))
    levels: Samples = np.log10(np.maximum(energy, 10**_LOG_SILENCE))
    return levels


def log_mel(samples: Samples, bins: int, frames: int) -> Samples:
    """[bins, frames] for `samples` followed by silence, which costs nothing to transform."""
    padded = np.pad(np.pad(samples, (0, _FFT)), (_FFT // 2, 0), mode="reflect")
    heard = log_levels(padded[: frames * HOP + _FFT], bins)[:frames]
    levels = np.full((bins, frames), _LOG_SILENCE, np.float32)
    levels[:, : len(heard)] = heard.T
    scaled: Samples = (np.maximum(levels, levels.max() - 8) + 4) / 4
    return scaled


def vocoder_mel(
    samples: Samples, rate_hz: int, size: int, hop: int, bins: int, top_hz: int
) -> Samples:
    """[frames, bins]: the natural log of each band's magnitude, as in HiFi-GAN and its heirs."""
    windows = sliding_window_view(np.pad(samples, (size - hop) // 2, mode="reflect"), size)[::hop]
    power = np.abs(np.fft.rfft(windows * np.hanning(size + 1)[:-1])) ** 2
    bands = np.vecdot(np.sqrt(power + 1e-9)[:, None], _triangles(bins, size, rate_hz, top_hz))
    mel: Samples = np.log(np.maximum(bands, 1e-5)).astype(np.float32)
    return mel
