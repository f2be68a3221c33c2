"""A voice is compared with the caller's."""

import numpy as np
import pytest

from duplex.session.listening.talker import Talker, Voice, level_of, pitches_of


def talker(hz, formant_hz, gain=0.1, frame=512):
    time = np.arange(30 * frame) / 16000
    harmonics = np.arange(hz, 3800, hz)
    weights = 1 / (1 + ((harmonics - formant_hz) / 200) ** 2)
    samples = gain * weights @ np.sin(2 * np.pi * np.outer(harmonics, time))
    heard = Talker()
    for each in samples.astype(np.float32).reshape(-1, frame):
        heard.add(each, level_of(each))
    return heard


@pytest.mark.parametrize("frame", [480, 512, 1024])
def test_pitch_and_timbre_make_a_voice_distant_but_level_does_not(frame):
    voice = Voice()
    voice.learn(talker(120, 600, frame=frame))
    assert voice.distance(talker(120, 600, 0.003, frame)) == pytest.approx(0, abs=0.1)
    assert voice.distance(talker(120, 1800, frame=frame)) > 5
    assert voice.distance(talker(200, 600, frame=frame)) > 5


def test_a_voice_is_remembered_over_several_turns_but_not_for_ever():
    voice, first, later = Voice(), talker(120, 600), talker(120, 1800)
    voice.learn(first)
    voice.learn(later)
    assert voice.distance(first) == pytest.approx(0, abs=0.1)
    voice.learn(later)
    voice.learn(later)
    assert voice.distance(first) > 5


def test_a_voice_is_learned_from_a_turn_with_a_much_louder_sound_in_it():
    voice, turn = Voice(), talker(120, 600, 0.003)
    for each in talker(120, 1800).frames:
        turn.add(each, level_of(each))
    voice.learn(turn)
    assert voice.distance(talker(120, 600)) == pytest.approx(0, abs=0.1)


def test_nothing_is_distant_from_a_voice_that_has_not_been_heard():
    voice = Voice()
    voice.learn(Talker())
    assert voice.distance(talker(200, 600)) == 0


def test_frames_have_the_same_pitches_together_as_alone():
    noise = np.random.default_rng(0).normal(0, 0.1, 512).astype(np.float32)
    frames = [*talker(125, 600).frames, noise, *talker(200, 600, frame=480).frames]
    together = [*pitches_of(frames)]
    np.testing.assert_array_equal(together, [next(pitches_of([each])) for each in frames])
    np.testing.assert_array_equal(together[29:32], np.log2([128, np.nan, 80]))
