"""What a timeline calls an interruption, an error and a stall."""

import pytest

from duplex.recording.reader import read_recording
from duplex.recording.views.timeline import timeline_of
from duplex.session import events
from duplex.stage.payloads import Prompt
from tests.recording.recorded import record, type_in


def entries_of(folder, script, **options):
    path, _ = record(folder, script, **options)
    return timeline_of(read_recording(path).steps).entries


def test_typing_is_no_error_and_interrupts_a_reply(tmp_path):
    def script(rig):
        type_in(rig, "count")
        rig.play(600)
        type_in(rig, "red")
        rig.play_until(events.ResponseEnded)
        rig.send(events.CancelResponse("no such id"))

    entries = entries_of(tmp_path, script)
    assert [each.role for each in entries] == ["user", "assistant"] * 2 + ["error"]
    assert [each.notes for each in entries[1:4:2]] == [["interrupted"], []]


def test_speech_that_the_client_cleared_is_no_turn(tmp_path):
    def script(rig):
        rig.play("red green")
        rig.send(events.ClearInput())
        rig.play("blue")
        rig.play_until(events.ResponseEnded)
        rig.send(events.ClearInput())

    cleared, turn, _ = entries_of(tmp_path, script)
    assert (cleared.role, cleared.notes) == ("dropped", ["the client cleared it"])
    assert (turn.role, turn.text) == ("user", "blue")


@pytest.mark.parametrize("can_pause", [False, True])
@pytest.mark.parametrize("ends", [False, True])
def test_neither_a_wait_for_the_answer_nor_a_pause_for_the_caller_is_a_stall(
    tmp_path, can_pause, ends
):
    def script(rig):
        rig.delays_s[Prompt] = 5
        rig.play(200, "count")
        rig.play_until(events.Latency)
        rig.play(300, "mhmm", 1200)
        if ends:
            rig.send(events.CancelResponse())

    entries = entries_of(tmp_path, script, client_can_pause=can_pause)
    question, [reply] = entries[0], [each for each in entries if each.role == "assistant"]
    assert len(reply.track.heard) == 3  # the holding phrase, and the answer around the pause
    assert reply.stalled_s == 0
    assert question.start < reply.awaited_since < question.end < reply.start < reply.answered_at


def test_a_stall_is_as_long_as_the_session_says(tmp_path):
    def script(rig):
        rig.play(200, "count")
        rig.play_until(events.AudioDelta)
        rig.blocked.add(max(rig.jobs))
        rig.play(2500)
        rig.blocked.clear()
        rig.play(300)
        rig.send(events.CancelResponse())

    path, rig = record(tmp_path, script)
    reply = timeline_of(read_recording(path).steps).entries[-1]
    assert reply.stalled_s == rig.all(events.ResponseEnded)[0].stalled_ms / 1000 > 0.5
