"""The limits of docs/reference/limits.md on connections that do nothing."""

import asyncio
import contextlib
import json
import socket
import sys

import httpx
import msgspec
import pytest
import uvicorn
from starlette.websockets import WebSocket
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from duplex import create_app, load_config
from duplex.gateway.protocols import rest
from duplex.gateway.protocols.live import codec as live
from duplex.gateway.protocols.native import codec as native
from duplex.gateway.protocols.realtime import minting
from duplex.gateway.transport import crowd
from duplex.gateway.transport.listener import listen
from duplex.gateway.transport.websocket import WebSocketTransport
from tests.fuzz.mutation import nested
from tests.fuzz.wired import WiredCall
from tests.support.serving import SCRIPTED

MINT = "/v1/realtime/client_secrets"
HALF_A_POST = f"POST {MINT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{".encode()


@contextlib.asynccontextmanager
async def gateway():
    """Its stages are not started."""
    config = load_config(SCRIPTED[1], {"server.port": 0, "server.max_sessions": 1})
    options = {"lifespan": "off", "log_config": None, "timeout_graceful_shutdown": 1}
    server = uvicorn.Server(uvicorn.Config(create_app(config), http=crowd.BoundedHttp, **options))
    with listen(config.server) as listener:
        running = asyncio.create_task(server.serve([listener]))
        server.address = listener.getsockname()
        url = "http://{}:{}".format(*server.address)
        try:
            async with (
                asyncio.timeout(60),
                httpx.AsyncClient(base_url=url, trust_env=False, timeout=None) as http,
            ):
                yield server, http
        finally:
            server.should_exit = True
            await running


@contextlib.asynccontextmanager
async def stalling(server, sent):
    reader, writer = await asyncio.open_connection(*server.address)
    with contextlib.closing(writer):
        writer.write(sent)
        yield reader


async def rest_of(reader):
    with contextlib.suppress(ConnectionResetError):
        return await reader.read()
    return b""


@pytest.mark.parametrize(
    ("route", "script"),
    [
        ("realtime", []),
        ("native", [msgspec.msgpack.encode({"type": "hello"})]),
        ("live", [json.dumps({"type": "session.start", "session": {"model": "m"}})]),
        ("moshi", []),
    ],
)
def test_a_client_that_sends_nothing_loses_its_place(tmp_path, route, script):
    (config := tmp_path / "a.toml").write_text(
        f"extends = '{SCRIPTED[1]}'\nserver.max_idle_s = 0.02"
    )
    call = WiredCall(route, [*script, None], config=config)
    assert call.close == (1008, "the client sent nothing for 0.02 s")


@pytest.mark.parametrize("route", ["native", "live"])
def test_a_socket_that_never_starts_a_session_is_closed(monkeypatch, route):
    monkeypatch.setattr(native, "_HELLO_TIMEOUT_S", 0.01)
    monkeypatch.setattr(live, "_START_TIMEOUT_S", 0.01)
    call = WiredCall(route, [None])
    assert (call.close[0], "came in 0.01 s" in call.refusals[0]) == (1008, True)


async def test_a_crowd_is_turned_away_until_it_thins_and_health_still_answers(monkeypatch):
    monkeypatch.setattr(crowd, "_MAX_WAITING", 1)
    monkeypatch.setattr(rest, "BODY_TIMEOUT_S", 60)
    async with gateway() as (server, http):
        async with stalling(server, HALF_A_POST), stalling(server, HALF_A_POST):
            while len(server.server_state.tasks) < 2:
                await asyncio.sleep(0.01)
            assert (await http.post(MINT)).json()["error"]["code"] == "server_full"
            with pytest.raises(InvalidStatus) as refusal:
                await connect("ws://{}:{}/v1/duplex".format(*server.address), proxy=None)
            assert refusal.value.response.status_code == 503
            assert b"too many connections" in refusal.value.response.body
            assert (await http.get("/health")).json()["status"] == "not_started"
        while (await http.post(MINT)).status_code != 200:
            await asyncio.sleep(0.01)


async def test_a_post_may_not_be_deep_large_or_slow(monkeypatch):
    async with gateway() as (server, http):
        assert "nested 64 deep" in (await http.post(MINT, json=nested(65))).text
        assert (await http.post(MINT, content=bytes((1 << 20) + 1))).status_code == 413
        monkeypatch.setattr(rest, "BODY_TIMEOUT_S", 0.01)
        async with stalling(server, HALF_A_POST) as reader:
            assert b" 408 " in await reader.readline()


async def test_a_request_that_never_ends_is_cut(monkeypatch):
    monkeypatch.setattr(crowd, "_REQUEST_TIMEOUT_S", 0.05)
    async with gateway() as (server, _):
        for sent in (b"", b"GET /health HTTP/1.1\r\nHost"):
            async with stalling(server, sent) as reader:
                assert await rest_of(reader) == b""


async def test_the_connection_that_has_waited_longest_makes_room(monkeypatch):
    monkeypatch.setattr(crowd, "_MAX_HTTP", 1)
    monkeypatch.setattr(crowd, "_REQUEST_TIMEOUT_S", 600)
    async with gateway() as (server, http), stalling(server, b"GET /") as oldest:
        while not server.server_state.connections:
            await asyncio.sleep(0.01)
        assert (await http.post(MINT)).status_code == 200
        assert await rest_of(oldest) == b""


@pytest.mark.skipif(sys.platform != "linux", reason="the option is Linux's")
def test_the_kernel_is_told_to_give_up_on_a_peer_that_never_reads():
    config = load_config(SCRIPTED[1], {"server.port": 0}).server
    with (
        listen(config) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 60_000


async def test_nothing_more_is_sent_to_a_client_that_has_gone():
    sent = []

    async def receive():
        return {"type": "websocket.connect"}

    async def send(message):
        sent.append(message["type"])
        if message["type"] != "websocket.accept":
            raise OSError

    connection = await WebSocketTransport.accept(WebSocket({"type": "websocket"}, receive, send))
    connection.send("first")
    connection.send("second")
    connection.end(1013, "server_full")
    await connection.close()
    await connection.close()
    assert sent == ["websocket.accept", "websocket.send"]


async def test_a_request_with_limits_of_its_own_outlasts_the_time_limit(monkeypatch):
    monkeypatch.setattr(crowd, "_REQUEST_TIMEOUT_S", 0.2)
    read_body, is_lifted = minting.read_body, asyncio.Event()

    def read_with_no_limit(request):
        crowd.lift_time_limit(request.scope)
        is_lifted.set()
        return read_body(request)

    monkeypatch.setattr(minting, "read_body", read_with_no_limit)
    async with gateway() as (server, _), stalling(server, HALF_A_POST) as lifted:
        await is_lifted.wait()
        async with stalling(server, b"") as later:
            assert await rest_of(later) == b""
        assert not lifted.at_eof()
        assert lifted.exception() is None
