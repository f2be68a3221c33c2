import numpy as np
import pytest

from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.pipeline.chunks import Failed
from duplex.session import events
from duplex.session.core import Link
from duplex.stage import payloads
from tests.session.rig import Rig
from tests.support import tones
from tests.support.serving import SCRIPTED_LEAD

DETECTOR = {"stages.vad.kind": "tests.support.scripted:Vad"}
RECOGNISER = {"stages.asr.kind": "tests.support.scripted:Asr"}


def led(*branches, **options):
    keys = [key for branch in branches for key in branch]
    names = ["model", *(key.split(".")[1] for key in keys)]
    options["pipeline.edges"] = [f"session -> {name} -> session" for name in names]
    for branch in branches:
        options |= branch
    return Rig(config=SCRIPTED_LEAD[1], **options)


def sounds(rig):
    return [each.pcm for each in rig.fed if isinstance(each, payloads.Sound)]


def heard(rig):
    return tones.hear(from_pcm16(b"".join(sounds(rig))))


def test_what_the_model_says_becomes_a_response_and_its_silence_does_not():
    rig = led()
    rig.play(1000, "hello")
    ended = rig.play_until(events.ResponseEnded)
    rig.play(3000)
    assert (ended.status, ended.text, ended.turn) == ("completed", "you said hello", 1)
    assert tones.hear(rig.audio(ended.response_id)) == "you said hello"
    assert ended.stalled_ms == 0
    assert len(rig.all(events.ResponseStarted)) == 1
    assert rig.all(events.Opened)[0].model_leads
    assert not rig.all(events.Ambience)


def test_a_turnless_client_gets_every_frame_of_the_model_once():
    rig = led(continuous=True)
    rig.play(500, "hello", 4000)
    rig.wait(0.1)
    given = sum(len(each.audio) for each in rig.all(events.Ambience | events.AudioDelta))
    assert given == sum(map(len, sounds(rig)))


def test_a_caller_who_stops_sending_is_silent_and_the_agent_talks_on():
    rig = led()
    rig.play("count")
    rig.wait(8)
    [ended] = rig.all(events.ResponseEnded)
    assert (ended.text, ended.stalled_ms) == (tones.COUNTING, 0)
    assert len(sounds(rig)) == pytest.approx(rig.now / 0.08, abs=5)


def test_a_file_that_is_sent_at_once_is_heard_whole_and_in_real_time():
    rig = led()
    pcm = to_pcm16(np.concatenate([tones.speak("one two"), tones.silence(160), tones.speak("red")]))
    rig.send(events.AppendAudio(pcm * 4))
    rig.wait(1)
    assert len(sounds(rig)) <= 14
    rig.wait(4)
    assert b"".join(sounds(rig)).startswith(pcm * 4)


def test_the_delay_after_a_network_stall_is_won_back_in_the_next_pause():
    def answer_delay_s(stall_s):
        rig = led()
        rig.play(1000)
        rig.wait(stall_s)
        rig.send(events.AppendAudio(bytes(round(48000 * stall_s))))
        rig.play(500, "hello")
        asked_at = rig.now
        return rig.time_of(rig.play_until(events.AudioDelta)) - asked_at

    assert answer_delay_s(1.5) == pytest.approx(answer_delay_s(0), abs=0.1)


def test_what_is_said_while_the_model_reads_its_prompt_is_not_lost():
    rig = led()
    rig.delays_s[payloads.Briefing] = 2
    rig.play("my name is ada", 3000)
    assert heard(rig) == "my name is ada"


def test_a_slow_model_falls_only_so_far_behind_and_that_is_reported():
    rig = led()
    rig.delays_s[payloads.Sound] = 2
    rig.play(20_000)
    rig.wait(0.1)
    dropped_ms = sum(each.dropped_ms for each in rig.all(events.Lagging))
    assert len(sounds(rig)) <= 8 * 11
    assert 8000 < dropped_ms < 14_000
    assert len(rig.all(events.Lagging)) <= 4


def test_a_cancel_hushes_the_model_and_nothing_stale_follows():
    rig = led()
    rig.play("count", 1500)
    rig.send(events.CancelResponse())
    sent = len(rig.all(events.AudioDelta))
    rig.play(3000)
    [ended] = rig.all(events.ResponseEnded)
    assert ended.status == "cancelled"
    assert ended.text.startswith("one two")
    assert len(rig.all(events.AudioDelta)) == sent
    assert rig.events[-1].epoch == 1
    rig.play("hello")
    assert rig.play_until(events.ResponseEnded).text == "you said hello"


def test_asking_for_a_response_gets_a_failed_one_and_no_error():
    rig = led()
    rig.send(events.Commit())
    rig.send(events.Respond())
    [ended] = rig.all(events.ResponseEnded)
    assert ended.status == "failed"
    assert "decides for itself" in ended.reason
    assert not rig.all(events.Rejected)


def test_settings_sent_before_any_audio_make_one_briefing_and_later_ones_another():
    rig = led()
    rig.configure(instructions="hello", sampling={"seed": 7})
    rig.configure(silence_ms=300)
    assert rig.play_until(events.ResponseEnded).text == "hello"
    assert [each.sampling.seed for each in rig.started] == [7]
    rig.configure(instructions="thank you")
    assert rig.play_until(events.ResponseEnded).text == "thank you"
    assert len(rig.jobs) == 1


def test_a_clip_is_the_voice_until_one_is_named():
    rig = led()
    rig.send(events.CloneVoice(to_pcm16(tones.speak("red green blue please"))))
    assert rig.play_until(events.ResponseEnded).text == "red green blue please"
    rig.configure(voice="other")
    assert rig.started[-1].voice == payloads.Voice("other")


@pytest.mark.parametrize(
    ("audio", "cause"),
    [
        (b"", "must last 1 to 30 s"),
        (b"\x10" * 48000 * 31, "must last 1 to 30 s"),
        (b"\x10" * 96001, "whole 16-bit"),
        (bytes(96000), "silent"),
    ],
    ids=["empty", "overlong", "odd", "silent"],
)
def test_a_bad_clip_is_refused(audio, cause):
    rig = led()
    rig.send(events.CloneVoice(audio))
    assert cause in rig.all(events.Rejected)[0].message


def test_the_cascade_says_that_it_cannot_clone():
    rig = Rig()
    rig.send(events.CloneVoice(to_pcm16(tones.speak("one two three four"))))
    assert "cannot clone" in rig.all(events.Rejected)[0].message


def test_a_failed_call_is_told_and_starts_again_from_its_prompt():
    rig = led()
    rig.play("count", 1000)
    rig.failing = {payloads.Sound}
    rig.play(200)
    rig.failing = set()
    rig.play(1000, "hello", 3000)
    failed, answered = rig.all(events.ResponseEnded)
    assert (failed.status, failed.text.split()[0]) == ("failed", "one")
    assert "starts again" in failed.reason
    assert answered.text == "you said hello"
    assert not rig.all(events.Rejected)


def test_a_model_that_comes_back_is_not_behind_by_its_outage_even_in_a_noisy_room():
    rig = led()
    rig.play(1000)
    hum = np.random.default_rng(0).uniform(-0.05, 0.05, 24000 * 20).astype(np.float32)
    rig.failing = {payloads.Sound, payloads.Briefing}
    rig.play(hum)
    rig.failing = set()
    rig.play(hum, np.full(24000 * 3, 0.5, np.float32))
    assert from_pcm16(sounds(rig)[-1]).min() > 0.4
    assert sum(each.dropped_ms for each in rig.all(events.Lagging)) > 17_000


def test_a_model_that_keeps_failing_is_reported_once_and_retried_ever_more_slowly():
    rig = led()
    rig.failing = {payloads.Briefing}
    rig.play(30_000)
    assert [each.code for each in rig.all(events.Rejected)] == ["server_error"]
    assert len(rig.all(events.ResponseEnded)) == 1
    assert len(rig.started) < 10


def test_a_briefing_that_the_model_refuses_is_told_once_and_not_tried_again_until_it_changes():
    rig = led()
    answer, rig._outputs = rig._outputs, lambda *_: [Failed("too long", is_refusal=True)]
    rig.play("stale", 5000)
    assert [(each.code, each.message) for each in rig.all(events.Rejected)] == [
        ("invalid_value", "too long")
    ]
    assert sum(isinstance(each, payloads.Briefing) for each in rig.started) == 1
    rig._outputs = answer
    rig.configure(instructions="Shorter.")
    rig.play(500, "hello", 3000)
    assert [each.text for each in rig.all(events.ResponseEnded)] == ["you said hello"]


def test_the_model_waits_while_the_link_is_down():
    rig = led(client_can_pause=True)
    rig.play("count", 1000)
    rig.send(Link(up=False))
    fed = len(sounds(rig))
    rig.wait(10)
    assert len(sounds(rig)) == fed
    rig.send(Link(up=True))
    assert rig.play_until(events.ResponseEnded).text == tones.COUNTING


def test_an_endless_turn_goes_on_as_new_responses_with_no_word_lost():
    rig = led(**{"lead.max_turn_s": 2})
    rig.play("count", 8000)
    texts = [each.text for each in rig.all(events.ResponseEnded)]
    assert len(texts) == 3
    assert " ".join(texts) == tones.COUNTING
    for started in rig.all(events.ResponseStarted)[1:]:
        assert rig.audio(started.response_id)[:240].any()


def test_a_side_branch_transcribes_the_caller_and_need_not_interrupt():
    rig = led(DETECTOR, RECOGNISER, **{"session.interruptible": False})
    rig.play("count", 1500, "my name is ada", 6000)
    assert [each.text for each in rig.all(events.Transcribed)] == ["count", "my name is ada"]
    assert [each.text for each in rig.all(events.ResponseEnded)] == [tones.COUNTING]


@pytest.mark.parametrize(("said", "status"), [("mhmm", "completed"), ("no stop wait", "cancelled")])
def test_with_only_a_detector_long_speech_interrupts_and_short_does_not(said, status):
    rig = led(DETECTOR, client_can_pause=True)
    rig.play("count", 2000, said, 7000)
    assert rig.all(events.ResponseEnded)[0].status == status
    assert (payloads.Hush() in rig.fed) == (status == "cancelled")
    assert not rig.all(events.Transcribed | events.TranscriptionFailed)


def test_a_model_that_was_woken_hears_every_word_of_the_backlog_and_skips_its_quiet():
    rig = led(has_backlog=True)
    backlog = np.concatenate([tones.silence(10_000), tones.speak("hello"), tones.silence(10_000)])
    rig.send(events.AppendAudio(to_pcm16(backlog)))
    rig.send(Link(up=True))
    rig.play(1000, "red", 500)
    assert heard(rig) == "hello red"
