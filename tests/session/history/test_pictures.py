"""What becomes of a caller's pictures in the session's core."""

import pytest

from duplex.audio.formats import to_pcm16
from duplex.session import events
from duplex.stage import payloads
from tests.session.rig import Rig
from tests.support import tones
from tests.support.pictures import colour_of, image_part
from tests.support.serving import ROOT

SEEING = {"stages.llm.kind": "tests.support.scripted:SeeingLlm"}
FILES = {colour: events.ImageFile.of(image_part(colour)) for colour in ("red", "green", "blue")}


def show(rig, *colours, text="", **fields):
    for colour in colours:
        rig.send(events.AddItem("user", text, images=(FILES[colour],), **fields))


def ask(rig, words="one"):
    rig.play(600, words)
    return rig.play_until(events.ResponseEnded)


def prompts(rig):
    return [
        each for each in rig.started if isinstance(each, payloads.Prompt) and each.max_tokens != 0
    ]


def shown(rig):
    return [colour_of(part) for part in prompts(rig)[-1].media]


def wait_for_speculation(rig):
    count = len(prompts(rig))
    rig.play(600, "one")
    while len(prompts(rig)) == count:
        rig.play(20)


def test_a_picture_is_no_turn_and_is_shown_with_the_next():
    rig = Rig(**SEEING)
    show(rig, "red")
    rig.play(2000)
    [added] = rig.all(events.ItemAdded)
    assert (added.turn, added.item.images, rig.all(events.ResponseStarted)) == (0, (0,), [])
    assert ask(rig).text == "red one"
    assert ask(rig, "two").text == "you said two"
    assert shown(rig) == ["red"]


@pytest.mark.parametrize(
    ("said", "places", "parts"),
    [
        ({"text": "one\ntwo"}, (0, 3), ["red", "one", "blue", "two"]),
        ({"text": "one two"}, (3, 3), ["one", "red", "blue", " two"]),
        ({"text": "one"}, (99, 2), ["one", "red", "blue"]),
        ({"audio": to_pcm16(tones.speak("one two"))}, (0, 1), ["red", "one two", "blue"]),
    ],
)
def test_pictures_keep_their_places_among_the_words_of_their_item(said, places, parts):
    rig = Rig(**SEEING)
    files = map(events.ImageFile.of, map(image_part, ("red", "blue")), places)
    rig.send(events.AddItem("user", **said, images=tuple(files)))
    rig.send(events.Respond())
    rig.play_until(events.ResponseEnded)
    given = prompts(rig)[-1].messages[-1].parts
    assert [part if isinstance(part, str) else colour_of(part) for part in given] == parts


def test_a_picture_neither_interrupts_a_reply_nor_stops_the_greeting():
    rig = Rig(**SEEING, **{"session.greeting": "one two three"})
    show(rig, "red")
    rig.play_until(events.AudioDelta)
    show(rig, "blue")
    assert rig.play_until(events.ResponseEnded).text == "one two three"


def test_only_the_newest_frames_are_shown_and_the_log_is_told_of_the_rest_now_and_then():
    rig = Rig(**SEEING)
    show(rig, *["red"] * 50, "green", "blue")
    assert ask(rig).text == "red green blue one"
    assert len(rig.all(events.ItemDeleted)) == 49
    rig.wait(60)
    show(rig, *["red"] * 4)
    assert [each.what[-4:] for each in rig.set_aside] == [" (1)", "(48)"]


def test_old_pictures_go_in_large_steps_so_that_most_prompts_begin_as_the_last_did():
    rig, breaks = Rig(**SEEING), 0
    for turn in range(12):
        show(rig, "red", text="two" * (turn % 2))
        rig.send(events.Respond(speak=False))
        rig.play_until(events.ResponseEnded)
        assert 1 <= len(shown(rig)) <= 8
        if turn:
            before, now = (each.messages for each in prompts(rig)[-2:])
            breaks += now[: len(before)] != before
    assert breaks == len(rig.set_aside) == 1
    assert sum(each.text == "two" for each in prompts(rig)[-1].messages) == 6


def test_a_cameras_frame_does_not_spoil_a_speculation_and_is_kept_for_the_next_turn():
    rig = Rig(**SEEING)
    show(rig, "red")
    wait_for_speculation(rig)
    show(rig, "blue")
    assert rig.play_until(events.ResponseEnded).text == "red one"
    assert len(prompts(rig)) == 1
    assert ask(rig, "two").text == "blue two"


def test_a_picture_that_the_speculation_knows_nothing_of_is_answered():
    rig = Rig(**SEEING)
    wait_for_speculation(rig)
    show(rig, "blue")
    assert rig.play_until(events.ResponseEnded).text == "blue one"


def test_a_frame_that_waits_is_there_for_the_clients_next_command():
    rig = Rig(**SEEING)
    show(rig, "red")
    wait_for_speculation(rig)
    show(rig, "blue", item_id="late")
    rig.send(events.RetrieveItem("late"))
    assert rig.all(events.ItemRetrieved)[0].item.images == (0,)


def test_a_frame_does_not_come_between_a_call_and_its_result():
    rig = Rig(**SEEING)
    rig.configure(tools=[{"name": "clock"}])
    ask(rig, "time")
    show(rig, "red")
    call = rig.all(events.OutputAdded)[-1].item
    rig.send(events.AddItem("tool_result", "two", call_id=call.call_id))
    rig.send(events.Respond())
    assert rig.play_until(events.ResponseEnded).text == "you said two"
    assert ask(rig).text == "red one"


def test_a_full_context_costs_old_pictures_before_any_words():
    rig = Rig(**SEEING)
    rig.context_chars = 2900
    for colour in "red", "green", "blue":
        show(rig, colour)
        assert ask(rig).text == f"{colour} one"
    assert shown(rig) == ["blue"]
    assert [each.text for each in prompts(rig)[-1].messages].count("one") == 3


def test_a_picture_that_can_never_fit_fails_no_reply_and_costs_no_history():
    rig = Rig(**SEEING)
    rig.context_chars = 900
    ask(rig, "two")
    show(rig, "red")
    assert ask(rig).text == "you said one"
    assert [each.text for each in prompts(rig)[-1].messages][-3:] == ["two", "you said two", "one"]
    assert "pictures" in rig.set_aside[0].what


def test_a_deleted_picture_is_not_shown_and_a_snapshot_counts_frames_as_lost():
    rig = Rig(**SEEING)
    show(rig, "red", item_id="gone")
    show(rig, "blue")
    rig.send(events.DeleteItem("gone"))
    assert ask(rig).text == "blue one"
    assert [each.text for each in rig.core.snapshot()[1]] == [None, "one", "blue one"]


def test_a_model_that_cannot_see_says_so_once_and_is_told_what_it_was_not_shown():
    rig = Rig()
    show(rig, *["red"] * 20)
    assert ask(rig).text == "you said one"
    show(rig, "red", text="two")
    assert "cannot see" in rig.history()[-1]
    [refusal] = rig.all(events.Rejected)
    assert refusal.code == "pictures_unsupported"
    assert (len(rig.set_aside), shown(rig), rig.all(events.Opened)[0].sees) == (1, [], False)


@pytest.mark.parametrize(("kind", "seen"), [("SeeingLeader", ["green", "blue"]), ("Leader", [])])
def test_a_leading_model_that_sees_gets_the_newest_frame_once(kind, seen):
    model = {"stages.model.kind": f"tests.support.scripted_lead:{kind}"}
    rig = Rig(config=ROOT / "tests/support/scripted-lead.toml", **model)
    rig.play(500)
    for colours in ("red", "green"), ("blue",):
        show(rig, *colours)
        rig.play(500)
    pictures = [at for at, each in enumerate(rig.fed) if isinstance(each, payloads.Picture)]
    assert [colour_of(rig.fed[at].image) for at in pictures] == seen
    assert all(isinstance(rig.fed[at + 1], payloads.Sound) for at in pictures)
