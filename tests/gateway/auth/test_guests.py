"""What one client secret may hold, what strangers may read, and the log of refusals."""

import asyncio
import contextlib
import json
import time

import httpx
import msgspec
import pytest
import structlog.testing
from starlette.requests import HTTPConnection
from websockets.asyncio.client import connect

import duplex
from duplex.audio.formats import to_pcm16
from duplex.config.schema import ServerConfig, Settings
from duplex.gateway.auth import refusal_log
from duplex.gateway.auth.signing import Signer
from duplex.gateway.peers import Peers
from duplex.gateway.protocols.native.seal import Origin, SnapshotClaims, seal, unseal
from duplex.gateway.transport import crowd
from duplex.server.guest import Guest
from duplex.session import events
from duplex.session.core import JobOutput, Tick
from duplex.stage.payloads import Activity
from tests.support import tones
from tests.support.serving import SCRIPTED, hosting, serving

KEY = "sesame"
SIGNER = Signer(KEY, "snapshot")
pack, unpack = msgspec.msgpack.encode, msgspec.msgpack.decode
OPENINGS = {
    "/v1/realtime": None,
    "/v1/duplex": pack({"type": "hello"}),
    "/v1/live/sessions": json.dumps({"type": "session.start", "session": {"model": "m"}}),
    "/api/chat": None,
}


@pytest.fixture(scope="module")
def server():
    with serving(*SCRIPTED, "--api-key", KEY) as server:
        yield server
        assert not any(word in json.dumps(server.log) for word in (KEY, "ek_", "Traceback"))


@pytest.fixture(scope="module")
def impatient():
    with serving(*SCRIPTED, "--api-key", KEY, "--set", "server.max_secret_silence_s=0.5") as server:
        yield server


def mint(server):
    url = f"http://{server.address}/v1/realtime/client_secrets"
    return httpx.post(url, headers={"api-key": KEY}, trust_env=False).json()["value"]


@contextlib.asynccontextmanager
async def opened(server, key, route="/v1/realtime", opening=None, **options):
    url, headers = f"ws://{server.address}{route}", {"api-key": key}
    async with connect(url, additional_headers=headers, max_queue=None, **options) as socket:
        if opening := opening or OPENINGS[route]:
            await socket.send(opening)
        socket.first = await socket.recv()
        yield socket


async def reason_for_closing(socket):
    await asyncio.wait_for(socket.wait_closed(), 30)
    return socket.close_reason


async def snapshot_from(socket):
    while (message := unpack(await socket.recv()))["type"] != "snapshot":
        pass
    return message["tail"]


@pytest.mark.parametrize(("places", "share"), [(1, 1), (2, 1), (3, 2), (8, 2), (32, 8)])
def test_a_secrets_share_leaves_room_for_others(places, share):
    assert ServerConfig(max_sessions=places).secret_share == share
    assert ServerConfig(max_sessions=places, max_sessions_per_secret=5).secret_share == 5


@pytest.mark.parametrize("route", OPENINGS)
async def test_a_secret_holds_only_its_share_however_it_is_spelt(server, route):
    secret = mint(server)
    async with opened(server, secret), opened(server, secret, route):
        for spelling in secret, f"{secret}=", f"{secret[:9]}.{secret[9:]}":
            async with opened(server, spelling, route) as third:
                assert await reason_for_closing(third) in ("secret_in_use", "invalid_api_key")
        async with opened(server, mint(server)) as other, opened(server, KEY) as owner:
            assert all("session.created" in each.first for each in (other, owner))
    assert {"code": "secret_in_use", "route": route}.items() <= next(
        line for line in server.log if line.get("route") == route
    ).items()


async def test_a_restored_call_still_counts_against_its_secret(server):
    secret, hello = mint(server), pack({"type": "hello", "wants_snapshots": True})
    async with opened(server, secret, "/v1/duplex", hello) as first:
        restoring = pack({"type": "hello", "snapshot": await snapshot_from(first)})
        async with opened(server, secret), opened(server, "", "/v1/duplex", restoring) as restored:
            assert unpack(restored.first)["restored"]
            async with opened(server, secret) as third:
                assert await reason_for_closing(third) == "secret_in_use"


@pytest.mark.parametrize("route", OPENINGS)
async def test_silence_ends_a_secrets_session_but_not_the_keys(impatient, route):
    async with opened(impatient, KEY) as owner, opened(impatient, mint(impatient), route) as guest:
        assert await reason_for_closing(guest) == "session_idle"
        await owner.send(json.dumps({"type": "input_audio_buffer.clear"}))
        assert "cleared" in await owner.recv()


async def test_a_restore_does_not_start_the_silence_anew(server):
    def restoring(silent_s):
        now, parts = time.time(), [pack({})]
        claims = SnapshotClaims(Origin("call", now, "secret"), now + 60, 0, 0, now - silent_s)
        snapshot = parts[0] + seal(SIGNER, parts, claims)
        return pack({"type": "hello", "snapshot": snapshot, "wants_snapshots": True})

    async with opened(server, "", "/v1/duplex", restoring(60)) as socket:
        claims = unseal(SIGNER, await snapshot_from(socket), Settings(), 0).claims
        assert claims.spoke_at < time.time() - 59
    async with opened(server, "", "/v1/duplex", restoring(121)) as socket:
        assert await reason_for_closing(socket) == "session_expired"


MANUAL = events.Configured(Settings(turn_detection="manual"))
REPLY = events.AudioDelta("r", b"")


@pytest.mark.parametrize(
    ("earlier", "given", "effects", "counts"),
    [
        ([], JobOutput(1, Activity(512, [0.1, 0.9])), [], True),
        ([], JobOutput(1, Activity(512, [0.1])), [], False),
        ([], events.AppendAudio(bytes(960)), [], False),
        ([MANUAL], events.AppendAudio(bytes(961)), [], False),
        ([MANUAL], events.AppendAudio(to_pcm16(tones.speak("red"))), [], True),
        ([], events.Configure({}), [MANUAL], False),
        ([], Tick(), [events.ItemAdded(events.ItemView("i", "user", False, "hi"), None)], True),
        ([], Tick(), [REPLY], True),
        ([events.TimedOut("i", 0, 1)], Tick(), [REPLY], False),
    ],
)
def test_only_speech_typing_and_replies_to_them_break_a_silence(earlier, given, effects, counts):
    guest = Guest("secret", duplex.load_config(SCRIPTED[1]), print)
    guest.note(Tick(), 1, earlier)
    guest.note(given, 2, effects)
    assert (guest.spoke_at == 2) == counts


def test_metrics_need_the_key_itself(server):
    def status(path, key):
        url, headers = f"http://{server.address}{path}", {"Authorization": f"Bearer {key}"}
        return httpx.get(url, headers=headers, trust_env=False).status_code

    assert [status("/metrics", key) for key in (KEY, "wrong", mint(server))] == [200, 401, 401]
    assert status("/health", "wrong") == 200


@pytest.mark.parametrize(("is_open", "status"), [(False, 401), (True, 200)])
async def test_the_metrics_of_a_hosted_app_are_closed_unless_they_are_opened(is_open, status):
    keys = {"server.api_key": KEY, "server.open_metrics": is_open}
    app = duplex.create_app(duplex.load_config(SCRIPTED[1], keys))
    async with hosting(app) as address, httpx.AsyncClient(trust_env=False) as http:
        assert (await http.get(f"http://{address}/metrics")).status_code == status


async def test_a_flood_of_refusals_is_counted_and_forges_no_line():
    headers = [(b"origin", b'http://a" level=error \x1b[2J')]
    client = HTTPConnection({"type": "http", "headers": headers, "client": ("a\nb", 1)})
    log = refusal_log.RefusalLog()
    with structlog.testing.capture_logs() as lines:
        for _ in range(1000):
            log.note(client, events.RefusedError("origin_not_allowed", ""))
        log.note(client, events.RefusedError("invalid_value", f"not valid: {KEY}"))
        log.flush()
    first, *_, other, rest = lines
    assert (first["peer"], first["origin"]) == ("a?b", "http://a??level?error??[2J")
    assert (other["code"], KEY in str(other)) == ("invalid_value", False)
    assert (len(lines), rest["count"]) == (refusal_log.MAX_LINES + 2, 1000 - refusal_log.MAX_LINES)


async def test_a_connection_that_the_crowd_shuts_out_is_logged():
    crowded = crowd.CrowdLimit(None, -crowd._MAX_WAITING, refusal_log.RefusalLog(), Peers())
    with structlog.testing.capture_logs() as lines:
        async with httpx.AsyncClient(transport=httpx.ASGITransport(crowded)) as http:
            assert (await http.post(f"http://localhost/{KEY}")).status_code == 503
    assert ([line["code"] for line in lines], KEY in str(lines)) == (["server_full"], False)
