"""The caller is followed, and speech in the background is set aside."""

import numpy as np
import pytest

from duplex.session.core import Close
from duplex.session.events import (
    AudioDelta,
    ClearInput,
    Commit,
    Respond,
    ResponseEnded,
    SpeechStarted,
    SpeechStopped,
    Transcribed,
)
from tests.session.rig import Rig
from tests.support import tones


@pytest.fixture
def rig():
    return Rig()


def below(db, text):
    return tones.speak(text) * np.float32(10 ** (-db / 20))


def television(db, seconds, words="nine ten "):
    return below(db, words * 2 * seconds)


def turns(rig):
    return len(rig.all(SpeechStopped))


def voice(db, hz=120, reverb_s=0.0, syllables=3):
    """Return syllables at a steady pitch, each of which dies away as in a room."""
    time = np.arange(24000 * 4 // 10) / 24000
    envelope = 1e-3 ** (np.maximum(time - 0.25, 0) / (reverb_s or 0.01))
    buzz = sum(np.sin(2 * np.pi * n * hz * time) for n in (1, 4, 7, 10)) / 2
    syllable = 0.3 * 10 ** (-db / 20) * envelope * buzz
    tail = syllable * envelope[-1] * 1e-3 ** (time / (reverb_s or 0.01))
    return np.concatenate([*[syllable] * syllables, tail]).astype(np.float32)


def background(rig):
    return [each for each in rig.set_aside if each.what == "background speech"]


def converse(rig, *sounds):
    rig.play(*sounds)
    rig.play_until(ResponseEnded)


@pytest.mark.parametrize("db", [20, 30])
@pytest.mark.parametrize("lead_s", [0, 3])
def test_a_television_does_not_hold_even_the_first_turn_open(rig, db, lead_s):
    if lead_s:
        rig.play(television(db, lead_s, "blue green "))
    rig.play(tones.speak("my name is ada") + television(db, 1), television(db, 2))
    assert turns(rig) == 1
    rig.play(television(db, 20))
    assert len(rig.all(SpeechStarted)) == 1
    [stretch] = background(rig)
    assert f"{db} dB below the caller" in stretch.reason


def test_a_distant_talker_does_not_stop_a_reply_but_a_softer_caller_does(rig):
    rig.play("count")
    rig.play_until(AudioDelta)
    rig.play(500, below(20, "stop stop wait"), 600)
    assert not rig.all(ResponseEnded)
    rig.play(below(10, "stop"), 600)
    assert rig.all(ResponseEnded)[0].status == "cancelled"


@pytest.mark.parametrize(("stressed_ms", "turn_count"), [(80, 1), (200, 2)])
def test_speech_just_inside_the_margin_must_last_to_stop_a_reply(rig, stressed_ms, turn_count):
    rig.play("count")
    rig.play_until(AudioDelta)
    words = below(20, "stop stop wait wait")
    words[2400 : 2400 + 24 * stressed_ms] *= 10 ** (9 / 20)
    rig.play(500, words, 600)
    assert len(rig.all(SpeechStarted)) == turn_count


@pytest.mark.parametrize("db", [14, 18])
def test_a_softer_answer_over_the_end_of_a_question_is_a_turn(rig, db):
    converse(rig, "yeah my name is ada")
    rig.send(Respond(say=f"{tones.COUNTING}?"))
    rig.play_until(AudioDelta)
    rig.play(3500, below(db, "yeah"), 3000)
    assert rig.all(Transcribed)[-1].text == "yeah"
    assert [each.status for each in rig.all(ResponseEnded)] == ["completed"] * 3


def test_a_caller_who_has_got_quieter_can_interrupt(rig):
    rig.play("stop count")
    rig.play_until(AudioDelta)
    rig.play(500, below(18, "stop"), 1200)
    assert rig.all(ResponseEnded)[0].status == "cancelled"


@pytest.mark.parametrize(("words", "is_heard"), [("stop count ", True), ("nine ten ", False)])
def test_a_faint_sentence_stops_a_reply_only_if_it_sounds_like_the_caller(rig, words, is_heard):
    rig.play("stop count")
    rig.play_until(AudioDelta)
    rig.play(500, below(16, words * 3), 600)
    assert bool(background(rig)) != is_heard
    assert len(rig.all(SpeechStarted)) == 1 + is_heard


@pytest.mark.parametrize("pause_ms", [0, 200])
def test_a_caller_who_drops_within_a_turn_is_heard_to_its_end(rig, pause_ms):
    converse(rig, "my name is ada", pause_ms, below(16, "my name is ada " * 3))
    assert rig.all(ResponseEnded)[0].text == "you said" + " my name is ada" * 4
    assert not background(rig)


def test_a_turn_waits_for_the_verdict_on_its_faint_last_word(rig):
    converse(rig, "my name is ada", 380, below(16, "my name is"))
    assert [each.text for each in rig.all(Transcribed)] == ["my name is ada my name is"]


@pytest.mark.parametrize("command", [ClearInput(), Commit()])
def test_faint_speech_that_the_client_has_dealt_with_makes_no_turn(rig, command):
    rig.play("my name is ada", 380, below(16, "my name is"))
    rig.send(command)
    rig.play(3000)
    assert len(rig.all(SpeechStarted)) == 1


def test_a_caller_who_fades_away_is_heard_to_the_end(rig):
    for db in range(0, 31, 6):
        converse(rig, 5000, below(db, "my name"))
    assert turns(rig) == 6
    assert not background(rig)


@pytest.mark.parametrize("db", [15, 25])
def test_a_caller_who_drops_is_heard_from_the_first_word(rig, db):
    converse(rig, "my name is ada")
    converse(rig, 1000, below(db, "my name is ada " * 3))
    assert rig.all(ResponseEnded)[1].text == "you said" + " my name is ada" * 3
    assert not background(rig)


@pytest.mark.parametrize(
    ("wait_ms", "faint", "tries"),
    [
        (1000, {"db": 20, "syllables": 5}, 1),
        (1000, {"db": 30}, 1),
        (6000, {"db": 20, "reverb_s": 0.5}, 1),
        (1000, {"db": 20, "hz": 131, "syllables": 1}, 1),
        (1000, {"db": 20, "hz": 131, "syllables": 5}, 2),
        (1000, {"db": 30, "hz": 131, "syllables": 1}, 2),
        (6000, {"db": 30, "hz": 131, "syllables": 5}, 3),
    ],
)
def test_the_more_doubtful_faint_speech_is_the_more_tries_it_takes(rig, wait_ms, faint, tries):
    converse(rig, "hello", voice(0, syllables=6))
    rig.play(wait_ms, *[voice(**faint), 2000] * tries)
    assert turns(rig) == 2
    assert len(background(rig)) == tries - 1


def test_another_voice_is_not_let_in_at_a_short_pause_after_its_first_word(rig):
    converse(rig, "hello", voice(0, syllables=6))
    first, rest = (voice(20, hz=200, syllables=count) for count in (1, 5))
    rig.play(1000, first[: 24000 * 6 // 10], rest, 2000)
    assert (turns(rig), len(background(rig))) == (1, 1)


@pytest.mark.parametrize(("db", "is_turn"), [(11, False), (5, True)])
def test_a_stressed_syllable_is_still_the_distant_talkers_but_the_caller_comes_in(rig, db, is_turn):
    converse(rig, "hello", voice(0, syllables=6))
    faint, stressed = voice(20, hz=200, syllables=3), voice(db, hz=200, syllables=1)
    rig.play(1000, faint[: 24000 * 12 // 10], stressed[: 24000 * 4 // 10], faint, 2000)
    assert turns(rig) == 1 + is_turn


def test_a_short_word_is_judged_by_its_loudest_frame(rig):
    converse(rig, "hello", voice(0, syllables=6))
    word = voice(21, syllables=1)
    word[24000 * 7 // 100 :] /= 3
    rig.play(1000, word, 2000)
    assert turns(rig) == 2


def test_faint_speech_just_before_a_hang_up_is_recorded(rig):
    converse(rig, "my name is ada")
    rig.play(1000, voice(30, hz=200), 300)
    rig.send(Close("caller_hung_up"))
    [stretch] = background(rig)
    assert stretch.span_ms[0] == pytest.approx(1000 * rig.now - 1900, abs=100)
    assert stretch.span_ms[1] - stretch.span_ms[0] == pytest.approx(1100, abs=150)


def test_soft_words_within_a_turn_are_kept(rig):
    converse(rig, "my", below(22, "name is the"), "ada", below(22, "please"))
    assert rig.all(ResponseEnded)[0].text == "you said my name is the ada please"
    assert not background(rig)


def test_a_loud_cough_does_not_raise_the_level(rig):
    cough = 3 * tones.cough(400)
    converse(rig, below(25, "my name"), cough, below(25, "is ada " * 4))
    rig.play(cough, 8000, below(25, "red"), 1000)
    assert not background(rig)
    assert rig.all(SpeechStopped)[-1].end_ms > rig.now * 1000 - 1000


def test_a_loud_ring_that_the_detector_is_unsure_of_does_not_raise_the_level(rig, monkeypatch):
    def activity(samples, frame=512):
        frames = samples[: len(samples) // frame * frame].reshape(-1, frame)
        return [0.6 if peak > 0.2 else 0.95 if peak else 0.01 for peak in frames.max(axis=1)]

    monkeypatch.setattr(tones, "activity", activity)
    converse(rig, below(25, "my name"), "red red red", below(25, "is ada " * 4))
    assert rig.all(ResponseEnded)[0].text.endswith("is ada " * 3 + "is ada")
    assert not background(rig)


def test_a_television_that_the_detector_keeps_losing_is_not_a_caller_who_tries_again(
    rig, monkeypatch
):
    converse(rig, "hello", voice(0, syllables=6))
    usual, lost_until = tones.activity, rig.now + 60

    def activity(samples):
        is_lost = rig.now < lost_until and (lost_until - rig.now) % 4 < 3
        return [0.01 if is_lost else each for each in usual(samples)]

    monkeypatch.setattr(tones, "activity", activity)
    rig.play(voice(28, hz=200, syllables=60), 2000)
    assert (turns(rig), len(background(rig))) == (1, 1)


def test_a_talker_who_has_gone_on_for_long_is_not_let_in_by_two_short_phrases(rig):
    converse(rig, "hello", voice(0, syllables=6))
    short = voice(20, hz=131, syllables=5)
    rig.play(1000, voice(20, hz=131, syllables=20), 2000, short, 2000, short, 2000)
    assert (turns(rig), len(background(rig))) == (1, 3)


@pytest.mark.parametrize(("length_ms", "is_turn"), [(60, False), (200, True)])
def test_over_a_television_a_word_with_no_pitch_is_heard_but_a_knock_is_not(
    rig, length_ms, is_turn
):
    converse(rig, "hello", voice(0, syllables=6))
    behind = voice(28, hz=200, syllables=10)
    rig.play(1000, behind[: 24000 * 4], tones.cough(length_ms), behind)
    assert len(rig.all(SpeechStarted)) == 1 + is_turn


def test_faint_music_does_not_keep_out_a_caller_who_tries_again(rig, monkeypatch):
    converse(rig, "hello", voice(0, syllables=6))
    usual, is_music = tones.activity, False
    monkeypatch.setattr(tones, "activity", lambda x: [0.01 if is_music else p for p in usual(x)])
    for _ in range(3):
        is_music = False
        rig.play(voice(30, hz=131, syllables=5))
        is_music = True
        rig.play(voice(32, hz=200, syllables=10))
    assert turns(rig) > 1


def test_a_television_that_stopped_long_ago_is_not_held_against_a_quiet_caller(rig):
    converse(rig, "hello", voice(0, syllables=6))
    rig.play(1000, voice(20, hz=200, syllables=20), 30_000, voice(30, reverb_s=0.5), 2000)
    assert (turns(rig), len(background(rig))) == (2, 1)
