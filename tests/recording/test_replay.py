import re
import stat

import numpy as np
import pytest
import soundfile

from duplex.audio.formats import AudioFormat, to_pcm16
from duplex.pipeline.chunks import End
from duplex.recording.encoding import named
from duplex.recording.reader import Step, read_recording
from duplex.recording.replay.evidence import Evidence
from duplex.recording.replay.what_if import what_if
from duplex.recording.views.sound import Microphone
from duplex.recording.views.timeline import timeline_of
from duplex.session import events
from duplex.session.core import JobOutput
from duplex.stage import payloads
from tests.recording.recorded import effects_of, record, replay, rewrite
from tests.support import tones


def said(timeline, role):
    return [entry.text for entry in timeline.entries if entry.role == role]


def hesitating(rig):
    rig.configure(silence_ms=800)
    rig.play(200, "my name", 600, "is ada", 3000)


def test_the_conversation_is_printed_with_its_timings(interrupted):
    path, rig = interrupted
    output = replay(path)
    assert re.findall(r"(User|Agent) +(\w+)", output) == [
        ("User", "count"),
        ("Agent", "one"),
        ("User", "stop"),
        ("Agent", "you"),
    ]
    assert f"first audio {rig.all(events.Latency)[0].total_ms} ms (turn 0.." in output
    assert "interrupted" in output


def test_sounds_that_made_no_turn_are_shown_when_they_were_made(tmp_path):
    def script(rig):
        rig.send(events.Respond(say=tones.COUNTING))
        rig.play(1000, "yeah", 1250, tones.cough(), 5000)

    path, _ = record(tmp_path, script)
    _, yeah, cough = timeline_of(read_recording(path).steps).entries
    assert (yeah.role, yeah.text, cough.role) == ("dropped", "yeah", "dropped")
    assert 0.5 < yeah.start < 1 < 1.25 < yeah.end < cough.start < 2.5 < cough.end
    assert "it neither stopped the reply nor answered it" in replay(path)
    assert "The core did the same" in replay(path, "--check")


def test_the_core_does_the_same_again(interrupted):
    assert "The core did the same" in replay(interrupted[0], "--check")


def test_every_kind_of_input_is_replayed_exactly(tmp_path):
    def script(rig):
        tool = {"name": "clock", "parameters": {"type": "object", "required": ["zone"]}}
        rig.configure(tools=[tool], output_format={"encoding": "pcmu", "rate_hz": 8000})
        rig.configure(nonsense=1)
        rig.play("time", 1500)
        rig.send(events.AddItem("user", audio=to_pcm16(tones.speak("red"))))
        context = [events.AddItem("user", "hello")]
        rig.send(events.Respond(context=context, tools=(payloads.Tool("other"),), speak=False))
        rig.play(500)
        rig.failing.add(payloads.Utterance)
        rig.play("blue")
        rig.send(events.Commit())
        rig.play(500)

    path, _ = record(tmp_path, script)
    output = replay(path, "--check")
    assert 'clock {"zone": "red"}' in output
    assert "not transcribed: as scripted" in output
    assert "Transcripts: 3 recorded, 3 now, 3 the same" in replay(path, "--set", "session.speed=1")


def test_the_first_difference_is_shown_with_the_versions(interrupted, tmp_path):
    def change(session, steps):
        session["version"] = "0.0.1"
        for transcribed in effects_of(steps, "transcribed"):
            transcribed["text"] = "other"

    output = replay(rewrite(interrupted[0], tmp_path / "a.mcap", change), "--check", status=1)
    assert "transcribed.text\n    recorded: other\n    replayed: count\n" in output
    assert "Recorded by duplex 0.0.1" in output


def test_a_setting_that_changes_nothing_gives_the_same_call(interrupted):
    recording = read_recording(interrupted[0])
    real, (imagined, _) = timeline_of(recording.steps), what_if(recording, {"session.speed": 1})
    for one, other in zip(real.entries, imagined.entries, strict=True):
        assert (other.text, other.doubt) == (one.text, None)
        assert other.start == pytest.approx(one.start, abs=0.01)


def test_a_reply_that_ran_dry_is_reported_and_is_not_helped_out_by_a_what_if(tmp_path):
    def script(rig):
        rig.play(200, "count")
        rig.play_until(events.AudioDelta)
        rig._agenda = [(at + 4, *rest) for at, *rest in rig._agenda]
        rig.play(4500)

    path, _ = record(tmp_path, script)
    assert re.search(r"stalled for \d", replay(path))
    cut = read_recording(path)
    cut.steps = [step for step in cut.steps if step.now < 4.8]
    imagined, _ = what_if(cut, {"session.speed": 1})
    assert said(imagined, "assistant") == said(timeline_of(cut.steps), "assistant")


def test_a_shorter_window_wins_over_the_clients_and_answers_sooner(tmp_path):
    recording = read_recording(record(tmp_path, hesitating)[0])
    real = timeline_of(recording.steps)
    imagined, _ = what_if(recording, {"session.silence_ms": 700})
    assert said(imagined, "assistant") == said(real, "assistant") == ["you said my name is ada"]
    assert real.entries[1].latency_ms - imagined.entries[1].latency_ms == pytest.approx(100, abs=35)


def test_what_the_recording_cannot_tell_is_marked(tmp_path):
    path, _ = record(tmp_path, hesitating)
    imagined, _ = what_if(read_recording(path), {"session.silence_ms": 300})
    assert said(imagined, "user") == ["my name", "is ada"]
    spoken = [entry for entry in imagined.entries if entry.role != "dropped"]
    assert [bool(entry.doubt) for entry in spoken] == [False, False, True, False]
    assert "the caller had only paused" in replay(path, "--set", "session.silence_ms=300")
    output = replay(path, "--check", "--set", "session.silence_ms=300")
    assert "never transcribed by itself" in output
    assert "cannot tell what is marked ?" in output


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("session.silense_ms=3", 'did you mean "silence_ms"'),
        ("stages.llm.threads=2", "try --against"),
        ("session.language=english", "is not a language"),
        ("session.input_format.rate_hz=8000", "recorded audio"),
        ("silence", "KEY=VALUE"),
    ],
)
def test_a_bad_override_is_one_line(interrupted, assignment, message):
    [line] = replay(interrupted[0], "--set", assignment, status=1).splitlines()
    assert message in line


def test_the_wav_is_what_each_side_heard(interrupted, tmp_path):
    path, rig = interrupted
    replay(path, "--wav", wav := tmp_path / "call.wav")
    left, right = soundfile.read(wav, dtype="float32")[0].T
    assert tones.hear(left) == "count mhmm stop"
    assert tones.hear(right[right != 0]) == tones.hear(rig.speaker[rig.speaker != 0])
    paused, resumed = (rig.time_of(rig.all(kind)[0]) for kind in (events.Paused, events.Resumed))
    assert not right[round(paused * 24000) + 1 : round(resumed * 24000) - 1].any()
    assert np.flatnonzero(left)[0] == pytest.approx(0.2 * 24000, abs=5)
    assert stat.S_IMODE(wav.stat().st_mode) == 0o600


def test_the_wav_honours_a_truncation_and_a_replys_own_format(tmp_path):
    def script(rig):
        telephone = AudioFormat("pcmu", 8000)
        rig.send(events.Respond(say=tones.COUNTING, output_format=telephone))
        rig.play(1500)
        rig.send(events.Truncate(rig.all(events.ResponseStarted)[0].item_id, 500))

    replay(record(tmp_path, script)[0], "--wav", wav := tmp_path / "call.wav")
    assert tones.hear(soundfile.read(wav)[0][:, 1]) == "one two"


def test_a_burst_fills_the_outage_before_it_and_a_mute_stays_a_gap():
    second = bytes(48000)
    microphone = Microphone([(at, AudioFormat(), second) for at in (1, 4, 4, 4, 9)])
    assert [microphone.time_of(at) for at in range(5)] == [0, 1, 2, 3, 8]


def test_the_recording_is_never_overwritten(interrupted, tmp_path):
    assert "the recording itself" in replay(interrupted[0], "--wav", interrupted[0], status=1)
    assert "cannot write" in replay(interrupted[0], "--html", tmp_path / "no" / "a", status=1)


def test_a_callers_text_cannot_steer_the_terminal(tmp_path):
    path, _ = record(
        tmp_path, lambda rig: rig.send(events.AddItem("user", "a\x1b]0;b\x07\x9b\u202e"))
    )
    for arguments in ((), ("--set", "session.speed=2")):
        assert replay(path, *arguments).replace("\n", "").isprintable()


def test_each_job_names_the_samples_that_it_was_given(interrupted):
    steps = read_recording(interrupted[0]).steps
    jobs = [effect for step in steps for effect in step.effects if effect["type"] == "start_job"]
    heard = [job for job in jobs if "pcm" in job["payload"]]
    assert {job["payload"]["type"] for job in heard} == {"audio", "utterance"}
    for job in heard:
        start, end = job["samples"]
        assert 2 * (end - start) == job["payload"]["pcm"]["size"]
        assert start == job["payload"].get("start", start)


def test_a_what_if_answers_a_new_kind_of_job_as_the_same_job_was_answered():
    request = {"type": "novel", "query": "red"}
    outcomes = [payloads.Text("blue"), End()]
    steps = [Step(0, {}, [{"type": "start_job", "job": 1, "payload": request}])]
    steps += [Step(0.5, named(JobOutput(1, outcome)), []) for outcome in outcomes]
    evidence = Evidence(steps)
    assert evidence.answer(request, None, 0).outputs == [(0.5, each) for each in outcomes]
    assert evidence.answer(request | {"query": "green"}, None, 0).outputs == [(0.5, End())]
