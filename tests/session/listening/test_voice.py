"""A voice is compared with the caller's."""

import itertools
from collections import defaultdict

import numpy as np
import pytest

from duplex.audio.files import read_audio
from duplex.session.listening.talker import Talker, level_of, pitches_of
from duplex.session.listening.voice import Voice
from tests.support import people


def vowel(hz, formant_hz, gain=0.1, frame=512):
    time = np.arange(48 * frame) / 16000
    harmonics = np.arange(hz, 3800, hz)
    weights = 1 / (1 + ((harmonics - formant_hz) / 200) ** 2)
    samples = gain * weights @ np.sin(2 * np.pi * np.outer(harmonics, time))
    return [*samples.astype(np.float32).reshape(-1, frame)]


def voice_of(*turns):
    voice = Voice()
    for frames in turns:
        voice.learn(frames)
    return voice


@pytest.mark.parametrize("frame", [480, 512, 1024])
def test_pitch_and_timbre_make_a_voice_distant_but_level_does_not(frame):
    voice = voice_of(vowel(120, 600, frame=frame))
    assert voice.distance(vowel(120, 600, 0.003, frame)) == pytest.approx(0, abs=0.01)
    assert voice.distance(vowel(120, 1800, frame=frame)) > 1
    assert voice.distance(vowel(200, 600, frame=frame)) > 0.3


def test_a_voice_is_remembered_over_several_turns_but_not_for_ever():
    first, later = vowel(120, 600), vowel(120, 1800)
    assert voice_of(first, later).distance(first) < 0.5
    assert voice_of(first, later, later).distance(first) > 1


def test_nothing_is_distant_from_a_voice_that_has_not_been_heard():
    assert voice_of([]).distance(vowel(200, 600)) == 0


def test_a_real_callers_turns_are_closer_to_each_other_than_to_other_peoples():
    calls = defaultdict(list)
    for row in people.rows("turns") or pytest.skip("there are no recordings of people"):
        samples, talker = read_audio(row["path"], 16000), Talker()
        for frame in samples[: len(samples) // 512 * 512].reshape(-1, 512)[:64]:
            talker.add(frame, level_of(frame))
        calls[row["file"].rpartition("_")[0]].append(talker.loud_frames)
    callers = [(voice_of(turns[0]), turns[1]) for turns in calls.values() if len(turns) > 1]
    is_closer = [
        voice.distance(own) < voice.distance(other)
        for (voice, own), (_, other) in itertools.permutations(callers, 2)
    ]
    assert np.mean(is_closer) > 0.8


def test_frames_have_the_same_pitches_together_as_alone():
    noise = np.random.default_rng(0).normal(0, 0.1, 512).astype(np.float32)
    frames = [*vowel(125, 600), noise, *vowel(200, 600, frame=480)]
    together = [*pitches_of(frames)]
    np.testing.assert_array_equal(together, [next(pitches_of([each])) for each in frames])
    np.testing.assert_array_equal(together[47:50], np.log2([128, np.nan, 80]))
