"""What a report says, for calls in virtual time."""

import json
from unittest import mock

import pytest
from msgspec.structs import replace

from duplex import load_config
from duplex.config.errors import ConfigError
from duplex.pipeline.priority import Priority
from duplex.recording.privacy import Censor
from duplex.recording.reader import read_recording
from duplex.reports import builder
from duplex.reports.observer import CallReporter, Drafts
from duplex.session import events
from duplex.session.assignment import Assignment
from duplex.session.core import Close, Core, Link
from duplex.stage.payloads import Prompt, Tool, ToolRequest, ToolResult
from tests.recording.recorded import barge_in, record, replay
from tests.support.pictures import image_part
from tests.support.serving import ROOT, SCRIPTED

SCHEMA = {"type": "object", "properties": {"colour": {"type": "string"}}, "required": ["colour"]}
CLINIC = Assignment(
    name="clinic",
    instructions="Be brief.",
    tools=(Tool("clock", "", {"required": ["zone"]}),),
    values={"caller": "+15550100"},
    started_at=1_800_000_000.25,
)
ASKING = replace(CLINIC, report_schema=SCHEMA)


def reported(folder, script, agent=CLINIC, reason="caller_hung_up", **options):
    """Return the live report, which the recording must give too, and the rig and the file."""
    reports, handle = [], Core.handle
    reporter = CallReporter("test", Censor(load_config(SCRIPTED[1])), bool, Drafts(reports.append))

    def observed(core, given, now):
        reporter.note(given, now, effects := handle(core, given, now))
        return effects

    def call(rig):
        script(rig)
        if reason:
            rig.send(Close(reason))
            for _ in range(1000):
                if not rig.core.is_finished:
                    rig.wait(0.1)
            assert rig.core.is_finished
            assert not rig.jobs

    with mock.patch.object(Core, "handle", observed):
        path, rig = record(folder, call, agent=agent, **options)
    reporter.close()
    report = json.loads(reports[0].encode())
    assert json.loads(replay(path, "--json")) == report
    assert "did the same" in replay(path, "--check")
    return report, rig, path


def said(report):
    return [(line["role"], line["text"], line["interrupted"]) for line in report["transcript"]]


def exchange(rig, words="red"):
    rig.play(200, words)
    rig.play_until(events.AudioDelta)
    rig.play_until(events.ResponseEnded)


def test_the_transcript_is_what_was_heard(tmp_path):
    report, rig, _ = reported(tmp_path, barge_in, client_can_pause=True)
    heard = rig.all(events.ResponseEnded)[0].text
    assert "one two" in heard
    assert "ten" not in heard
    assert said(report) == [
        ("caller", "count", False),
        ("agent", heard, True),
        ("caller", "stop", False),
        ("agent", "you said stop", False),
    ]
    assert [each["text"] for each in report["set_aside"]] == ["mhmm"]
    assert (report["agent"], report["values"]) == ("clinic", {"caller": "+15550100"})
    assert (report["started_at"], report["ended"]) == ("2027-01-15T08:00:00.250Z", "caller_hung_up")
    assert report["duration_s"] == pytest.approx(rig.now, abs=0.001)
    waits = [each.total_ms for each in rig.all(events.Latency)]
    assert [each["wait_ms"] for each in report["timings"]["waits"]] == waits
    assert report["timings"]["worst_wait_ms"] == max(waits)
    assert (report["fields"], report["fields_error"]) == (None, None)


def test_the_words_that_a_caller_hangs_up_on_are_kept_on_both_sides(tmp_path):
    def script(rig):
        rig.play(200, "count")
        rig.play_until(events.AudioDelta)
        rig.play(700, "red")

    report, _, _ = reported(tmp_path, script)
    _, reply, last = said(report)
    assert (reply[1].startswith("one two"), reply[2]) == (True, True)
    assert last == ("caller", "red", False)


def test_a_tool_is_reported_and_the_wait_for_it_counts_from_the_end_of_the_turn(tmp_path):
    def script(rig):
        rig.delays_s[ToolRequest] = 1.0
        exchange(rig, "time")

    report, rig, path = reported(tmp_path, script)
    [call] = report["tool_calls"]
    assert (call["name"], call["arguments"], call["result"]) == ("clock", {"zone": "red"}, "noon")
    assert (call["status"], call["run_by"], call["duration_ms"]) == ("completed", "server", 1000)
    [wait] = report["timings"]["waits"]
    assert wait["wait_ms"] == pytest.approx(1000 + rig.config.session.silence_ms + 100, abs=150)
    assert 'clock {"zone": "red"}' in replay(path)
    imagined = replay(path, "--set", "session.silence_ms=300")
    assert imagined.count("noon") == 4
    assert "unknown" not in imagined


def test_a_tool_that_outlasts_the_caller_is_waited_for_and_one_that_is_cut_is_named(tmp_path):
    def script(rig):
        rig.delays_s[ToolRequest], rig.tool_result = 5.0, ToolResult("full", failed=True)
        rig.play(200, "time")
        rig.play_until(events.ToolUsed)

    [call] = reported(tmp_path, script)[0]["tool_calls"]
    assert (call["status"], call["result"]) == ("failed", "full")
    report, _, _ = reported(tmp_path, script, ASKING, reason=None)
    assert [call["status"] for call in report["tool_calls"]] == ["unfinished"]
    assert (report["ended"], report["fields"]) == ("unknown", None)
    assert "before the model had answered" in report["fields_error"]


def test_a_lost_call_ends_when_its_connection_did(tmp_path):
    def script(rig):
        rig.play(1000)
        rig.send(Link(up=False))
        rig.wait(20)

    report, _, _ = reported(tmp_path, script, reason="connection_lost")
    assert (report["ended"], report["duration_s"]) == ("connection_lost", 1.0)


@pytest.mark.parametrize(
    ("name", "ended", "to"), [("hang_up", "agent_hung_up", None), ("transfer", "transferred", "+1")]
)
def test_the_agents_own_ending_is_the_reason_though_the_line_then_closes(tmp_path, name, ended, to):
    def script(rig):
        rig.play(200, "time")
        rig.play_until(events.Ended)

    agent = replace(CLINIC, tools=(Tool(name),), hang_up=True, transfer_to={"desk": "+1"})
    report, _, _ = reported(tmp_path, script, agent)
    assert (report["ended"], report["transferred_to"]) == (ended, to)


def test_a_clients_items_are_marked_as_its_own(tmp_path):
    def script(rig):
        rig.send(events.AddItem("assistant", "It is free."))
        rig.send(events.AddItem("user", "thanks \ud800"))

    report, _, _ = reported(tmp_path, script)
    lines = [(line["text"], line["from_client"]) for line in report["transcript"]]
    assert lines == [("It is free.", True), ("thanks ?", True)]


def test_a_report_has_a_bound(tmp_path, monkeypatch):
    def script(rig):
        for _ in range(20):
            rig.send(events.AddItem("user", "x" * 1000))

    monkeypatch.setattr(builder, "_MAX_CHARS", 5000)
    report, _, _ = reported(tmp_path, script)
    assert (len(report["transcript"]), report["truncated"]) == (4, True)
    assert report["ended"] == "caller_hung_up"


def test_the_model_fills_in_the_fields_from_the_whole_call_behind_live_callers(tmp_path):
    def script(rig):
        exchange(rig, "time")
        rig.play(200, "blue")

    report, rig, path = reported(tmp_path, script, ASKING)
    assert (report["fields"], report["fields_error"]) == ({"colour": "red"}, None)
    asked = rig.started[-1].messages[-1].text
    assert asked.endswith("Result: noon\nAgent: you said noon\nCaller: blue")
    effects = [each for step in read_recording(path).steps for each in step.effects]
    last = [each for each in effects if each["type"] == "start_job"][-1]
    assert last["urgency"]["priority"] == Priority.BULK


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rig: rig.failing.add(Prompt), "as scripted"),
        (lambda rig: rig.delays_s.update({Prompt: 500}), "no answer in 60 s"),
        (lambda rig: setattr(rig, "context_chars", 10), "too long"),
    ],
)
def test_a_model_that_fails_costs_only_the_fields(tmp_path, change, cause):
    report, _, path = reported(tmp_path, lambda rig: (exchange(rig), change(rig)), ASKING)
    assert (report["fields"], len(report["transcript"])) == (None, 2)
    assert cause in report["fields_error"]
    assert f"UTC, {report['duration_s']:.1f} s," in replay(path)


def test_fields_that_break_the_schema_are_withheld(tmp_path):
    schema = SCHEMA | {"properties": {"colour": {"type": "integer"}}}
    report, _, _ = reported(tmp_path, exchange, replace(CLINIC, report_schema=schema))
    assert report["fields"] is None
    assert "$.colour: 'red' is not of type 'integer'" in report["fields_error"]


def test_a_call_that_is_too_long_for_the_model_is_read_without_its_middle(tmp_path):
    def script(rig):
        for word in ("first", *["so " * 100] * 20, "last"):
            rig.send(events.AddItem("user", word))
        rig.context_chars = 2000

    report, rig, _ = reported(tmp_path, script, ASKING)
    asked = rig.started[-1].messages[-1].text
    assert (report["fields"], "first" in asked, "last" in asked) == ({"colour": "red"}, True, True)
    assert "middle" in report["set_aside"][-1]["what"]


def test_a_call_with_no_agent_has_a_report_with_the_clients_tools(tmp_path):
    def script(rig):
        rig.configure(tools=[{"name": "clock"}])
        rig.play(200, "time")
        call = rig.play_until(events.OutputAdded).item
        rig.play(200)
        rig.send(events.AddItem("tool_result", "count", call_id=call.call_id))
        rig.send(events.Respond())
        rig.play(800)
        rig.send(Close("caller_hung_up"))

    report = json.loads(replay(record(tmp_path, script)[0], "--json"))
    [call] = report["tool_calls"]
    assert (report["agent"], call["run_by"], call["result"]) == (None, "client", "count")
    assert said(report)[-1] == ("agent", "one two three", True)


@pytest.mark.parametrize("name", ["releases/beb0e94/call.mcap", "recording/format-1.mcap"])
def test_an_old_recording_has_a_report(name):
    report = json.loads(replay(ROOT / "tests" / name, "--json"))
    assert {line["role"] for line in report["transcript"]} == {"caller", "agent"}
    assert report["ended"] == "unknown"
    assert report["timings"]["median_wait_ms"] > 0


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({}, 'report_schema.type: must be "object"'),
        ({"type": "object", "properties": {"a": {"type": "text"}}}, "properties.a.type"),
        ({"type": "object", "properties": {"a": {"$ref": "other.json"}}}, "not in this schema"),
    ],
)
def test_a_bad_schema_stops_the_start(schema, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config(SCRIPTED[1], {"agents.clinic.report_schema": schema})


def test_frames_are_no_part_of_the_transcript_but_words_beside_a_picture_are(tmp_path):
    images = (events.ImageFile.of(image_part("blue")),)

    def script(rig):
        for _ in range(5):
            rig.send(events.AddItem("user", images=images))
        exchange(rig)
        rig.send(events.AddItem("user", "look", images=images))

    seeing = {"stages.llm.kind": "tests.support.scripted:SeeingLlm"}
    report, _, _ = reported(tmp_path, script, **seeing)
    assert [text for _, text, _ in said(report)] == ["red", "blue blue blue red", "look"]
