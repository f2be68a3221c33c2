"""A Realtime client on aiortc's own peer connection. It runs only where there is just loopback."""

import asyncio
import contextlib
import fractions
import json
import socket
import time
from unittest import mock

import av
import httpx
import numpy as np
from aiortc import MediaStreamTrack, RTCConfiguration, RTCPeerConnection, RTCSessionDescription

from duplex.audio import libopus
from duplex.audio.formats import from_pcm16
from tests.support.caller import RATE_HZ, Caller, Inbox, Microphone


def require_loopback_only():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("WebRTC is tried only under tests/support/loopback-only")


class _Mouth(MediaStreamTrack):
    kind = "audio"

    def __init__(self):
        super().__init__()
        self._encoder = libopus.Encoder()
        self._packets = asyncio.Queue()
        self._samples = 0

    async def append(self, pcm):
        packet = av.Packet(self._encoder.encode(pcm))
        packet.pts, packet.time_base = self._samples, fractions.Fraction(1, RATE_HZ)
        self._samples += len(pcm) // 2
        self._packets.put_nowait(packet)

    async def recv(self):
        return await self._packets.get()


class RtcCaller(Caller):
    """It has the methods of a WebSocket `Caller`, and keeps each packet's audio with its time."""

    def __init__(self):
        require_loopback_only()
        Inbox.__init__(self)
        self.connection = RTCPeerConnection(RTCConfiguration(iceServers=[]))  # None means Google's
        self.frames = []
        self.mouth = _Mouth()
        self.channel = self.connection.createDataChannel("oai-events")
        self.channel.on("message", lambda message: self.note(json.loads(message)))
        self.channel.on("close", lambda: self.note({"type": "closed"}))
        self.connection.addTrack(self.mouth)
        self._decoder = libopus.Decoder()
        self.connection.getReceivers()[0]._handle_rtp_packet = self._hear  # with no jitter buffer

    async def offer(self):
        with mock.patch("aioice.ice.get_host_addresses", return_value=["127.0.0.1"]):
            await self.connection.setLocalDescription(await self.connection.createOffer())
        return self.connection.localDescription.sdp

    async def accept(self, answer):
        await self.connection.setRemoteDescription(RTCSessionDescription(answer, "answer"))
        self.session = (await self.next("session.created", timeout_s=20))["session"]

    async def send(self, kind, **fields):
        self.channel.send(json.dumps({"type": kind, **fields}))

    def audio(self):
        return np.concatenate([samples for _, samples in self.frames])

    async def _hear(self, packet, arrival_time_ms):
        self.frames.append((time.monotonic(), from_pcm16(self._decoder.decode(packet.payload))))


async def post(address, path, key=None, headers=(), **options):
    headers = dict(headers) | ({"Authorization": f"Bearer {key}"} if key else {})
    async with httpx.AsyncClient(trust_env=False, timeout=30, verify=False) as client:
        return await client.post(f"http://{address}{path}", headers=headers, **options)


async def post_offer(address, offer, key=None, session=None, query="", headers=()):
    if session is None:
        headers, body = {"Content-Type": "application/sdp", **dict(headers)}, {"content": offer}
    else:
        body = {"files": {"sdp": (None, offer), "session": (None, json.dumps(session))}}
    return await post(address, f"/v1/realtime/calls{query}", key, headers, **body)


@contextlib.asynccontextmanager
async def calling_by_webrtc(address, **options):
    caller, speaking = RtcCaller(), None
    try:
        reply = await post_offer(address, await caller.offer(), **options)
        assert reply.status_code == 201, reply.text
        caller.location, caller.answer = reply.headers["location"], reply.text
        caller.id = caller.location.rpartition("/")[2]
        await caller.accept(reply.text)
        caller.microphone = Microphone(caller.mouth.append)
        speaking = asyncio.create_task(caller.microphone.run())
        yield caller
    finally:
        if speaking:
            speaking.cancel()
        await caller.connection.close()
