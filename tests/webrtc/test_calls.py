"""Calls are made to a real server with aiortc's peer connection."""

import asyncio
import contextlib
import json
import re
import signal
import socket

import httpx
import openai
import pytest
from aioice import stun
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.support import tones
from tests.support.caller import Caller, Microphone, words_of
from tests.support.pictures import data_uri, painted
from tests.support.serving import ROOT, SCRIPTED_LEAD, duplex, serving
from tests.support.webrtc import RtcCaller, calling_by_webrtc, post, post_offer
from tests.web.browsing import until

pytestmark = pytest.mark.slow
KEY = "the-key"
CONFIG = "--config", ROOT / "tests/webrtc/server.toml"
SDK_EVENTS = TypeAdapter(RealtimeServerEvent)


@pytest.fixture
async def caller(server):
    async with calling_by_webrtc(server.address, key=KEY) as caller:
        yield caller
    for event in caller.events:
        assert event["type"] == "closed" or SDK_EVENTS.validate_python(event)


@pytest.fixture
async def offer():
    caller = RtcCaller()
    yield await caller.offer()
    await caller.connection.close()


async def mint(server, **session):
    reply = await post(
        server.address, "/v1/realtime/client_secrets", KEY, json={"session": session}
    )
    return reply.json()["value"]


@contextlib.asynccontextmanager
async def sideband(server, call_id, key=KEY):
    url, headers = f"ws://{server.address}/v1/realtime?call_id={call_id}", {"api-key": key}
    async with connect(url, additional_headers=headers) as socket:
        joined = Caller(socket)
        joined.listening = asyncio.create_task(joined.listen())
        yield joined
        joined.listening.cancel()


async def hang_up(server, reply):
    assert reply.status_code == 201, reply.text
    assert (await post(server.address, reply.headers["location"] + "/hangup", KEY)).is_success


def udp_ports(server):
    return [each.laddr for process in server.processes for each in process.net_connections("udp")]


def candidate(answer):
    [(address, port)] = set(re.findall(r"a=candidate:.* udp \d+ (\S+) (\d+) typ host", answer))
    return address, int(port)


def refusal(reply):
    return reply.status_code, reply.json()["error"]["code"]


async def test_a_spoken_turn_is_answered_on_the_track_whatever_formats_are_asked_for(caller):
    pcmu = {"format": {"type": "audio/pcmu"}}
    await caller.configure(audio={"input": pcmu, "output": pcmu})
    caller.microphone.say(tones.speak("hello ada"))
    await caller.next("output_audio_buffer.started")
    response = await caller.response()
    assert (await caller.next("output_audio_buffer.stopped"))["response_id"] == response["id"]
    assert words_of(response) == tones.hear(caller.audio()) == "you said hello ada"
    assert not caller.all("response.output_audio.delta")


async def test_a_barge_in_is_truncated_by_the_server_to_what_was_sent(caller):
    await caller.type("count")
    await until(lambda: caller.frames and "three" in tones.hear(caller.audio()))
    caller.microphone.say(tones.speak("no wait stop"))
    await caller.next("output_audio_buffer.cleared")
    truncated = await caller.next("conversation.item.truncated")
    await caller.next("output_audio_buffer.stopped")
    counted, _, answered = tones.hear(caller.audio()).partition(" you said ")
    assert answered == "no wait stop"
    assert abs(truncated["audio_end_ms"] / tones.WORD_MS - len(counted.split())) < 1
    await caller.send("conversation.item.retrieve", item_id=truncated["item_id"])
    [kept] = (await caller.next("conversation.item.retrieved"))["item"]["content"]
    assert abs(len(kept["transcript"].split()) - len(counted.split())) <= 1


async def test_a_cancel_and_a_clear_stop_the_reply_and_are_answered_once(caller):
    await caller.type("count")
    started = await caller.next("output_audio_buffer.started")
    await caller.send("response.cancel")
    await caller.send("output_audio_buffer.clear")
    await caller.next("conversation.item.truncated")
    await caller.configure()
    [cleared] = caller.all("output_audio_buffer.cleared")
    assert cleared["response_id"] == started["response_id"]
    await caller.send("output_audio_buffer.clear")
    await caller.next("output_audio_buffer.cleared")
    assert not caller.all("error") + caller.all("output_audio_buffer.stopped")


async def test_what_the_channel_cannot_carry_gets_an_error_and_the_call_goes_on(server, caller):
    await caller.append(bytes(960))
    assert "audio track" in (await caller.next("error"))["error"]["message"]
    caller.channel.send(b"\xff")
    assert (await caller.next("error"))["error"]["code"] == "invalid_json"
    tools = [{"type": "function", "name": f"t{n}", "description": "é" * 900} for n in range(200)]
    async with sideband(server, caller.id) as joined:
        await joined.send(
            "session.update", session={"tools": tools[:120], "instructions": "é" * 30000}
        )
        await joined.next("session.updated")
    assert (await caller.next("error"))["error"]["code"] == "event_too_large"
    await caller.configure(tools=[], instructions="")


async def test_a_call_ends_if_it_opens_too_many_channels_or_sends_an_endless_message(server):
    async with calling_by_webrtc(server.address, key=KEY) as caller:
        for number in range(17):
            caller.connection.createDataChannel(str(number))
        await caller.next("closed")
    async with calling_by_webrtc(server.address, key=KEY) as caller:
        caller.connection.sctp._remote_max_message_size = 0
        caller.channel.send("x" * (2 << 20))
        await caller.next("closed")
    assert [line["reason"] for line in server.log if "packets" in line][-2:] == ["client_error"] * 2


async def test_a_model_that_leads_is_heard_on_the_track():
    with serving(*SCRIPTED_LEAD) as server:
        async with calling_by_webrtc(server.address) as caller:
            caller.microphone.say(tones.speak("hello"))
            response = await caller.response()
            await caller.next("output_audio_buffer.stopped")
            assert tones.hear(caller.audio()) == words_of(response).strip() != ""


async def test_the_sdk_makes_a_call_in_both_forms_and_hangs_up(server):
    sdk = openai.AsyncOpenAI(api_key=KEY, base_url=f"http://{server.address}/v1")
    for given in {}, {"session": {"type": "realtime", "instructions": "Be brief."}}:
        caller = RtcCaller()
        made = await sdk.realtime.calls.create(sdp=await caller.offer(), **given)
        await caller.accept(made.text)
        assert (caller.session["instructions"] == "Be brief.") == bool(given)
        call_id = made.response.headers["location"].removeprefix("/v1/realtime/calls/")
        await sdk.realtime.calls.hangup(call_id)
        await caller.next("closed")
        with pytest.raises(openai.NotFoundError):
            await sdk.realtime.calls.hangup(call_id)
        await caller.connection.close()
    await until(lambda: not udp_ports(server) and server.health().json()["sessions"] == 0)


async def test_a_sideband_sees_the_call_answers_its_tool_and_ends_with_it(server, caller):
    async with sideband(server, caller.id) as joined:
        await joined.configure(tools=[{"type": "function", "name": "clock"}])
        caller.microphone.say(tones.speak("what time"))
        call = await joined.next("response.function_call_arguments.done")
        item = {"type": "function_call_output", "call_id": call["call_id"], "output": "nine"}
        await joined.send("conversation.item.create", item=item)
        await joined.send("response.create")
        await caller.next("output_audio_buffer.stopped")
        assert tones.hear(caller.audio()) == "you said nine"
        await caller.connection.close()
        await asyncio.wait_for(joined.listening, 20)


async def test_a_small_picture_fits_the_channel_and_a_large_one_a_sideband(server, caller):
    def frame(colour, size):
        part = {"type": "input_image", "image_url": data_uri(painted(colour) + bytes(size))}
        return {"type": "message", "role": "user", "content": [part]}

    await caller.send("conversation.item.create", item=frame("red", 180_000))
    await caller.next("conversation.item.added")
    async with sideband(server, caller.id) as joined:
        await joined.send("conversation.item.create", item=frame("blue", 5_000_000))
        await joined.type("one")
        assert words_of(await caller.response()) == "red blue one"
    with pytest.raises(ValueError, match="262144 bytes"):  # the answer told the client the limit
        await caller.send("conversation.item.create", item=frame("red", 200_000))


async def test_a_sideband_and_a_hang_up_find_their_call_through_the_other_gateway(server, caller):
    [home] = [
        process
        for process in server.gateway_processes
        if candidate(caller.answer) in [each.laddr for each in process.net_connections("udp")]
    ]
    for _ in range(40):
        async with sideband(server, caller.id) as joined:
            if server.gateway_of(joined.socket.transport) != home:
                await joined.type("red")
                assert words_of(await joined.response()) == "you said red"
                break
    assert words_of(await caller.response()) == "you said red"
    for _ in range(40):
        async with httpx.AsyncClient(base_url=f"http://{server.address}") as client:
            stream = (await client.get("/health")).extensions["network_stream"]
            port = stream.get_extra_info("client_addr")[1]
            if port not in [each.raddr.port for each in home.net_connections() if each.raddr]:
                await client.post(f"{caller.location}/hangup", headers={"api-key": KEY})
                break
    await caller.next("closed")


async def test_a_secret_joins_no_call_and_ends_only_its_own(server, caller):
    secret, other = await mint(server), await mint(server)
    async with calling_by_webrtc(server.address, key=secret) as guest:
        tries = (guest.id, secret, 401), (guest.id, "wrong", 401), ("rtc_unknown", KEY, 404)
        for call_id, key, status in tries:
            with pytest.raises(InvalidStatus) as denied:
                async with sideband(server, call_id, key):
                    pass
            assert denied.value.response.status_code == status
        for call, key, status in (caller, secret, 404), (guest, other, 404), (guest, None, 401):
            assert (
                await post(server.address, f"{call.location}/hangup", key)
            ).status_code == status
        assert (await post(server.address, f"{guest.location}/hangup", secret)).is_success
        await guest.next("closed")
    await caller.configure()


async def test_a_locked_agent_greets_a_slow_caller_in_full_stays_hidden_and_hangs_up(server):
    caller, secret = RtcCaller(), await mint(server, model="clinic")
    reply = await post_offer(server.address, await caller.offer(), secret)
    async with sideband(server, reply.headers["location"].rpartition("/")[2]) as joined:
        await joined.next("response.created")
        await asyncio.sleep(0.6)  # the greeting would be over
        await caller.accept(reply.text)
        await caller.next("output_audio_buffer.stopped")
        assert tones.hear(caller.audio()) == "hello red"
        await joined.configure()
        await caller.type("time")
        await caller.next("closed")
    assert caller.session["agent"] == "clinic"
    assert "door code" not in json.dumps(caller.events + joined.events)
    await caller.connection.close()


async def test_only_the_key_can_give_an_agents_variables_with_the_offer(server, offer):
    session = {"type": "realtime", "model": "clinic", "variables": {"name": "Ada"}}
    await hang_up(server, await post_offer(server.address, offer, KEY, session))
    reply = await post_offer(server.address, offer, await mint(server), session)
    assert refusal(reply) == (400, "invalid_value")
    unnamed = {"variables": session["variables"]}
    await hang_up(server, await post_offer(server.address, offer, KEY, unnamed, "?model=clinic"))
    reply = await post_offer(server.address, offer, KEY, {"model": "clinik"})
    assert refusal(reply) == (400, "model_not_found")


async def test_a_secret_holds_only_its_share_of_the_places(server, offer):
    secret = await mint(server)
    *admitted, last = [await post_offer(server.address, offer, secret) for _ in range(3)]
    assert refusal(last) == (429, "secret_in_use")
    for reply in admitted:
        await hang_up(server, reply)


async def test_only_an_allowed_page_may_ask_and_it_can_read_a_refusal(server, offer):
    async def preflight(headers):
        async with httpx.AsyncClient() as client:
            return await client.options(
                f"http://{server.address}/v1/realtime/calls", headers=headers
            )

    page = {"Origin": "http://127.0.0.1:3000"}
    asking = {"Access-Control-Request-Headers": "authorization,x-openai-agents-sdk"}
    allowed = (await preflight(page | asking)).headers
    assert allowed["access-control-allow-headers"] == "authorization,x-openai-agents-sdk"
    refused = await post_offer(server.address, offer, "ek_old", headers=page)
    assert refusal(refused) == (401, "invalid_api_key")
    assert refused.headers["access-control-allow-origin"] == page["Origin"]
    stranger = {"Origin": "http://127.0.0.1:3001"}
    made = await post_offer(server.address, offer, KEY, headers=stranger)
    for reply in await preflight(stranger), made:
        assert refusal(reply) == (403, "origin_not_allowed")
        assert "access-control-allow-origin" not in reply.headers


async def test_a_bad_request_is_told_its_cause_and_leaves_no_port_open(server, offer):
    form = "multipart/form-data; boundary=x"
    for kind, body, cause in [
        ("application/json", "{}", "application/sdp"),
        ("application/sdp", "hello", "must be SDP"),
        ("application/sdp", "v=0\r\nm=audio\r\n", "cannot be read"),
        ("application/sdp", offer.replace("opus", "speex"), "Opus"),
        ("application/sdp", offer.replace("a=fingerprint", "a=x"), "fingerprint"),
        ("application/sdp", offer.replace("a=group", "a=x"), "bundle"),
        ("application/sdp", offer + "a=x\r\n" * 20_000, "characters"),
        ("multipart/form-data", "x", "boundary"),
        (form, "--x--\r\n", "no part `sdp`"),
    ]:
        headers = {"Content-Type": kind}
        reply = await post(server.address, "/v1/realtime/calls", KEY, headers, content=body)
        assert reply.is_client_error
        assert cause in reply.json()["error"]["message"]
    reply = await post_offer(server.address, offer, KEY, {"instructions": 7})
    assert "instructions" in reply.json()["error"]["message"]
    await until(lambda: not udp_ports(server))


async def test_nothing_is_sent_to_an_address_until_it_shows_the_calls_password(server, offer):
    with socket.socket(type=socket.SOCK_DGRAM) as named:
        named.bind(("127.0.0.1", 0))
        named.settimeout(0.5)
        line = f"a=candidate:1 1 udp 2130706431 127.0.0.1 {named.getsockname()[1]} typ host"
        reply = await post_offer(server.address, re.sub("a=candidate:.*", line, offer), KEY)
        assert candidate(reply.text) in udp_ports(server)
        password = re.search(r"a=ice-pwd:(\w+)", reply.text)[1]
        for datagram in check("wrong"), b"", b"\0\1", b"\x16" * 40, b"\x80" * 40:
            named.sendto(datagram, candidate(reply.text))
        with pytest.raises(TimeoutError):
            named.recv(2000)
        named.settimeout(20)
        named.sendto(check(password), candidate(reply.text))
        answer = stun.parse_message(named.recv(2000))
        assert answer.attributes["XOR-MAPPED-ADDRESS"] == named.getsockname()
    await hang_up(server, reply)


async def test_a_call_moves_to_a_new_address_only_once_that_has_answered(caller):
    password = re.search(r"a=ice-pwd:(\w+)", caller.answer)[1]
    with socket.socket(type=socket.SOCK_DGRAM) as moved:
        moved.settimeout(20)
        moved.sendto(check(password, "USE-CANDIDATE"), candidate(caller.answer))
        _, challenge = (stun.parse_message(moved.recv(2000)) for _ in range(2))
        await caller.configure()  # the call is still where it was
        answer = stun.Message(stun.Method.BINDING, stun.Class.RESPONSE, challenge.transaction_id)
        moved.sendto(bytes(answer), candidate(caller.answer))
        assert moved.recv(2000)[0] >= 20  # it is DTLS or audio


def check(password, *flags):
    attributes = {"USERNAME": "a:b", **dict.fromkeys(flags)}
    message = stun.Message(stun.Method.BINDING, stun.Class.REQUEST, attributes=attributes)
    message.add_message_integrity(password.encode())
    return bytes(message)


async def test_a_caller_with_another_certificate_than_its_offers_is_not_connected(server):
    caller, forged = RtcCaller(), "a=fingerprint:sha-256 " + ":".join(["00"] * 32)
    offer = re.sub(r"a=fingerprint:[^\r]*", forged, await caller.offer())
    accepting = asyncio.create_task(
        caller.accept((await post_offer(server.address, offer, KEY)).text)
    )
    await until(lambda: any(line.get("cause") == "DTLS failed" for line in server.log))
    await until(lambda: not udp_ports(server))
    accepting.cancel()
    assert not caller.all("session.created")
    await caller.connection.close()


async def test_ports_the_public_address_and_both_deadlines_follow_the_config(offer):
    # The system picks no port this low for another socket.
    options = "ports=[20000,20001]", "host=0.0.0.0", "public_address=127.0.0.2", "timeout_s=2"
    with serving(
        *CONFIG, "--set=server.gateways=1", *(f"--set=webrtc.{each}" for each in options)
    ) as server:
        *admitted, last = [await post_offer(server.address, offer, KEY) for _ in range(3)]
        assert {candidate(each.text) for each in admitted} == {
            ("127.0.0.2", 20000 + n) for n in (0, 1)
        }
        assert refusal(last) == (503, "server_full")
        await until(lambda: not udp_ports(server))
        caller = RtcCaller()
        reply = await post_offer(server.address, await caller.offer(), KEY)
        await caller.accept(reply.text.replace("127.0.0.2", "127.0.0.1"))
        speaking = asyncio.create_task(Microphone(caller.mouth.append).run())
        await asyncio.sleep(3.5)  # its checks are further apart than the deadline
        await caller.configure()
        speaking.cancel()
        await caller.connection.sctp.transport.transport._connection.close()  # with no goodbye
        await until(lambda: not udp_ports(server))
        await caller.connection.close()
        ends = [
            line.get("reason") or line["cause"] for line in server.log if "rtc" in line["event"]
        ]
        assert [end[:15] for end in ends] == ["nothing reached"] * 2 + ["connection_lost"]


async def test_a_call_is_counted_and_recorded_and_outlasts_the_start_of_a_drain(tmp_path, offer):
    with serving(*CONFIG, "--record", tmp_path) as server:
        async with calling_by_webrtc(server.address, key=KEY) as caller:
            async with httpx.AsyncClient(headers={"api-key": KEY}) as client:
                metrics = await client.get(f"http://{server.address}/metrics")
            assert re.search(r"^duplex_sessions\S* 1\.0", metrics.text, re.M)
            server.process.send_signal(signal.SIGTERM)
            await until(lambda: server.health().status_code == 503)
            assert refusal(await post_offer(server.address, offer, KEY)) == (503, "server_draining")
            caller.microphone.say(tones.speak("blue"))
            assert words_of(await caller.response()) == "you said blue"
        await until(lambda: server.process.poll() == 0)
    [recording] = tmp_path.glob("*.mcap")
    replayed = duplex("replay", recording)
    assert replayed.returncode == 0, replayed.stderr
    assert "you said blue" in replayed.stdout
