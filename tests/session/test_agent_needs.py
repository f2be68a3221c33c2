"""Greetings, exact texts, out-of-band responses and partial transcripts, in virtual time."""

import pytest

from duplex.audio.formats import to_pcm16
from duplex.session import events
from duplex.session.events import AddItem, AudioDelta, PartialTranscript, Respond, ResponseEnded
from duplex.stage.payloads import Prompt, Utterance
from tests.session.rig import Rig
from tests.support import tones


@pytest.fixture
def rig():
    return Rig()


@pytest.mark.parametrize("sends_audio", [True, False])
def test_the_greeting_is_spoken_once_in_the_format_that_the_client_sets(sends_audio):
    rig = Rig(**{"session.greeting": "hello ada"})
    rig.wait(0.2)
    rig.configure(output_format={"encoding": "pcmu", "rate_hz": 8000})
    rig.play(3000) if sends_audio else rig.wait(3)
    assert [ended.text for ended in rig.all(ResponseEnded)] == ["hello ada"]
    assert sum(len(delta.audio) for delta in rig.all(AudioDelta)) == 4000
    assert rig.history() == ["hello ada"]


def test_a_response_asked_for_during_the_greeting_follows_it():
    rig = Rig(**{"session.greeting": "hello ada"})
    rig.play(100)
    rig.send(AddItem("user", "red"))
    rig.send(Respond())
    rig.play(3000)
    assert tones.hear(rig.speaker) == "hello ada you said red"


def test_a_client_that_replays_its_history_is_not_greeted_again():
    rig = Rig(**{"session.greeting": "hello"})
    rig.send(AddItem("assistant", "hello"))
    rig.play(3000)
    assert not rig.all(events.ResponseStarted)


@pytest.mark.parametrize("speak", [True, False])
def test_an_exact_text_needs_no_language_model(rig, speak):
    rig.send(Respond(say="red green", speak=speak))
    rig.play(1000)
    [ended] = rig.all(ResponseEnded)
    assert (ended.text, tones.hear(rig.audio(ended.response_id))) == (
        "red green",
        "red green" * speak,
    )
    assert not any(isinstance(each, Prompt) for each in rig.started)


@pytest.mark.parametrize(("sound", "answers"), [("stop", ["you said stop"]), ("mhmm", [])])
def test_speech_over_an_uninterruptible_text_waits_for_its_end(sound, answers):
    rig = Rig(client_can_pause=True)
    rig.send(Respond(say=tones.COUNTING, uninterruptible=True))
    rig.play(1000, sound, 7000)
    first, *others = rig.all(ResponseEnded)
    assert (first.status, first.text) == ("completed", tones.COUNTING)
    assert [ended.text for ended in others] == answers
    assert all(rig.time_of(each) >= rig.time_of(first) for each in rig.all(events.SpeechStarted))
    assert not rig.all(events.Paused)


def test_a_written_aside_runs_beside_the_reply_and_leaves_no_trace(rig):
    rig.send(AddItem("user", "count", "asked"))
    rig.send(Respond())
    rig.play_until(AudioDelta)
    aside = {"out_of_band": True, "speak": False}
    rig.send(Respond(context=["asked", AddItem("user", "red")], **aside))
    rig.send(Respond(context=["asked"], **aside))
    assert rig.play_until(ResponseEnded).text == "you said count red"
    rig.send(events.CancelResponse(rig.all(events.ResponseStarted)[-1].response_id))
    assert rig.play_until(ResponseEnded).text == tones.COUNTING
    assert (rig.history(), rig.events[-1].epoch) == (["count", tones.COUNTING], 0)


def test_a_spoken_aside_takes_its_turn_with_the_voice(rig):
    rig.send(AddItem("user", "red"))
    rig.send(Respond(say="wait please", out_of_band=True))
    rig.send(Respond())
    rig.play(3000)
    assert tones.hear(rig.speaker) == "wait please you said red"
    assert rig.history() == ["red", "you said red"]


def test_deleting_the_reply_in_progress_cancels_it_and_frees_its_id(rig):
    rig.play("count")
    item_id = rig.play_until(events.OutputAdded).item.id
    rig.send(events.DeleteItem(item_id))
    rig.send(AddItem("assistant", "blue", item_id))
    assert rig.all(ResponseEnded)[0].status == "cancelled"
    assert rig.history() == ["count", "blue"]


def test_an_item_of_audio_is_transcribed_before_it_is_answered(rig):
    rig.send(AddItem("user", audio=to_pcm16(tones.speak("red blue"))))
    rig.send(Respond())
    assert rig.play_until(ResponseEnded).text == "you said red blue"


def test_partial_transcripts_grow_while_the_caller_speaks_at_a_bounded_cost(rig):
    rig.configure(partial_every_ms=1000, transcribe_only=True)
    rig.play(*[tones.COUNTING] * 5)
    final = rig.play_until(events.Transcribed)
    partials = [event.text for event in rig.all(PartialTranscript)]
    assert len(partials) > 20
    assert all(final.text.startswith(text) for text in partials[:10])
    assert len(partials[-1].split()) == pytest.approx(100, abs=6)
    *passes, _ = (each for each in rig.started if isinstance(each, Utterance))
    assert max(len(each.pcm) for each in passes) < 12 * 32000
    rig.play(2000)
    assert not any(isinstance(each, Prompt) for each in rig.started)


def test_a_turn_shorter_than_partial_after_ms_is_transcribed_only_once(rig):
    rig.configure(partial_every_ms=200, partial_after_ms=2000, transcribe_only=True)
    rig.play("red blue red", 600)
    assert [each.partial for each in rig.started if isinstance(each, Utterance)] == [False]
    rig.play(tones.COUNTING, 600)
    assert rig.all(PartialTranscript)


def test_the_recogniser_is_told_the_vocabulary(rig):
    rig.configure(transcription_prompt="A call about rockets.", keywords=["Ariane", "Vega"])
    rig.play("red", 600)
    [utterance] = (each for each in rig.started if isinstance(each, Utterance))
    assert utterance.hint == "A call about rockets. Ariane, Vega"
