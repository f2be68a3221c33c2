"""Echo and speech that is not echo, in synthesised voices."""

import numpy as np
import pytest

from duplex.audio.formats import AudioFormat, to_pcm16
from duplex.session.echo import Echo
from duplex.session.frame import Frame
from duplex.session.tape import Tape
from tests import speech

SAID = "Once upon a time there was a ship, not far"
QUARTER = 4096


@pytest.fixture
def ours():
    return speech.synthesise(SAID, 16000, "en_US-ljspeech-medium")[:32000]


@pytest.fixture
def echo(ours):
    echo = Echo()
    echo.begin_reply(AudioFormat(rate_hz=16000))
    echo.note_sent(to_pcm16(ours), SAID, played_by=1)
    return echo


def test_echo_through_a_room_is_recognised_and_then_masked_but_a_caller_is_not(echo, ours):
    room = np.random.default_rng(0).normal(0, 0.04, 2400) * np.exp(-np.arange(2400) / 500)
    room[0] = 1
    heard = 0.1 * np.convolve(ours, room)
    assert echo.explains(to_pcm16(heard[500:][:QUARTER]))
    assert all(echo.masks(frame(heard[at:][:512]), now=1) for at in range(0, 32000, 512))
    assert not echo.masks(frame(ours[np.abs(ours).argmax() :][:512]), now=1)
    assert not echo.masks(frame(heard[:512]), now=5)


@pytest.mark.parametrize("voice", ["en_US-ljspeech-medium", "en_US-john-medium"])
def test_other_words_are_not_echo_even_in_the_agents_own_voice(echo, voice):
    other = 0.2 * speech.synthesise("Hmm, no, yeah, okay, I mean the other one.", 16000, voice)
    for at in range(0, len(other) - QUARTER, QUARTER):
        assert not echo.explains(to_pcm16(other[at:][:QUARTER]), "No.")


def frame(samples):
    tape = Tape(AudioFormat(rate_hz=16000))
    tape.append(to_pcm16(samples))
    return Frame(tape, 0, tape.end, 1, True, False, False, True, True)
