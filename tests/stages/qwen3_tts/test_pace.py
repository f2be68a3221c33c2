"""`speed` changes how long the speech lasts, and neither its pitch nor its words."""

import numpy as np
import pytest

from duplex.stage.payloads import Voice
from duplex_stages.qwen_speech.pace import Pacer
from tests.stages.qwen3_tts.speaking import said, voiced

RATE_HZ = 24_000


def paced(sound, speed, pieces):
    pacer = Pacer(RATE_HZ, speed)
    return np.concatenate([*map(pacer.push, np.array_split(sound, pieces)), pacer.end()])


@pytest.mark.parametrize("pitch_hz", [70, 233])
@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_a_tone_keeps_its_pitch_and_has_no_clicks_however_it_arrives(speed, pitch_hz):
    tone = np.sin(2 * np.pi * pitch_hz * np.arange(2 * RATE_HZ) / RATE_HZ).astype(np.float32)
    sound = paced(tone, speed, 25)
    assert len(sound) == round(len(tone) / speed)
    np.testing.assert_array_equal(sound, paced(tone, speed, 301))
    middle = sound[: len(sound) * 9 // 10]
    found_hz = np.abs(np.fft.rfft(middle, 8 * RATE_HZ)).argmax() / 8
    assert found_hz == pytest.approx(pitch_hz, abs=1)
    assert middle.std() == pytest.approx(tone.std(), rel=0.02)
    assert np.abs(np.diff(middle)).max() < 1.05 * np.abs(np.diff(tone)).max()


@pytest.mark.parametrize("speed", [0.5, 2])
def test_a_reply_and_its_word_times_follow_the_speed(talker, codec, speed):
    def starts(job):
        edges = np.cumsum([0, *(len(each.pcm) // 2 for each in job.outputs)])
        pairs = zip(edges, job.outputs, strict=False)
        return np.array([edge + word.start for edge, each in pairs for word in each.words])

    plain, other = (
        voiced(codec, said(talker, "One, two, three.", Voice(speed=each)).outputs)
        for each in (1, speed)
    )
    assert (len(other.sound), other.text) == (len(plain.sound) / speed, "One, two, three.")
    np.testing.assert_allclose(starts(other), starts(plain) / speed, atol=0.08 * RATE_HZ)
