"""Two gateways act as one server."""

import asyncio
import contextlib
import json
import os
import secrets
import sys
from pathlib import Path
from unittest.mock import patch

import httpx
import pytest
from websockets.asyncio.client import connect

import duplex
from duplex import events
from duplex.audio.formats import from_pcm16
from duplex.gateway.auth.refusal_log import MAX_LINES
from tests.support import tones, twilio
from tests.support.caller import calling, words_of
from tests.support.serving import ROOT, SCRIPTED, serving, wait_until

pytestmark = pytest.mark.slow

CONFIG = f"""
extends = "{SCRIPTED[1]}"

[server]
gateways = 2
max_sessions = 4

[agents.clinic]
greeting = "hello"
mcp = [{{command = ["{sys.executable}", "{ROOT}/tests/tools/mcp_server.py"], allowed_tools = ["about"]}}]

[agents.desk]
hang_up = true
"""  # noqa: E501


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    (config := tmp_path_factory.mktemp("gateways") / "two.toml").write_text(CONFIG)
    with (
        patch.dict("os.environ", TWILIO_AUTH_TOKEN=twilio.AUTH_TOKEN),
        serving("--config", config) as server,
    ):
        yield server
        assert [line for line in server.log if line["level"] == "error"] == []


@pytest.fixture
def server(running):
    wait_until(lambda: running.metric("sessions") == [0])
    return running


async def ask(call, text):
    await call.send_text(text)
    return await next_of(call, events.ResponseEnded)


async def next_of(call, kind):
    async with asyncio.timeout(30):
        return await anext(event async for event in call if isinstance(event, kind))


async def mint(server, **session):
    async with httpx.AsyncClient(trust_env=False) as http:
        url = f"http://{server.address}/v1/realtime/client_secrets"
        return (await http.post(url, json={"session": session})).json()["value"]


async def test_the_refusals_of_all_gateways_share_one_limit_in_the_log(server):
    """This test comes first, since an earlier refusal's period could end in the middle of it."""

    async def refused():
        url = f"ws://{server.address}/v1/realtime"
        async with connect(url, origin="https://elsewhere.example", proxy=None) as socket:
            assert json.loads(await socket.recv())["error"]["code"] == "origin_not_allowed"

    await asyncio.gather(*(refused() for _ in range(3 * MAX_LINES)))
    server.metric("sessions")
    assert [line.get("code") for line in server.log].count("origin_not_allowed") == MAX_LINES


async def test_calls_use_both_gateways_and_are_admitted_and_counted_together(server):
    [opened] = server.metric("sessions_opened_total")
    async with contextlib.AsyncExitStack() as stack:
        callers = [await stack.enter_async_context(calling(server.address)) for _ in range(4)]
        with pytest.raises(duplex.CallError, match="all 4 sessions are in use"):
            await stack.enter_async_context(duplex.connect(server.address))
        assert server.health().json()["sessions"] == 4
        assert min(server.metric("gateway_sessions")) >= 1
        assert server.metric("sessions_opened_total") == [opened + 4]
        words = ["red", "green", "blue", "ada"]
        for caller, word in zip(callers, words, strict=True):
            caller.microphone.say(tones.speak(word))
        for caller, word in zip(callers, words, strict=True):
            response = await caller.response()
            assert words_of(response) == tones.hear(response["audio"]) == f"you said {word}"


async def test_a_secret_has_one_share_and_its_long_preset_is_found_everywhere(server):
    secret = await mint(server, type="realtime", instructions=secrets.token_hex(5000))
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(2):
            await stack.enter_async_context(duplex.connect(server.address, api_key=secret))
        with pytest.raises(duplex.CallError, match="one client secret may hold 2"):
            await stack.enter_async_context(duplex.connect(server.address, api_key=secret))


async def test_a_call_that_drops_is_resumed_through_the_other_gateway(server):
    async with duplex.connect(server.address, speak=False) as call:
        token, home = call._welcome.token, server.gateway_of(call._socket.transport)
        for _ in range(20):
            (dropped := call._socket).transport.abort()
            while call._socket in (None, dropped):
                await asyncio.sleep(0.02)
            if server.gateway_of(call._socket.transport) != home:
                break
        assert server.gateway_of(call._socket.transport) != home
        assert (await ask(call, "red")).text == "you said red"
        assert (call._welcome.token, call._welcome.restored) == (token, False)
        assert server.metric("sessions") == [1]
    wait_until(lambda: server.metric("sessions") == [0], 10)  # its goodbye was relayed too


async def test_an_mcp_server_runs_once_and_serves_every_gateway(server):
    def runs():
        return [line for line in server.log if line["event"] == "tool ran"]

    async with (
        duplex.connect(server.address, model="clinic", speak=False) as one,
        duplex.connect(server.address, model="clinic", speak=False) as other,
    ):
        for call in (one, other):
            await next_of(call, events.ResponseEnded)
            await call.send_text("time")
        await asyncio.to_thread(wait_until, lambda: len(runs()) == 2)
    assert [line["failed"] for line in runs()] == [False, False]
    [mcp] = [each for each in server.processes if "mcp_server" in each.cmdline()[-1]]
    assert mcp.ppid() == server.process.pid


async def test_twilio_is_told_how_a_call_ended_whichever_gateway_it_asks(server):
    async def phone():
        async with twilio.phoning(server.address, "desk") as call:
            call.say(tones.speak("time", twilio.RATE_HZ))
            return await call.ended(), call.announced

    assert await asyncio.gather(*(phone() for _ in range(4))) == [("hung_up", [])] * 4


async def test_requests_for_speech_are_served_and_counted_together(server):
    async with httpx.AsyncClient(base_url=f"http://{server.address}", trust_env=False) as http:
        body = {"model": "tts-1", "input": "red", "voice": "alloy", "response_format": "pcm"}
        answers = await asyncio.gather(*(http.post("/v1/audio/speech", json=body) for _ in "ab"))
    assert [tones.hear(from_pcm16(answer.content)) for answer in answers] == ["red", "red"]
    wait_until(lambda: sum(server.metric("audio_requests_total")) == 2)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_gateways_child_would_inherit_no_ring_and_no_socket(server):
    inherited = []
    for pid in server.gateways.values():
        for info in Path(f"/proc/{pid}/fdinfo").iterdir():
            with contextlib.suppress(FileNotFoundError):  # a connection has just closed
                flags = int(info.read_text().partition("flags:")[2].split()[0], 8)
                inherited += [] if flags & os.O_CLOEXEC else [int(info.name)]
    assert sorted(inherited) == [0, 0, 1, 1, 2, 2]
