"""Speculation, end of turn and barge-in, in virtual time."""

import numpy as np
import pytest

from duplex.audio.formats import to_pcm16
from duplex.session import events
from duplex.session.core import Link
from duplex.session.events import AudioDelta, ResponseEnded, ResponseStarted, SpeechStarted
from duplex.stage.payloads import Prompt, Utterance
from tests.session.rig import Rig
from tests.support import tones


@pytest.fixture(params=[False, True], ids=["realtime", "native"])
def rig(request):
    return Rig(client_can_pause=request.param)


def answers(rig):
    return [(event.status, event.text) for event in rig.all(ResponseEnded)]


def counting_for(rig, ms):
    """Ask for a long reply, and listen to so much of it. Return its first audio."""
    rig.play("count")
    first = rig.play_until(AudioDelta)
    rig.play(ms)
    return first


def prompts(rig):
    return [p.messages[-1].text for p in rig.started if isinstance(p, Prompt) and p.max_tokens != 0]


def test_a_speculated_answer_plays_the_moment_the_turn_ends(rig):
    rig.play("red")
    first = rig.play_until(AudioDelta)
    assert rig.time_of(first) == rig.time_of(rig.all(events.SpeechStopped)[0])
    assert prompts(rig) == ["red"]
    [latency] = rig.all(events.Latency)
    assert latency.total_ms == pytest.approx(500, abs=40)
    assert [span.stage for span in latency.spans] == ["turn", "asr", "llm", "tts"]


def test_a_speculation_that_is_overtaken_leaves_no_trace():
    eager, plain = Rig(), Rig(**{"turns.speculate": False})
    for rig in (eager, plain):
        rig.play("my name is", 450, "ada", 4000)
    assert (prompts(eager), prompts(plain)) == (
        ["my name is", "my name is ada"],
        ["my name is ada"],
    )
    shown = [
        [e for e in rig.events if not isinstance(e, AudioDelta | events.Latency)]
        for rig in (eager, plain)
    ]
    assert shown[0] == shown[1]


def test_a_speculation_is_not_used_if_its_prompt_has_changed(rig):
    rig.play("red", 400)
    rig.configure(speak=False)
    rig.play(1500)
    assert (answers(rig), rig.all(AudioDelta)) == ([("completed", "you said red")], [])


@pytest.mark.parametrize(
    ("said", "eagerness", "waits_ms"),
    [
        ("what time is it", "medium", 250),
        ("what time", "medium", 400),
        ("hello", "medium", 400),
        ("red green", "medium", 400),
        ("red green blue red green", "medium", 1000),
        ("one two", "medium", 1600),
        ("my name is", "high", 2000),
        ("my name is", "medium", 4000),
        ("my name is", "low", 8000),
    ],
)
def test_a_semantic_turn_ends_sooner_or_later_by_its_words(said, eagerness, waits_ms):
    rig = Rig(punctuation={"what time is it": "?", "what time": "?", "red green": "."})
    rig.configure(turn_detection="semantic", eagerness=eagerness)
    rig.play(said)
    stopped = rig.play_until(events.SpeechStopped)
    assert stopped.end_ms - 250 * len(said.split()) == pytest.approx(waits_ms, abs=64)


def test_a_caller_who_returns_a_greeting_has_time_to_say_why_they_called():
    rig = Rig()
    rig.configure(turn_detection="semantic")
    rig.send(events.AddItem("assistant", "Elm Street Dental."))
    rig.play("hello", 800, "my name is ada")
    assert rig.play_until(events.Transcribed).text == "hello my name is ada"


def test_an_audio_judge_can_hold_back_a_question_that_reads_as_finished():
    edges = [*Rig().config.pipeline.edges, "session -> judge -> session"]
    judged = {"turns.audio_judge": True, "stages.judge.kind": "smart-turn", "pipeline.edges": edges}
    rig = Rig(punctuation={"what time": "?"}, **judged)
    rig.configure(turn_detection="semantic")
    rig.play("what time", 700, "is it")
    assert rig.play_until(ResponseEnded).text == "you said what time is it"


@pytest.mark.parametrize("recogniser_s", [0.15, 1.5])
def test_a_cough_after_a_question_leaves_one_full_answer(rig, recogniser_s):
    rig.delays_s[Utterance] = recogniser_s
    rig.play("red green", 600, tones.cough(), 6000)
    assert answers(rig) == [("completed", "you said red green")]


@pytest.mark.parametrize(
    "sound",
    [
        tones.speak("mhmm", word_ms=300),
        tones.speak("yeah"),
        tones.cough(),
        tones.speak("thank you"),
    ],
)
def test_a_backchannel_pauses_the_reply_which_then_finishes_whole(rig, sound):
    first = counting_for(rig, 1000)
    rig.play(sound, 6000)
    assert answers(rig) == [("completed", tones.COUNTING)]
    np.testing.assert_array_equal(rig.audio(first.response_id), rig.undisturbed_count())
    assert len(rig.all(SpeechStarted)) == 1
    pauses = [type(event) for event in rig.all(events.Paused | events.Resumed | events.Cleared)]
    assert pauses == ([events.Paused, events.Resumed] if rig.client_can_pause else [])


@pytest.mark.parametrize("said", ["stop", "no", "wait", "red", "yeah red green"])
def test_real_words_pause_the_reply_at_once_and_then_end_it(rig, said):
    first = counting_for(rig, 1000)
    spoke_at = rig.now
    rig.play(said, 3000)
    assert [status for status, _ in answers(rig)] == ["cancelled", "completed"]
    assert answers(rig)[1][1] == f"you said {said}"
    old = [delta for delta in rig.all(AudioDelta) if delta.response_id == first.response_id]
    assert rig.time_of(old[-1]) < spoke_at + 0.1 < rig.time_of(rig.all(SpeechStarted)[1])


def test_a_long_interruption_is_confirmed_before_it_is_over(rig):
    counting_for(rig, 1000)
    rig.play("red green blue red green blue")
    assert answers(rig)[0][0] == "cancelled"


def test_yeah_is_a_turn_while_the_agent_is_silent_or_still_thinking(rig):
    rig.play("yeah", 3000)
    rig.delays_s[Prompt] = 2
    rig.play("red", 800, "yeah", 6000)
    assert answers(rig) == [
        ("completed", "you said yeah"),
        ("cancelled", ""),
        ("completed", "you said red yeah"),
    ]


def test_what_a_recogniser_doubts_is_not_a_word(rig):
    first = counting_for(rig, 1000)
    rig.doubt = {"confidence": 0.45, "no_speech": 0.2}
    rig.play("no", 600, "red green", 6000)
    assert [(e.response_id, e.status) for e in rig.all(ResponseEnded)] == [
        (first.response_id, "completed")
    ]


@pytest.mark.parametrize("pause_ms", range(300, 1201, 75))
def test_whatever_the_pause_in_a_sentence_the_last_reply_has_seen_both_parts(rig, pause_ms):
    rig.play("my name is", pause_ms, "ada", 4000)
    assert len(rig.all(ResponseStarted)) == len(rig.all(ResponseEnded))
    assert answers(rig)[-1][0] == "completed"
    history = rig.history()
    assert history[0].startswith("my name is")
    assert history[-2].endswith("ada")


def test_with_a_late_recogniser_no_more_of_the_old_reply_is_sent(rig):
    first = counting_for(rig, 1000)
    rig.delays_s[Utterance] = 3
    rig.play("red")
    sent = len(rig.audio(first.response_id))
    rig.play(" ".join(["green blue"] * 6), 12000)
    assert len(rig.audio(first.response_id)) == sent
    assert answers(rig)[1] == ("completed", "you said red" + " green blue" * 6)


def test_a_recogniser_that_fails_gives_the_floor_to_the_caller(rig):
    counting_for(rig, 1000)
    rig.failing = {Utterance}
    rig.play("red", 5000)
    assert [status for status, _ in answers(rig)] == ["cancelled", "failed"]


def test_the_pauses_of_a_long_turn_do_not_add_up_the_delays_of_a_slow_recogniser(rig):
    rig.configure(turn_detection="semantic")
    rig.delays_s[Utterance] = 2
    rig.play(*["one", 600] * 9, "two")
    ended_at = rig.now
    heard = rig.play_until(events.Transcribed)
    assert heard.text == "one " * 9 + "two"
    assert rig.time_of(heard) - ended_at < 2.2


def test_a_late_transcript_of_the_answered_turn_cancels_nothing(rig):
    rig.delays_s[Utterance] = 1
    rig.play("red green")
    rig.play_until(events.SpeechStopped)
    rig.send(events.Respond())
    rig.play(4000)
    assert answers(rig) == [("completed", "you said red green")]


def test_endless_noise_does_not_hold_the_reply_for_ever(rig):
    counting_for(rig, 1000)
    rig.play(tones.cough(9000))
    assert answers(rig) == [("completed", tones.COUNTING)]


def test_echo_makes_no_turn_and_pauses_once_and_the_caller_can_still_interrupt(rig):
    rig.echo = 0.150, 0.3
    counting_for(rig, 8000)
    assert answers(rig) == [("completed", tones.COUNTING)]
    assert len(rig.all(SpeechStarted)) == 1
    assert len(rig.all(events.Paused)) == rig.client_can_pause
    counting_for(rig, 1000)
    rig.play("stop", 600)
    assert answers(rig)[1][0] == "cancelled"


@pytest.mark.parametrize(
    ("settings", "delay_s"), [({"interruptible": False}, 0.15), ({"max_tokens": 1}, 0.3)]
)
def test_echo_that_cannot_pause_a_reply_makes_no_turn_either(rig, settings, delay_s):
    rig.configure(**settings)
    rig.echo = delay_s, 0.1
    rig.play("red", 5000)
    assert len(rig.all(SpeechStarted)) == 1


def test_yeah_over_the_last_syllable_of_a_reply_is_an_answer(rig):
    counting_for(rig, 4800)
    rig.play("yeah", 3000)
    assert answers(rig)[-1] == ("completed", "you said yeah")


def test_a_truncate_is_not_undone_by_the_ack_that_follows_its_clear(rig):
    first = counting_for(rig, 2000)
    rig.send(events.Truncate(rig.all(ResponseStarted)[0].item_id, 300))
    rig.send(events.Played(first.response_id, 2000, epoch=1))
    assert rig.history() == ["count", "one"]


@pytest.mark.parametrize("client", ["says nothing", "truncates", "acks"])
def test_after_a_barge_in_history_holds_what_was_played(rig, client):
    first = counting_for(rig, 2000)
    item_id = rig.all(ResponseStarted)[0].item_id
    rig.play("stop")
    while not rig.all(ResponseEnded):
        rig.play(20)
    heard = tones.hear(rig.speaker)
    if client == "truncates":
        rig.send(events.Truncate(item_id, 1500))
    elif client == "acks":
        rig.send(events.Played(first.response_id, 500, epoch=0))  # crossed the cancel: harmless
        rig.send(events.Played(first.response_id, 1500, epoch=1))
    rig.play(3000)
    assert rig.history()[1] == (
        heard if client == "says nothing" else "one two three four five six"
    )
    assert not rig.all(events.Rejected)


def test_an_ack_that_crosses_a_new_commit_is_harmless(rig):
    rig.play("red", 2500, "blue", 520)
    rig.send(events.Played(rig.all(ResponseStarted)[0].response_id, 100))
    rig.send(events.Played("unknown", 100))
    rig.play(2000)
    assert not rig.all(events.Rejected)
    assert rig.history() == ["red", "you said red", "blue", "you said blue"]


def test_sending_follows_the_acks_and_waits_when_they_stop_but_not_for_ever():
    rig = Rig(client_can_pause=True, **{"server.resume_grace_s": 5})
    first = counting_for(rig, 500)
    rig.send(events.Played(first.response_id, 100))
    rig.play(4000)
    assert len(rig.audio(first.response_id)) / 24 == pytest.approx(100 + 1000 + 300, abs=1)
    assert rig.play_until(ResponseEnded).status == "completed"
    never_acked = counting_for(rig, 4000)
    assert len(rig.audio(never_acked.response_id)) / 24 == pytest.approx(1000 + 300, abs=1)


def test_while_the_link_is_down_playback_waits_and_the_turn_stays_open():
    rig = Rig(client_can_pause=True)
    first = counting_for(rig, 500)
    for rest in ((6000, "my name"), ("is ada", 3000)):
        sent = len(rig.events)
        rig.send(Link(up=False))
        rig.wait(10)
        assert len(rig.events) == sent
        rig.send(Link(up=True))
        rig.play(*rest)
    assert tones.hear(rig.audio(first.response_id)) == tones.COUNTING
    assert answers(rig)[1] == ("completed", "you said my name is ada")


@pytest.mark.parametrize("encoding", ["pcm16", "pcmu", "pcma"])
def test_one_very_short_word_is_answered(rig, encoding):
    rig.configure(input_format={"encoding": encoding, "rate_hz": 8000})
    rig.play(tones.speak("red", 8000, word_ms=160), 600)
    assert rig.all(AudioDelta)


def test_the_first_word_survives_a_slow_detector(rig):
    rig.deaf_until_ms = 1250
    rig.play(1000, "one two three")
    assert rig.play_until(events.Transcribed).text == "one two three"


def test_the_idle_timeout_fires_after_a_reply_a_noise_and_silence(rig):
    rig.configure(idle_timeout_ms=2000)
    rig.play(3000, "red", 2000, tones.cough())
    assert not rig.all(events.TimedOut)
    timed_out = rig.play_until(events.TimedOut)
    assert timed_out.end_ms - timed_out.start_ms == pytest.approx(2000, abs=32)
    assert rig.all(events.OutputAdded)[1].previous_id == timed_out.item_id


def test_a_client_that_stops_sending_in_mid_turn_is_still_answered(rig):
    rig.play("red green")
    rig.wait(6)
    assert answers(rig) == [("completed", "you said red green")]


@pytest.mark.parametrize("detection", ["silence", "semantic"])
def test_the_turns_do_not_depend_on_how_the_audio_is_cut(detection):
    sounds = [
        tones.speak("my name is"),
        tones.silence(700),
        tones.speak("ada"),
        tones.silence(5000),
    ]
    pcm, results = to_pcm16(np.concatenate(sounds * 2)), []
    for size in (333, 960, 4801, 48000, len(pcm)):
        rig = Rig()
        rig.configure(turn_detection=detection, auto_respond=False)
        for at in range(0, len(pcm), size):
            rig.send(events.AppendAudio(pcm[at : at + size]))
            rig.wait(size / 48000)
        times = [event.start_ms for event in rig.all(SpeechStarted)]
        times += [event.end_ms for event in rig.all(events.SpeechStopped)]
        results.append((times, [event.text for event in rig.all(events.Transcribed)]))
    assert len(results[0][1]) == (4 if detection == "silence" else 2)
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize(("start", "rest"), [("what", "time is it"), ("what time", "is it")])
def test_a_breath_after_the_start_of_a_question_does_not_end_the_turn(start, rest):
    rig = Rig(punctuation={start: "?"})
    rig.configure(turn_detection="semantic")
    rig.play(start, 320, rest)
    assert rig.play_until(events.Transcribed).text == "what time is it"
