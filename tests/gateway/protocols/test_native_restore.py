"""A native call that moves between real servers behind one address."""

import asyncio
import contextlib
import signal
import time

import msgspec
import pytest
from websockets.asyncio.client import connect

import duplex
from duplex.audio.formats import to_pcm16
from duplex.gateway.auth.signing import Signer
from duplex.gateway.protocols.native.seal import Origin, SnapshotClaims, seal
from tests.recording.recorded import recording_of, replay
from tests.support import tones
from tests.support.native_caller import calling_natively
from tests.support.serving import SCRIPTED, SCRIPTED_LEAD, serving, until
from tests.web.relay import relaying

KEY = "sesame"
KEYED = (*SCRIPTED, "--api-key", KEY)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("recordings")


@pytest.fixture(scope="module")
def server(folder):
    with serving(*KEYED, "--record", folder, "--set", "server.min_headroom=0") as server:
        yield server


async def saved(caller, text):
    await until(lambda: text.encode() in caller.call._restore_point.snapshot)


def snapshot_of(call_id, age_s):
    claims = SnapshotClaims(Origin(call_id, time.time() - age_s), time.time() + 600, 4, 2)
    return b"\x80" + seal(Signer(KEY, "snapshot"), [b"\x80"], claims)


@contextlib.asynccontextmanager
async def greeting(server, **hello):
    async with connect(f"ws://{server.address}/v1/duplex") as socket:
        await socket.send(msgspec.msgpack.encode({"type": "hello", "token": "unknown"} | hello))
        yield socket, msgspec.msgpack.decode(await socket.recv())


async def test_a_call_goes_on_at_another_server_when_its_own_is_killed(server, folder):
    with serving(*KEYED, "--set", "server.resume_grace_s=60") as doomed:
        async with (
            relaying(doomed.address) as relay,
            calling_natively(relay.address, api_key=KEY, greeting="hello") as caller,
        ):
            await caller.next("response_ended")
            await caller.call.send_text("hang")
            in_flight = await caller.next("response_started")
            await saved(caller, in_flight["item_id"])
            doomed.process.kill()
            relay.cut()
            await until(lambda: caller.call._socket is None)
            await caller.call.send_audio(to_pcm16(tones.speak("stop")))
            await caller.call.send(duplex.events.AddItem("user", "red"))
            relay.lead_to(server.address)

            assert (await caller.next("response_ended"))["status"] == "failed"
            opened, restored = await caller.next("opened"), await caller.next("restored")
            assert (opened["seq"], opened["turn"]) == (1, 1)
            assert [item["text"] for item in restored["items"]] == ["hello", "hang"]
            assert restored["lost_item_ids"] == (in_flight["item_id"],)
            assert (await caller.next("cleared"))["epoch"] == 1
            caller.microphone.say(tones.speak("blue"))
            ended = await caller.next("response_ended")
            assert (ended["text"], ended["turn"]) == ("you said hang red blue", 3)
            assert len(caller.all("response_started")) == 3

    path = await recording_of(opened["session_id"], folder)
    assert "you said hang red blue" in replay(path, "--check")


async def test_a_snapshot_admits_by_itself_only_while_its_call_is_young(server):
    async with greeting(server, snapshot=snapshot_of("young", 60), turn=5) as (_, welcome):
        assert [welcome[key] for key in ("restored", "ack", "turn", "epoch")] == [True, 0, 5, 2]
    old = snapshot_of("old", 3 * 3600)
    async with greeting(server, snapshot=old) as (_, refusal):
        assert refusal["code"] == "invalid_api_key"
    async with greeting(server, snapshot=old, api_key=KEY) as (_, welcome):
        assert welcome["restored"]


async def test_one_snapshot_holds_one_place_however_often_it_is_used(server):
    snapshot = snapshot_of("twice", 0)
    async with (
        greeting(server, snapshot=snapshot) as (first, _),
        greeting(server, snapshot=snapshot) as (_, welcome),
    ):
        await first.wait_closed()
        assert (welcome["restored"], first.close_code) == (True, 1008)


async def test_a_damaged_snapshot_is_refused_for_good(server):
    async with greeting(server, snapshot=b"\x81" + snapshot_of("a", 0)[1:]) as (socket, refusal):
        await socket.wait_closed()
        assert (refusal["code"], socket.close_code) == ("invalid_snapshot", 1008)


@pytest.mark.slow
async def test_a_call_waits_through_a_drain_and_a_restart_on_the_same_port():
    patient = *SCRIPTED, "--set", "server.resume_grace_s=90", "--set", "server.drain_s=0.2"
    with serving(*patient) as first:
        async with calling_natively(first.address) as caller:
            await caller.call.send_text("red")
            await saved(caller, "you said red")
            first.process.send_signal(signal.SIGTERM)
            await asyncio.to_thread(first.process.wait)
            await caller.call.send_text("blue")
            with contextlib.ExitStack() as stack:
                again = serving(*patient, "--port", first.address.rpartition(":")[2])
                await asyncio.to_thread(stack.enter_context, again)
                assert len((await caller.next("restored"))["items"]) == 2
                assert (await caller.next("response_ended"))["text"] == "you said blue"


@pytest.mark.slow
async def test_a_call_waits_for_room_and_then_a_leading_model_has_its_clip_again():
    clip = to_pcm16(tones.speak("red green blue please"))
    options = *SCRIPTED_LEAD, "--set", "server.max_sessions=1", "--set", "server.resume_grace_s=60"
    with serving(*options) as first, serving(*options) as second:
        async with (
            relaying(first.address) as relay,
            calling_natively(relay.address, voice_clip=clip) as caller,
        ):
            await saved(caller, "red green blue please")
            async with duplex.connect(second.address):
                relay.lead_to(second.address)
                await until(lambda: relay.connections > 3)
            await caller.next("restored")
            assert (await caller.next("response_ended"))["text"] == "red green blue please"
