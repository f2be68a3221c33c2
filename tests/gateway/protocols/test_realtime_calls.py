"""These parts of a WebRTC call need no network. tests/webrtc has the rest."""

import sys

import httpx
import pytest

from duplex import create_app, load_config
from duplex.config.errors import ConfigError, convert
from duplex.config.schema import WebRtcConfig
from duplex.gateway.protocols.realtime.output_buffer import Notice, OutputBuffer
from duplex.session import events
from tests.support.serving import SCRIPTED

FRAME = b"\1" * 960


def playing(audio):
    buffer = OutputBuffer()
    assert buffer.take(events.AudioDelta("r", audio)) == [Notice("started", "r")]
    return buffer


def test_a_reply_has_stopped_only_once_it_has_ended_and_all_of_it_is_sent():
    buffer = playing(FRAME + FRAME[:100])
    buffer.take(events.ResponseEnded("r", "completed", None, ""))
    assert buffer.next_frame() == (FRAME, [events.Played("r", 20)])
    assert buffer.next_frame() == (FRAME[:100] + bytes(860), [])
    assert buffer.next_frame() == (None, [Notice("stopped", "r")])


def test_part_of_a_frame_waits_one_tick_for_the_rest():
    buffer = playing(FRAME[:100])
    assert buffer.next_frame()[0] is None
    buffer.take(events.AudioDelta("r", FRAME))
    assert [buffer.next_frame()[0] for _ in range(3)] == [FRAME, None, FRAME[:100] + bytes(860)]


def test_a_pause_keeps_the_audio_and_a_clear_says_how_much_was_sent():
    buffer = playing(FRAME * 9)
    buffer.next_frame()
    buffer.take(events.Paused())
    assert buffer.next_frame() == (None, [])
    buffer.take(events.Resumed())
    assert buffer.next_frame()[0] == FRAME
    told = buffer.take(events.Cleared(epoch=1))
    assert told == [Notice("cleared", "r"), events.Played("r", 40, epoch=1)]
    assert buffer.next_frame() == (None, [])


async def test_without_the_extra_the_route_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "aioice", None)
    transport = httpx.ASGITransport(create_app(load_config(SCRIPTED[1])))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        reply = await client.post("/v1/realtime/calls")
    assert reply.status_code == 501
    assert "pip install -e '.[webrtc]'" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "table",
    [{"host": "example.com"}, {"public_address": "0.0.0.0"}, {"ports": [9, 8]}, {"ports": [0, 8]}],
)
def test_a_bad_address_or_range_is_named(table):
    with pytest.raises(ConfigError, match=next(iter(table))):
        convert(table, WebRtcConfig, "webrtc")
