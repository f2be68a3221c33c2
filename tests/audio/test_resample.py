import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex.audio.resample import Resampler, resample

RATES = [
    (24000, 16000),
    (8000, 16000),
    (22050, 24000),
    (44100, 16000),
    (22050, 8000),
    (16001, 16000),
]


def sine(hz, rate_hz):
    return np.sin(2 * np.pi * hz * np.arange(rate_hz) / rate_hz).astype(np.float32)


@pytest.mark.parametrize(("from_hz", "to_hz"), RATES)
def test_a_sine_keeps_its_pitch_phase_level_and_length(from_hz, to_hz):
    hz = 0.39 * min(from_hz, to_hz)
    out = resample(sine(hz, from_hz), from_hz, to_hz)
    assert len(out) == to_hz
    np.testing.assert_allclose(out[200:-200], sine(hz, to_hz)[200:-200], atol=2e-3)


def test_what_the_new_rate_cannot_hold_does_not_fold_back():
    assert np.abs(resample(sine(8700, 24000), 24000, 16000)[200:-200]).max() < 1e-3


@given(st.sampled_from(RATES), st.lists(st.integers(0, 8000), max_size=30))
def test_pieces_give_the_same_samples_as_the_whole(rates, cuts):
    samples = sine(440, rates[0])[:8000]
    resampler = Resampler(*rates)
    pieces = [resampler.push(piece) for piece in np.split(samples, sorted(cuts))]
    np.testing.assert_array_equal(
        np.concatenate([*pieces, resampler.flush()]), resample(samples, *rates)
    )


@pytest.mark.parametrize(("from_hz", "to_hz"), RATES)
def test_no_more_than_three_milliseconds_are_held_back(from_hz, to_hz):
    assert len(Resampler(from_hz, to_hz).push(sine(440, from_hz)[: from_hz // 50])) >= 0.017 * to_hz
