"""Short answers over a reply, and turns that the agent cut into, in virtual time."""

from unittest.mock import Mock

import pytest

from duplex.pipeline.chunks import End
from duplex.session import events
from duplex.session.core import Close
from duplex.session.events import AudioDelta, Respond, ResponseEnded, Transcribed
from duplex.session.languages.english import ENGLISH
from duplex.session.turns import end_of_turn
from duplex.session.turns.end_of_turn import reason_to_wait
from duplex.stage.payloads import Completeness, Prompt, Thresholds, Transcript, Utterance
from tests.session.rig import Rig
from tests.support import tones

STATEMENT = tones.COUNTING + "."


@pytest.fixture(params=[False, True], ids=["realtime", "native"])
def rig(request):
    return Rig(client_can_pause=request.param)


def over(rig, text, at_ms, *sounds):
    """Make sounds so far into an exact text, each of whose words takes 250 ms."""
    rig.send(Respond(say=text))
    rig.play_until(AudioDelta)
    rig.play(at_ms, *sounds, 9000)
    return [event.text for event in rig.all(Transcribed)]


def recognised_as(rig, confidence=0.3, no_speech=0.2, **transcripts):
    """Have the recogniser write something else, with doubt, for these toy words."""
    usual = rig._outputs

    def outputs(job, payload):
        heard = usual(job, payload)
        if isinstance(payload, Utterance) and heard[0].text in transcripts:
            return [Transcript(transcripts[heard[0].text], confidence, no_speech), End()]
        return heard

    rig._outputs = outputs


@pytest.mark.parametrize(
    ("text", "at_ms"),
    [
        (f"{tones.COUNTING}?", 4100),
        (f"{tones.COUNTING}?", 3400),
        (f"one two three four? {STATEMENT}", 1100),
        (f"one two three four? {STATEMENT}", 2000),
        (f"one two three four?” {STATEMENT}", 1100),
        (f"let me know four. {STATEMENT}", 1100),
        (f"say yes to book. {STATEMENT}", 1100),
        (f"let me know if Dr. {STATEMENT} {STATEMENT}", 5500),
        (f"let me know if 9 a.m. {STATEMENT} {STATEMENT}", 5800),
        (f"one two three four, or {tones.COUNTING}?", 1100),
        (f"four if you like. {STATEMENT}", 1100),
        (STATEMENT, 4100),
    ],
)
def test_a_yes_that_does_not_stop_the_reply_is_answered_if_it_was_an_answer(rig, text, at_ms):
    assert over(rig, text, at_ms, "yeah") == ["yeah"]
    first, second = rig.all(ResponseEnded)
    assert (first.status, first.text, second.text) == ("completed", text, "you said yeah")


@pytest.mark.parametrize(
    "text",
    [
        *(STATEMENT, f"{tones.COUNTING}?", f"one two three. {STATEMENT}"),
        *(f"one two three, {tones.COUNTING}?", f"one two three, or {STATEMENT}"),
    ],
)
def test_a_yes_far_from_any_question_makes_no_turn_but_is_recorded(rig, text):
    assert over(rig, text, 1000, "yeah") == []
    assert [(each.text, "answered" in each.reason) for each in rig.set_aside] == [("yeah", True)]


def test_a_request_that_ends_in_a_short_name_does_not_run_on_into_the_next_sentence(rig):
    assert over(rig, f"let me know, Anna. {STATEMENT} {STATEMENT}", 5500, "yeah") == []


@pytest.mark.parametrize(("pause_ms", "text"), [(1000, "yeah"), (0, "")], ids=["kept", "unread"])
def test_a_sound_over_a_reply_is_recorded_if_the_caller_hangs_up_first(rig, pause_ms, text):
    rig.send(Respond(say=f"{tones.COUNTING}?"))
    rig.play_until(AudioDelta)
    rig.play(1000, "yeah", pause_ms)
    assert not rig.set_aside
    rig.send(Close("caller_hung_up"))
    [sound] = rig.set_aside
    assert (sound.text, sound.reason) == (text, "the call ended first")
    assert sound.span_ms[0] < 1200 < sound.span_ms[1]


def test_a_turn_that_a_hang_up_cuts_off_is_recorded(rig):
    rig.play("my name is")
    rig.send(Close("caller_hung_up"))
    assert [each.reason for each in rig.set_aside] == ["the call ended first"]


@pytest.mark.parametrize("written", ["Uh-huh.", "Oh, huh.", "Mm-hmm."])
def test_a_hum_of_agreement_at_the_end_of_a_question_is_an_answer(rig, written):
    recognised_as(rig, confidence=0.55, yeah=written)
    assert over(rig, f"{tones.COUNTING}?", 4100, "yeah") == [written]


def test_a_cough_at_the_end_of_a_question_is_no_answer(rig):
    assert over(rig, f"{tones.COUNTING}?", 4100, tones.cough()) == []
    assert [each.reason for each in rig.set_aside] == ["it had no clear words"]


def test_an_answer_is_kept_when_the_caller_goes_on_to_interrupt(rig):
    said = over(rig, f"one two three four? {STATEMENT}", 1100, "yeah", 1200, "red green")
    assert said == ["yeah", "red green"]
    assert rig.all(ResponseEnded)[-1].text == "you said yeah red green"


@pytest.mark.parametrize("pause_ms", [600, 900, 1200, 1500])
def test_a_number_that_the_agent_cut_into_reaches_the_model_in_one_piece(rig, pause_ms):
    recognised_as(rig, red="It is area code 512", green="555", blue="0199")
    rig.play("red", pause_ms, "green", pause_ms, "blue", 6000)
    whole = "It is area code 512 555 0199"
    assert rig.history()[:2] == [whole, f"you said {whole}"]


@pytest.fixture
def long_replies(monkeypatch):
    monkeypatch.setattr(tones, "answer", lambda messages: STATEMENT)


@pytest.mark.usefixtures("long_replies")
@pytest.mark.parametrize(
    "groups", [("415", "Oh.", "7-7"), ("It is B-R.", "O", "M."), ("B", "A", "H"), ("512", "", "7")]
)
def test_digits_and_letters_that_look_like_hums_go_on_with_a_dictation(rig, groups):
    written = dict(zip(("red", "green", "blue"), groups, strict=True))
    recognised_as(rig, 0.5, **written, **{"green blue": groups[2]})
    rig.play("red", 1300, "green", 1300, "blue", 1500)
    assert [event.text for event in rig.all(Transcribed)] == [*filter(None, groups)]


@pytest.mark.usefixtures("long_replies")
@pytest.mark.parametrize("written", ["Oh", "I", "Ahem."])
def test_a_cough_after_a_number_is_not_added_to_it(rig, written):
    recognised_as(rig, red="415", green=written)
    rig.play("red", 1300, "green", 1500)
    assert [event.text for event in rig.all(Transcribed)] == ["415"]


@pytest.mark.usefixtures("long_replies")
@pytest.mark.parametrize(
    ("groups", "hint"),
    [
        (("It is", "4"), "Zero. Oh. One. Two. Three. Four. Five. Six. Seven. Eight. Nine."),
        (("It is spelled K.", "O."), "It is spelled K. O."),
        (("It is", "my"), f"{ENGLISH.hint_after('4')} It is my"),
    ],
)
def test_the_recogniser_is_told_what_a_dictation_leads_it_to_expect(rig, groups, hint):
    recognised_as(rig, 0.5, red=groups[0], green=groups[1])
    rig.play("red", 1300, "green", 1300, "blue", 300)
    assert [each for each in rig.started if isinstance(each, Utterance)][-1].hint == hint


@pytest.mark.parametrize(("written", "stops"), [("S.", True), ("7", True), ("I", False)])
def test_a_lone_letter_or_digit_stops_a_reply_with_less_confidence_than_a_word_needs(
    rig, written, stops
):
    recognised_as(rig, 0.55, 0, red=written)
    assert over(rig, STATEMENT, 1000, "red") == [written] * stops


@pytest.mark.parametrize("digits", ["555", "7.7.", "five five"])
def test_a_run_of_one_digit_stops_a_reply_as_any_other_number_does(rig, digits):
    recognised_as(rig, 0.5, red=digits)
    assert over(rig, STATEMENT, 1000, "red") == [digits]


@pytest.mark.parametrize(
    ("said", "no_speech", "stops"),
    [("red green", 0, False), ("red green blue", 0, True), ("red green blue", 0.5, False)],
)
def test_doubtful_words_stop_a_reply_if_they_go_on(rig, said, no_speech, stops):
    rig.doubt = {"confidence": 0.2, "no_speech": no_speech}
    assert over(rig, STATEMENT, 1000, said) == [said] * stops


@pytest.mark.parametrize(
    "begun", ["B.", "It is spelled K.", "My last name is spelled B-R", "It's K.", "Smith, S."]
)
def test_a_semantic_turn_waits_after_the_first_letters_of_a_spelling(begun):
    rig = Rig()
    rig.configure(turn_detection="semantic")
    recognised_as(rig, 0.9, red=begun)
    rig.play("red", 1200, "green", 3000)
    assert [event.text for event in rig.all(Transcribed)] == ["red green"]


@pytest.mark.parametrize("whole", ["Plan B.", "Vitamin C", "维生素C。", "At five p.m."])
def test_a_semantic_turn_that_only_ends_in_a_letter_is_not_taken_for_a_spelling(whole):
    rig = Rig()
    rig.configure(turn_detection="semantic")
    recognised_as(rig, 0.9, red=whole)
    rig.play("red", 700)
    assert [event.text for event in rig.all(Transcribed)] == [whole]


def test_the_words_before_a_pause_are_classified_once(monkeypatch):
    monkeypatch.setattr(end_of_turn, "reason_to_wait", classify := Mock(return_value="dangling"))
    rig = Rig()
    rig.configure(turn_detection="semantic")
    rig.play("red", 2000, "green", 2000)
    assert [call.args[0].text for call in classify.call_args_list] == ["red", "red green"]


def test_a_doubtful_word_just_as_the_reply_begins_is_more_of_the_turn(rig):
    recognised_as(rig, green="Barakat")
    rig.play("count", 700, "green", 6000)
    assert rig.history()[0] == "count Barakat"


def test_a_semantic_turn_waits_through_the_pauses_of_a_dictation():
    rig = Rig()
    rig.configure(turn_detection="semantic")
    recognised_as(rig, red="My number is 512.", **{"red green": "It is B-A-R."})
    rig.play("red", 1200, "green", 1200, "blue", 3000)
    assert [event.text for event in rig.all(Transcribed)] == ["red green blue"]


@pytest.mark.parametrize(
    ("said_before", "probability", "waits_ms"),
    [("Where to?", 0.9, 350), ("Hello.", 0.9, 400), ("Where to?", 0.001, 2000)],
)
def test_the_wait_follows_the_agents_question_and_the_models_verdict(
    said_before, probability, waits_ms
):
    rig = Rig()
    rig.delays_s |= {Utterance: 0.05, Prompt: 0.05}
    usual = rig._outputs
    rig._outputs = lambda job, payload: [
        *[Completeness(probability, 0.01)] * isinstance(payload, Prompt),
        *usual(job, payload),
    ]
    rig.configure(turn_detection="semantic")
    rig.send(events.AddItem("assistant", said_before))
    rig.play("red")
    assert rig.play_until(events.SpeechStopped).end_ms - 250 == pytest.approx(waits_ms, abs=48)


@pytest.mark.parametrize(
    ("text", "confidence", "may_end", "reason"),
    [
        ("No, thanks.", 0.9, False, "answer"),
        ("Please repeat.", 0.9, False, "answer"),
        ("No, not Monday.", 0.9, False, "unlikely"),
        ("Yes.", 0.5, True, "answer"),
        ("Bye!", 0.5, True, "doubtful"),  # the "my" of "my name is"
        ("Bye!", 0.9, True, "answer"),
    ],
)
def test_a_stock_answer_needs_less_evidence_than_other_words(text, confidence, may_end, reason):
    heard = Mock(text=text, confidence=confidence, thresholds=Thresholds())
    assert reason_to_wait(heard, ENGLISH, may_end=may_end, said_before="Anything else?") == reason


def test_a_time_of_day_is_not_taken_for_a_spelling():
    rig = Rig(punctuation={"red": " at 9 a.m."})
    rig.configure(turn_detection="semantic")
    rig.play("red")
    assert rig.play_until(events.SpeechStopped).end_ms < 1400


def test_words_that_the_recogniser_left_out_are_recorded(rig):
    usual = rig._outputs
    rig._outputs = lambda job, payload: (
        [Transcript("", discarded="Thanks for watching."), End()]
        if isinstance(payload, Utterance)
        else usual(job, payload)
    )
    rig.play("red", 1500)
    assert [each.text for each in rig.set_aside] == ["Thanks for watching."]


def test_a_chinese_stop_word_ends_a_reply_and_a_chinese_backchannel_does_not():
    rig = Rig(**{"session.language": "zh"})
    usual, words = rig._outputs, {"red": "嗯，好的。", "green": "等一下。"}
    rig._outputs = lambda job, payload: [
        Transcript(words.get(each.text, "")) if isinstance(each, Transcript) else each
        for each in usual(job, payload)
    ]
    assert over(rig, f"{STATEMENT} {STATEMENT}", 1000, "red", 1500, "green") == ["等一下。"]


def test_a_streaming_recogniser_is_sent_a_turn_as_it_grows_and_no_partial_is_shown_unasked():
    rig = Rig(**{"stages.asr.kind": "tests.support.scripted:StreamingAsr"})
    rig.play(1000, f"{tones.COUNTING} " * 3, 1000)
    *partials, final = [each for each in rig.started if isinstance(each, Utterance)]
    assert (len(partials) > 40, final.partial, rig.all(events.PartialTranscript)) == (
        True,
        False,
        [],
    )
    assert {(each.partial, each.start) for each in partials} == {(True, final.start)}
    assert all(final.pcm.startswith(each.pcm) for each in partials)


@pytest.mark.parametrize(("confidence", "waits_ms"), [(0.9, 400), (0.35, 1000)])
def test_a_lone_word_that_the_recogniser_doubts_may_be_the_start_of_more(confidence, waits_ms):
    rig = Rig()
    rig.delays_s |= {Utterance: 0.05, Prompt: 0.05}
    usual = rig._outputs
    rig._outputs = lambda job, payload: [
        Transcript("Bye", confidence, 0) if isinstance(each, Transcript) else each
        for each in usual(job, payload)
    ]
    rig.configure(turn_detection="semantic")
    rig.play("red")
    assert rig.play_until(events.SpeechStopped).end_ms - 250 == pytest.approx(waits_ms, abs=48)


@pytest.mark.parametrize("text", ["It expires in twelve.", "Two five thirty.", "Eight hundred."])
def test_a_turn_that_ends_in_the_name_of_any_number_may_go_on(text):
    assert end_of_turn.is_broken_off(text, ENGLISH)
    assert not end_of_turn.is_broken_off(f"{text} Thanks.", ENGLISH)
