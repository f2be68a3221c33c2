"""The agent's own voice comes back to it, in tones and in synthesised speech."""

import numpy as np
import pytest

from duplex.audio.formats import AudioFormat, from_pcm16, to_pcm16
from duplex.audio.resample import resample
from duplex.session.events import AudioDelta, ResponseEnded, SpeechStarted
from duplex.session.listening.echo import Echo
from duplex.session.listening.input_buffer import Frame, InputBuffer
from duplex.session.listening.loudspeaker import Loudspeaker
from tests.session.rig import Rig
from tests.support import speech, tones

SAID = "Once upon a time there was a ship, not far from the shore"
WIDEBAND = AudioFormat(rate_hz=16000)


@pytest.fixture(params=[False, True], ids=["realtime", "native"])
def rig(request):
    return Rig(client_can_pause=request.param)


@pytest.fixture
def ours():
    return speech.synthesise(SAID, 16000, "en_US-ljspeech-medium")[:48000]


def answers(rig):
    return [(event.status, event.text) for event in rig.all(ResponseEnded)]


def masked(ours, heard):
    """Return which frames of `heard` are taken for echo, when `ours` is played from the start."""
    return listen(ours, heard)[0]


def listen(ours, heard, played_as=WIDEBAND):
    """Return those verdicts, and what is left of `heard`."""
    speaker = Loudspeaker()
    echo, buffer, verdicts = Echo(speaker), InputBuffer(WIDEBAND), []
    speaker.begin(played_as)
    audio = played_as.encode(resample(ours, 16000, played_as.rate_hz))
    speaker.add(audio, SAID, now=0, played_by=len(ours) / 16000)
    for end in range(512, len(heard), 512):
        buffer.append(to_pcm16(heard[end - 512 : end]))
        is_speech = heard[end - 512 : end].std() > 0.003
        frame = Frame(buffer, end - 512, end, 1, is_speech, False, False, True, True)
        is_echo = echo.masks(frame, end / 16000)
        verdicts += [is_echo] * bool(is_speech)
    return verdicts, from_pcm16(buffer.read(0, buffer.end))


@pytest.mark.parametrize("delay_s", [0.05, 0.9, 1.5])
def test_echo_through_a_room_and_g711_is_masked_after_its_first_moments(ours, delay_s):
    room = np.random.default_rng(0).normal(0, 0.04, 2400) * np.exp(-np.arange(2400) / 500)
    room[0] = 1
    heard = 0.4 * np.convolve(np.pad(ours, (int(delay_s * 16000), 0)), room)
    g711 = AudioFormat("pcmu", 16000)
    assert np.mean(masked(ours, g711.decode(g711.encode(heard)))[8:]) > 0.95


@pytest.mark.parametrize("played_as", [AudioFormat("pcmu", 8000), WIDEBAND, AudioFormat()])
def test_a_word_over_a_loud_echo_is_kept_whole_and_the_echo_is_taken_from_under_it(ours, played_as):
    ours = resample(resample(ours, 16000, 8000), 8000, 16000)
    echo = 0.5 * np.pad(ours, (14_400, 0))
    word = speech.synthesise("Stop.", 16000, "en_US-john-medium")[:9600]
    said, heard = slice(44_000, 44_000 + len(word)), echo.copy()
    heard[said] += (word := word * ours.max() / word.max())
    _, left = listen(ours, heard, played_as)
    assert not left[30_000:38_000].any()
    assert np.sum((left[said] - word) ** 2) < min(np.sum(echo[said] ** 2), np.sum(word**2)) / 10


@pytest.mark.parametrize("voice", ["en_US-ljspeech-medium", "en_US-john-medium"])
def test_other_words_are_not_echo_even_in_the_agents_own_voice(ours, voice):
    other = 0.2 * speech.synthesise("Hmm, no, yeah, okay, I mean the other one.", 16000, voice)
    assert not any(masked(ours, other))


@pytest.mark.parametrize("delay_s", [0.3, 0.9, 1.5])
def test_a_loud_late_echo_makes_no_turn_after_long_replies_or_short(rig, delay_s):
    rig.echo = delay_s, 0.5
    rig.play("red", 4000, "count", 9000, "blue", 5000)
    said = ["you said red", tones.COUNTING, "you said blue"]
    assert answers(rig) == [("completed", text) for text in said]
    assert len(rig.all(SpeechStarted)) == 3


def test_a_caller_interrupts_over_a_late_echo(rig):
    rig.echo = 0.9, 0.5
    rig.play("count")
    rig.play_until(AudioDelta)
    rig.play(2500, "stop please", 5000)
    assert [status for status, _ in answers(rig)] == ["cancelled", "completed"]
    assert answers(rig)[1][1] == "you said stop please"


def test_an_answer_given_while_the_echo_still_comes_has_only_the_callers_words(rig):
    rig.echo = 1.5, 0.5
    rig.play("count")
    rig.play_until(ResponseEnded)
    rig.play(200, "green please", 6000)
    assert answers(rig)[1:] == [("completed", "you said green please")]


def test_on_a_line_without_echo_an_answer_to_a_long_reply_starts_at_once(rig):
    rig.play("count")
    rig.play_until(ResponseEnded)
    rig.play(1000, tones.speak("red", word_ms=120))
    assert len(rig.all(SpeechStarted)) == 2


def test_what_was_played_is_forgotten_even_if_nothing_listens_for_its_echo():
    speaker, second = Loudspeaker(), to_pcm16(np.full(16000, 0.5, np.float32))
    speaker.begin(WIDEBAND)
    for now in range(60):
        speaker.add(second, "", now, played_by=now + 1)
    assert speaker.read(57, 16000).all()
    assert not speaker.read(40, 16000).any()
