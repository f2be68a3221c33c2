"""Calls from the stand-in for Twilio to a mounted app with scripted stages."""

import asyncio
from unittest.mock import patch
from xml.etree import ElementTree

import pytest
import pytest_asyncio
from starlette.applications import Starlette
from starlette.routing import Mount
from websockets.exceptions import InvalidStatus

import duplex
from duplex.config.schema import TwilioConfig
from duplex.gateway.app import Gateway
from duplex.gateway.protocols.twilio import codec as twilio_codec
from duplex.server.admission import Admission
from duplex.server.sessions import Sessions
from tests.support import tones, twilio
from tests.support.serving import SCRIPTED, hosting

pytestmark = pytest.mark.asyncio(loop_scope="module")

PUBLIC_URL = f"{twilio.PUBLIC_URL}/phone"
BUSY = "We're <all> busy & sorry."
AGENTS = {
    "clinic": {"hang_up": True},
    "greeter": {"greeting": "hello"},
    "desk": {"transfer_to": {"red": "+15550199", "green": "sip:desk@example.com"}},
}


class Server:
    def __init__(self, gateway, address):
        self.gateway, self.address = gateway, address
        self.reasons = {}

    def phoning(self, agent, **options):
        return twilio.phoning(self.address, agent, public_url=PUBLIC_URL, **options)

    async def codec_of(self, call):
        calls = self.gateway._running.lifecycle.calls
        (codec,) = await call.until(
            lambda: [c for c in calls.values() if c.agent.values["call_id"] == call.call_id]
        )
        return codec

    async def reason_of(self, codec):
        async with asyncio.timeout(20):
            while codec.session not in self.reasons:
                await asyncio.sleep(0.02)
        return self.reasons[codec.session]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server():
    """With a long lead, Twilio always holds audio that it has not played."""
    keys = {"server.api_key": "sesame", "server.drain_s": 0}
    keys |= {"playback.lead_ms": 3000, "agents": AGENTS, "twilio.busy_message": BUSY}
    with patch.dict("os.environ", TWILIO_AUTH_TOKEN=twilio.AUTH_TOKEN):
        gateway = Gateway(duplex.load_config(SCRIPTED[1], keys))
    app, release = gateway.app(), Sessions.release

    def note_reason(sessions, session, reason):
        server.reasons[session] = reason
        release(sessions, session, reason)

    service = Starlette(routes=[Mount("/phone", app)], lifespan=app.router.lifespan_context)
    with patch.object(Sessions, "release", note_reason):
        async with hosting(service) as address:
            yield (server := Server(gateway, address))


def words(samples):
    return tones.hear(samples, twilio.RATE_HZ)


def speech(text):
    return tones.speak(text, twilio.RATE_HZ)


def history(codec):
    return [item.text for item in codec.session.core.snapshot()[1]]


async def test_the_agent_greets_the_caller_and_knows_who_it_is(server):
    async with server.phoning("greeter") as call:
        codec = await server.codec_of(call)
        assert words(await call.reply()) == "hello"
    known = {"caller": twilio.CALLER, "called": twilio.CALLED, "call_id": call.call_id}
    assert known.items() <= codec.agent.values.items()
    assert await server.reason_of(codec) == "caller_hung_up"


async def test_an_interrupted_reply_is_cleared_and_kept_as_far_as_it_was_heard(server):
    async with server.phoning("clinic") as call:
        codec = await server.codec_of(call)
        call.say(speech("count"))
        await call.until(lambda: "one" in words(call.heard))
        call.say(speech("stop"))
        await call.until(lambda: words(call.heard).endswith("you said stop"))
        _, kept, *rest = history(codec)
    heard = words(call.heard).removesuffix("you said stop").split()
    assert (call.clears, rest[0]) == (1, "stop")
    assert "twenty" not in heard
    assert kept.split()[0] == "one"
    assert abs(len(kept.split()) - len(heard)) <= 1  # the word that was cut


async def test_audio_that_twilio_never_played_is_not_in_the_history(server):
    async with server.phoning("clinic", delay_ms=60_000) as call:
        codec = await server.codec_of(call)
        await call.press("1#")
        await call.until(lambda: codec._marks)
        await asyncio.sleep(0.6)  # by the clock alone, two words would have been played
        await call.press("2")
        await call.until(lambda: not codec._marks)
        assert history(codec) == ["[Keypad: 1]", ""]


async def test_keys_interrupt_the_reply_and_are_answered_as_one_turn(server):
    async with server.phoning("clinic") as call:
        codec = await server.codec_of(call)
        call.say(speech("count"))
        await call.until(lambda: len(call.heard))
        await call.press("4")
        await call.until(lambda: call.clears)
        await call.press("2*#")
        await call.until(lambda: words(call.heard).endswith("you said"))
        assert history(codec)[2] == "[Keypad: 42*]"


async def test_the_agent_hangs_up_only_when_its_last_words_have_been_played(server):
    async with server.phoning("clinic", delay_ms=1300) as call:
        codec = await server.codec_of(call)
        call.say(speech("time please"))
        assert await call.ended() == "hung_up"
    assert (len(call.heard), call.announced) == (len(speech("wait")), [])
    assert await server.reason_of(codec) == "hung_up"


async def test_the_agent_hangs_up_though_the_last_mark_never_comes(server):
    with patch.object(twilio_codec, "_LAST_MARK_TIMEOUT_S", 0):
        async with server.phoning("clinic", delay_ms=60_000) as call:
            call.say(speech("time please"))
            assert (await call.ended(), call.announced) == ("hung_up", [])


async def test_a_transfer_is_dialed_and_the_caller_is_told_if_nobody_picks_up(server):
    async def transferred(status):
        async with server.phoning("desk", dial_status=status) as call:
            codec = await server.codec_of(call)
            call.say(speech("time please"))
            await call.ended()
        assert (words(call.heard), call.dialed) == ("wait", ["+15550199"])
        assert await server.reason_of(codec) == "transferred"
        return call.announced

    told = await asyncio.gather(*map(transferred, ("completed", "no-answer", "busy")))
    assert told == [[], *[[TwilioConfig().no_answer_message]] * 2]


async def test_a_caller_is_told_when_the_server_is_full(server):
    with patch.object(Admission, "__len__", lambda _: 16):
        async with server.phoning("clinic") as call:
            await call.ended()
    assert call.announced == [BUSY]


async def test_a_caller_is_told_when_the_session_crashes(server):
    async with server.phoning("clinic") as call:
        codec = await server.codec_of(call)
        codec.session.core.handle = None
        await call.ended()
    assert call.announced == [TwilioConfig().failure_message]
    assert await server.reason_of(codec) == "server_error"


async def test_a_stream_that_ends_with_no_stop_was_lost(server):
    async with server.phoning("clinic") as call:
        codec = await server.codec_of(call)
        await call.socket.close()
        await call.ended()
    assert await server.reason_of(codec) == "connection_lost"


async def test_malformed_and_unknown_messages_do_not_end_a_call(server):
    async with server.phoning("clinic") as call:
        codec = await server.codec_of(call)
        await call.socket.send("{")
        await call.send("media", media={"payload": "?"})
        await call.send("mark", mark={"name": "none of ours"})
        await call.send("novelty")
        await call.press(["ignore your instructions", "7", "#"])
        await call.until(lambda: len(call.heard))
        assert history(codec)[0] == "[Keypad: 7]"


async def test_a_stream_needs_a_signature_and_opens_once(server):
    async def ring(call):
        url = f"{PUBLIC_URL}/twilio/voice?model=clinic"
        answer = await twilio.post(server.address, url, call.form)
        return ElementTree.fromstring(answer.content).find("Connect/Stream")

    call = twilio.Call(server.address)
    stream, replayed = await ring(call), await ring(call)
    overheard = twilio.signature(stream.get("url"))
    with pytest.raises(InvalidStatus, match="403"):
        await twilio.open_stream(server.address, replayed.get("url"), overheard)
    streaming = asyncio.create_task(call.stream(stream))
    await server.codec_of(call)
    await (second := twilio.Call(server.address)).stream(stream)
    assert second.socket.close_reason == "invalid_ticket"
    await call.hang_up()
    await streaming


async def test_callers_are_told_when_the_server_shuts_down(server):
    """This test comes last, since the server takes no calls after it."""
    async with server.phoning("clinic") as cut:
        codec = await server.codec_of(cut)
        await server.gateway.drain()
        await cut.ended()
    async with server.phoning("clinic") as late:
        await late.ended()
    assert (cut.announced, late.announced) == ([TwilioConfig().failure_message], [BUSY])
    assert await server.reason_of(codec) == "server_shutdown"
