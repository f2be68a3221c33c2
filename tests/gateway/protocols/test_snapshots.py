"""What a snapshot holds, what it costs, and which are refused."""

import asyncio
import random
import time

import msgspec
import pytest

from duplex.client.restore_point import RestorePoint
from duplex.config.schema import Settings
from duplex.gateway.auth.signing import Signer
from duplex.gateway.protocols.native import seal as sealing
from duplex.gateway.protocols.native.seal import Origin, SnapshotClaims, parts_of, seal, unseal
from duplex.gateway.protocols.native.snapshot_sender import SnapshotSender
from duplex.session import events
from duplex.session.core import Core, Open, Past
from duplex.session.events import RefusedError
from duplex.stage import payloads
from duplex.wire import Snapshot
from tests.recording.recorded import barge_in
from tests.session.rig import Rig

SIGNER = Signer(None, "snapshot")
CLAIMS = SnapshotClaims(Origin("call", 0), 100, 3, 1)
SETTINGS = msgspec.msgpack.encode(Settings())


def signed(parts, signer=SIGNER):
    return b"".join(parts) + seal(signer, parts, CLAIMS)


def contents_of(rig):
    return unseal(SIGNER, signed(parts_of(*rig.core.snapshot())), Settings(), 0)


def restored(rig):
    _, settings, items = contents_of(rig)
    other = Rig()
    other.core, other.events, other.times = Core("other", other.config), [], []
    other.send(Open(settings, past=Past(items, 3, 1)))
    return other


def chat(rig, count, text):
    for _ in range(count):
        rig.send(events.AddItem("user", text, str(len(rig.events) - 1)))
    return rig


def test_a_restored_session_prompts_the_model_as_the_lost_one_would_have():
    rig = Rig()
    barge_in(rig)
    rig.send(events.Truncate(rig.all(events.ResponseStarted)[0].item_id, 600))
    rig.configure(tools=[{"name": "clock"}], instructions="Be brief.")
    rig.play("time")
    rig.play_until(events.ResponseEnded)
    call_id = rig.all(events.OutputAdded)[-1].item.call_id
    rig.send(events.AddItem("tool_result", "noon", call_id=call_id))
    rig.send(events.AddItem("system", "first", after="root"))
    rig.send(events.AddItem("user", "gone", "doomed", rig.all(events.ItemAdded)[0].item.id))
    rig.send(events.DeleteItem("doomed"))
    rig.send(events.Respond(say="aside", out_of_band=True))
    rig.play_until(events.ResponseEnded)
    other = restored(rig)
    [told] = other.all(events.Restored)
    assert told.items == tuple(item.view() for item in rig.core._dialogue.conversation.items)
    assert told.lost_item_ids == ()
    other.send(events.Truncate(told.items[2].id, 0))
    assert other.history() == rig.history()
    assert other.all(events.Opened)[0].settings == rig.all(events.Configured)[-1].settings


def test_a_restored_session_lacks_the_reply_in_flight_and_waits_to_be_spoken_to():
    rig = Rig()
    rig.configure(greeting="one two three", idle_timeout_ms=200)
    rig.play_until(events.AudioDelta)
    other = restored(rig)
    other.play(2000)
    _, told, cleared = other.events
    assert (told.items, told.lost_item_ids) == ((), (rig.all(events.OutputAdded)[0].item.id,))
    assert (type(cleared), cleared.turn, cleared.epoch) == (events.Cleared, 3, 2)


def test_a_turn_whose_words_the_client_was_never_told_is_lost():
    rig = Rig()
    rig.failing.add(payloads.Utterance)
    rig.play("count")
    failed = rig.play_until(events.TranscriptionFailed)
    assert failed.item_id in restored(rig).all(events.Restored)[0].lost_item_ids


def test_a_huge_history_keeps_its_latest_items():
    items = contents_of(chat(Rig(), 300, "x" * 10_000)).items
    assert 35 < len(items) < 53
    assert [item.id for item in items] == [str(at) for at in range(300 - len(items), 300)]


async def test_an_update_in_a_long_call_is_no_longer_than_what_has_changed(monkeypatch):
    monkeypatch.setattr("duplex.gateway.protocols.native.snapshot_sender._BYTES_PER_S", 1e9)
    rig, updates, point = Rig(), asyncio.Queue(), RestorePoint()
    sender = SnapshotSender(rig.core, SIGNER, Origin("call", 0), 20, updates.put_nowait)
    sender.start()
    for count in (999, 1):
        for event in chat(rig, count, "a sentence of about the usual length").events:
            sender.note(event)
        point.note_received(update := await updates.get())
    sender.stop()
    assert len(update.tail) < 320
    assert len(unseal(SIGNER, point.snapshot, Settings(), time.time()).items) == 1000


async def test_a_quiet_call_has_its_snapshot_renewed(monkeypatch):
    monkeypatch.setattr("duplex.gateway.protocols.native.snapshot_sender._RENEW_S", 0.01)
    rig, updates = Rig(settings=Settings()), asyncio.Queue()
    sender = SnapshotSender(rig.core, SIGNER, Origin("call", 0), 20, updates.put_nowait)
    sender.note(rig.events[0])
    sender.start()
    first, second = await updates.get(), await updates.get()
    sender.stop()
    assert (first.keep, second.keep) == (0, len(SETTINGS))
    assert not first.tail.endswith(second.tail)


async def test_a_tool_gets_into_a_snapshot_without_waiting_for_the_rest_after_the_last(monkeypatch):
    monkeypatch.setattr("duplex.gateway.protocols.native.snapshot_sender._REST_S", 3600)
    rig, updates = Rig(), asyncio.Queue()
    sender = SnapshotSender(rig.core, SIGNER, Origin("call", 0), 20, updates.put_nowait)
    sender.note(rig.events[0])
    sender.start()
    await updates.get()
    sender.note(events.ToolUsed("call_1", "book", "running"))
    assert isinstance(await asyncio.wait_for(updates.get(), 20), Snapshot)
    sender.stop()


def test_a_client_sends_again_its_clip_and_what_the_snapshot_lacks_but_no_audio():
    clip, kept, lacking = events.CloneVoice(b"clip"), events.AddItem("user"), events.Respond()
    speech = events.AppendAudio(b""), events.Commit(), events.Played("r", 0), events.Respond()
    point = RestorePoint()
    for seq, command in enumerate((clip, kept, lacking, *speech), 1):
        command.seq = seq
        point.note_sent(command)
    point.note_received(Snapshot(0, b"", ack=2))
    assert point.take_commands() == [clip, lacking]


def test_any_damage_is_refused():
    whole, chance = signed([SETTINGS]), random.Random(9)
    for at in range(len(whole)):
        flipped = bytes([whole[at] ^ 1 << chance.randrange(8)])
        for damaged in (whole[:at], whole[:at] + flipped + whole[at + 1 :]):
            with pytest.raises(RefusedError, match="damaged"):
                unseal(SIGNER, damaged, Settings(), 0)


@pytest.mark.parametrize(
    ("snapshot", "now", "code", "cause"),
    [
        (signed([SETTINGS]), 100, "session_expired", "has expired"),
        (signed([SETTINGS], Signer("other", "snapshot")), 0, "invalid_snapshot", "another API key"),
        (signed([]), 0, "invalid_snapshot", "cannot be read"),
        (signed([SETTINGS, b"\x01"]), 0, "invalid_snapshot", "cannot be read"),
        (signed([b"\x91" * 100_000 + b"\x01"]), 0, "invalid_snapshot", "cannot be read"),
        (signed([msgspec.msgpack.encode({"speed": 99})]), 0, "invalid_value", "speed"),
    ],
    ids=["expired", "foreign", "empty", "no item", "deep", "bad setting"],
)
def test_a_refusal_names_the_cause(snapshot, now, code, cause):
    with pytest.raises(RefusedError, match=cause) as refusal:
        unseal(SIGNER, snapshot, Settings(), now)
    assert refusal.value.code == code


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sealing, "VERSION", 2)
        snapshot = signed([SETTINGS])
    with pytest.raises(RefusedError, match="version 2"):
        unseal(SIGNER, snapshot, Settings(), 0)


def test_settings_that_only_one_server_knows_do_not_stop_a_restore():
    snapshot = signed([msgspec.msgpack.encode({"speed": 2, "mood": "calm"})])
    settings = unseal(SIGNER, snapshot, Settings(speed=3, silence_ms=70), 0).settings
    assert settings == Settings(speed=2, silence_ms=70)
