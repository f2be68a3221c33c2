import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from duplex.gateway.protocols.http.segmenter import FRAME, MAX_PIECE_S, Segmenter


def cut(samples, probabilities, **options):
    segmenter = Segmenter(**options)
    return [*segmenter.push(samples.astype("<i2").tobytes(), probabilities), *segmenter.end()]


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(1, 40) | st.integers(1, 1000), st.booleans()), min_size=1),
    st.sampled_from([0, 1000, 5000]),
    st.integers(0, FRAME - 1),
)
def test_all_speech_is_given_once_and_in_order_in_pieces_of_bounded_length(runs, pause_ms, short):
    is_speech = np.concatenate([np.full(frames, voiced) for frames, voiced in runs[:12]])
    voiced = np.repeat(is_speech, FRAME)[: len(is_speech) * FRAME - short]
    samples = voiced * np.random.default_rng(0).integers(1, 30000, len(voiced))
    pieces = cut(samples, is_speech.astype(float), pause_ms=pause_ms)
    given = np.frombuffer(b"".join(each.pcm for each in pieces), "<i2")
    assert np.array_equal(given[given != 0], samples[voiced])
    assert all(len(each.pcm) / 32000 <= MAX_PIECE_S + 1 for each in pieces)
    assert all(each.start_s < each.end_s for each in pieces)
    times = [time for each in pieces for time in each[1:]]
    assert times == sorted(times)


def test_speech_with_no_pause_is_cut_where_it_is_quietest():
    samples = np.full(1000 * FRAME, 9000)
    samples[19 * 16000 : 19 * 16000 + 1600] = 100
    first, second = cut(samples, [1.0] * 1000)
    assert first.end_s == second.start_s
    assert 19 < first.end_s < 19.1


def test_a_long_silence_is_not_kept():
    segmenter = Segmenter()
    for _ in range(100):
        assert not [*segmenter.push(bytes(2 * 100 * FRAME), [0.0] * 100)]
    assert len(segmenter._pcm) <= 16000
