"""Messages keep their order and content, whichever way they go round uvicorn's queue."""

import asyncio
import random
from unittest import mock

import pytest
import uvicorn
from starlette.websockets import WebSocket
from uvicorn.server import ServerState
from websockets.client import ClientProtocol
from websockets.uri import parse_uri

from duplex.gateway.transport.direct import DirectWebSocket
from duplex.gateway.transport.websocket import WebSocketTransport


class Wire:
    """A `Wire` joins a client to the server's protocol, in reads of any size."""

    async def open(self):
        self.received, self.taken = [], 0
        self.client = ClientProtocol(parse_uri("ws://localhost/"))
        config = uvicorn.Config(self._app, interface="asgi3", log_config=None, ws_max_size=100_000)
        self.server = DirectWebSocket(config, ServerState(), {})
        socket = {"get_extra_info.return_value": None, "is_closing.return_value": False}
        self.server.connection_made(mock.Mock(write=self.client.receive_data, **socket))
        self.client.send_request(self.client.connect())
        await self.deliver()
        self.client.events_received()
        return self

    async def deliver(self, data=None):
        self.server.data_received(data or b"".join(self.client.data_to_send()))
        await asyncio.sleep(0)

    async def _app(self, scope, receive, send):
        self.transport = await WebSocketTransport.accept(WebSocket(scope, receive, send))
        while (frame := await self.transport.receive(self._take)) is not None:
            self.received.append(frame)

    def _take(self, frame):
        if is_taken := len(frame) != 7:
            self.received.append(frame)
            self.taken += 1
        return is_taken


@pytest.mark.parametrize("seed", range(4))
async def test_messages_arrive_in_order_however_the_reads_cut_them(seed):
    wire, chance, sent = await Wire().open(), random.Random(seed), []
    client = wire.client
    for _ in range(200):
        for _ in range(chance.choice([1, 1, 2, 12])):
            data = chance.randbytes(chance.choice([2, 7, 125, 126, 700, 700, 700, 65536]))
            if (kind := chance.randrange(8)) == 0:
                client.send_binary(data[:1], fin=False)
                client.send_ping(b"")
                client.send_continuation(data[1:], fin=True)
            elif kind < 3:
                data = data[:200].hex() + "é" * (kind == 1)
                client.send_text(data.encode())
            else:
                client.send_binary(data)
            sent.append(data)
        stream = b"".join(client.data_to_send())
        while stream:
            size = chance.choice([1, 2, 6, 8, 133, len(stream), len(stream), len(stream)])
            await wire.deliver(stream[:size])
            stream = stream[size:]
    assert wire.received == sent
    taken = wire.taken
    assert 0 < taken < len(sent)
    client.send_binary(b"last")
    await wire.deliver()
    assert wire.taken == taken + 1, "the shortcut is still open"


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        (b"\x82\x08unmasked", 1002),
        (b"\xc2\x82\0\0\0\0ab", 1002),
        (b"\x81\x82\0\0\0\0\xff\xff", 1007),
        (b"\x82\xff" + (100_001).to_bytes(8), 1009),
    ],
)
async def test_an_invalid_frame_closes_the_connection(frame, code):
    wire = await Wire().open()
    await wire.deliver(frame)
    assert (wire.client.close_rcvd.code, wire.received) == (code, [])


@pytest.mark.parametrize("size", [0, 125, 126, 65535, 65536])
async def test_a_message_of_any_length_is_framed_as_the_client_expects(size):
    wire = await Wire().open()
    data, text = random.Random(size).randbytes(size), "é" * (size // 2) + "x" * (size % 2)
    assert wire.server.try_send(data)
    assert wire.server.try_send(text)
    frames = [(each.opcode.name, each.data) for each in wire.client.events_received()]
    assert frames == [("BINARY", data), ("TEXT", text.encode())]


async def test_no_message_overtakes_those_that_wait_for_a_slow_client():
    wire = await Wire().open()
    running = asyncio.create_task(wire.transport.run(60))
    wire.transport.send(b"1")
    wire.server.pause_writing()
    wire.transport.send(b"2")
    for _ in range(3):
        await asyncio.sleep(0)
    assert [each.data for each in wire.client.events_received()] == [b"1"]
    wire.server.resume_writing()
    wire.transport.send("3")
    await asyncio.sleep(0)
    assert [each.data for each in wire.client.events_received()] == [b"2", b"3"]
    running.cancel()


async def test_a_server_that_stops_keeps_reading_until_the_client_has_seen_why():
    wire = await Wire().open()
    socket = wire.server.transport
    wire.client.send_binary(b"audio that is still on its way")
    wire.server.shutdown()
    await asyncio.sleep(0)
    assert (wire.client.close_rcvd.code, wire.transport.end_reason) == (1012, "server_shutdown")
    audio, goodbye = wire.client.data_to_send()
    await wire.deliver(audio)
    assert not any(each.called for each in (socket.close, socket.abort, socket.pause_reading))
    await wire.deliver(goodbye)
    assert socket.close.called
