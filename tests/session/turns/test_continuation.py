"""A slow spelling that the agent cuts into reaches the model whole, in virtual time."""

import pytest

from duplex.pipeline.chunks import End
from duplex.recording.encoding import named_effects
from duplex.session.effects import StartJob
from duplex.session.events import Transcribed
from duplex.session.languages.english import ENGLISH
from duplex.stage.payloads import Prompt, Transcript, Utterance
from tests.session.rig import Rig
from tests.support import tones


@pytest.fixture(params=["silence", "semantic"])
def rig(request, monkeypatch):
    monkeypatch.setattr(tones, "answer", lambda messages: f"{tones.COUNTING} {tones.COUNTING}.")
    rig = Rig()
    rig.configure(turn_detection=request.param)
    return rig


def call(rig, written, sounds=("green", "blue"), *, first="It is Smith.", probed=(), is_sure=False):
    """Say `first` and then each sound, which the recogniser writes as in `written`.

    The first probes hear the words in `probed` instead.
    """
    probed, scores = list(probed), (0.9, 0) if is_sure else (0.55, 0.1)
    usual = rig._outputs

    def outputs(job, payload):
        heard = usual(job, payload)
        if not isinstance(payload, Utterance):
            return heard
        if heard[0].text == "red":
            return [Transcript(first, 0.9), End()]
        if payload.glance and probed:
            return [Transcript(probed.pop(0), 0.7), End()]
        return [Transcript(written.get(heard[0].text, ""), *scores), End()]

    rig._outputs = outputs
    rig.play("red", *(each for sound in sounds for each in (1400, sound)), 2500)
    return [event.text for event in rig.all(Transcribed)][1:]


def shown(rig):
    """Return what the model was last shown of the conversation."""
    prompts = [each for each in rig.started if isinstance(each, Prompt) and each.max_tokens != 0]
    return [message.text for message in prompts[-1].messages[1:]]


def final_utterances(rig):
    return [each for each in rig.started if isinstance(each, Utterance) and not each.glance]


@pytest.mark.parametrize(("first", "second"), [("Yes.", "T."), ("", "T."), ("A.", "M.")])
def test_a_letter_that_was_passed_over_is_read_again_with_the_next(rig, first, second):
    assert call(rig, {"green": first, "blue": second, "green blue": "S. T."}) == ["S. T."]
    assert shown(rig)[0] == "It is Smith. S. T."


def test_a_letter_is_kept_if_the_cough_before_it_hides_it_from_the_second_reading(rig):
    assert call(rig, {"green": "", "blue": "T.", "green blue": ""}) == ["T."]


def test_a_doubtful_letter_after_a_whole_sentence_takes_the_turn_back(rig):
    assert call(rig, {"green": "S."}, ["green"]) == ["S."]
    assert shown(rig)[0] == "It is Smith. S."
    assert final_utterances(rig)[1].hint == ENGLISH.spelling_hint


@pytest.mark.parametrize("written", ["Yeah.", "Okay.", "Oh.", "You", "Hmm.", "Woo-hoo!", ""])
def test_backchannels_and_coughs_after_a_whole_sentence_do_not_stop_the_reply(rig, written):
    assert call(rig, {"green": written, "blue": written}) == []


def test_a_backchannel_is_not_joined_to_a_later_interruption(rig):
    assert call(rig, {"green": "Yeah.", "blue": "Go back."}) == ["Go back."]
    assert shown(rig)[0] == "It is Smith."


def test_a_choice_after_a_clear_okay_keeps_the_reply_that_offered_it(rig):
    written = {"green": "Okay.", "blue": "2", "green blue": "Okay. 2"}
    assert call(rig, written, is_sure=True) == ["2"]
    assert shown(rig)[::2] == ["It is Smith.", "2"]


def test_i_see_does_not_stop_the_reply_when_it_is_written_as_letters(rig):
    assert call(rig, {"green": "I. C."}, ["green"]) == []


@pytest.mark.parametrize("rig", ["silence"], indirect=True)
@pytest.mark.parametrize(("first", "is_whole"), [("What do you have?", True), ("I have", False)])
def test_a_question_is_not_broken_off_at_a_word_that_would_leave_a_statement_open(
    rig, first, is_whole
):
    call(rig, {"green": "Sounds fine."}, ["green"], first=first)
    assert (shown(rig)[0] == first) == is_whole


def test_a_time_of_day_is_not_taken_for_a_spelling(rig):
    assert call(rig, {"green": "Oh."}, ["green"], first="At 2 p.m.") == []
    assert final_utterances(rig)[1].earlier_pcm == b""


@pytest.mark.parametrize("rig", ["silence"], indirect=True)
def test_a_backchannel_that_begins_like_a_digit_does_not_go_on_with_a_number(rig):
    assert call(rig, {"green": "Thanks."}, ["green"], first="For two.", probed=["Seven."]) == []


@pytest.mark.parametrize("rig", ["silence"], indirect=True)
def test_a_nine_that_is_half_heard_as_no_goes_on_with_a_number(rig):
    call(rig, {"green": "Nine."}, ["green"], first="It is two.", probed=["Nine.", *["No."] * 9])
    assert shown(rig) == ["It is two. Nine."]


def test_the_recogniser_hears_the_letters_that_a_sound_may_follow(rig):
    call(rig, {"green": "M."})
    sentence, first, second = final_utterances(rig)[:3]
    assert (sentence.earlier_pcm, first.earlier_pcm) == (b"", b"")
    assert second.earlier_text == "It is Smith. M."
    assert first.pcm[:8000] in second.earlier_pcm


def test_a_recording_has_only_a_fingerprint_of_the_earlier_speech():
    [job] = named_effects([StartJob(1, Utterance(b"ab", earlier_pcm=b"cdef"), 0, 0, None)])
    assert job["payload"]["earlier_pcm"]["size"] == 4
