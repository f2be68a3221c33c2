"""A `Peer` is a `Transport` over one WebRTC connection."""

import asyncio
import contextlib
import ipaddress
import secrets
import time
from collections import deque
from collections.abc import Callable

import structlog
from aioice.ice import get_host_addresses
from aiortc import RTCCertificate, RTCDtlsTransport
from websockets.frames import CloseCode

from duplex.config.schema import WebRtcConfig
from duplex.gateway.transport.interface import Frame
from duplex.gateway.transport.webrtc.channel import Channel
from duplex.gateway.transport.webrtc.ice import IceLite, bind
from duplex.gateway.transport.webrtc.sdp import read_offer, write_answer
from duplex.gateway.transport.webrtc.track import FRAME_S, Track

_MAX_UNREAD_BYTES = 4 << 20
_MIN_CHARGE_BYTES = 512
_REVIEW_S = 1
_MAX_CATCH_UP_FRAMES = 5  # after a longer stall, to make up for the lost time would be a burst
_PLAY_OUT_S = 0.3  # for the last words to leave the browser's jitter buffer
_CLOSE_TIMEOUT_S = 2


class Peer:
    """A `Peer` gives the caller's audio as frames of bytes, and the channel's messages as text.

    The audio is 16-bit PCM at 24 kHz. What is sent to the caller is asked of `next_frame`.
    """

    def __init__(self, config: WebRtcConfig, local_address: str, sdp: str) -> None:
        """`local_address` is the one on which the offer arrived. Raises `RefusedError`."""
        self.on_connected: Callable[[], None] = lambda: None
        self.next_frame: Callable[[], bytes | None] = lambda: None
        """It is called every 20 ms, and gives that much audio, or None for silence."""
        self.upcoming: Callable[[], bytes | bytearray] = bytes
        """It gives the audio that the next frames will have, unless the reply is paused or cut."""
        self.log = structlog.get_logger()
        self._config = config
        self._offer = offer = read_offer(sdp)
        host = config.host or local_address
        udp = bind(host, config.ports)
        self._ice = IceLite(udp, offer.ice, self._take_rtp)
        self._dtls = RTCDtlsTransport(self._ice, [RTCCertificate.generateCertificate()])  # type: ignore[arg-type]
        self._dtls._set_role("server")
        self._dtls.on("statechange", self._note_state)
        self._channel = offer.data and Channel(self._dtls, offer.data, self._deliver, self.end)
        self._track: Track | None = None
        self._ssrc = secrets.randbits(31) + 1
        addresses = [config.public_address] if config.public_address else _addresses_of(host)
        port, dtls = udp.getsockname()[1], self._dtls.getLocalParameters()
        self.answer = write_answer(offer, addresses, port, self._ice.local, dtls, self._ssrc)
        self._unread: deque[Frame] = deque()
        self._unread_bytes = 0
        self._has_unread, self._is_all_read = asyncio.Event(), asyncio.Event()
        self._shortcut: Callable[[Frame], bool] | None = None
        self._ended = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._active_at = time.monotonic()
        self._end_reason = "server_shutdown"
        self._was_ended_here = False

    @property
    def max_message_bytes(self) -> int | None:
        """The caller cannot take a longer message, so one would be dropped."""
        return self._channel.max_message_bytes if self._channel else None

    @property
    def is_connected(self) -> bool:
        return self._track is not None

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    @property
    def dropped(self) -> bool:
        return self._end_reason == "connection_lost"

    @property
    def end_reason(self) -> str:
        return self._end_reason

    async def receive(self, shortcut: Callable[[Frame], bool] | None = None) -> Frame | None:
        while not (self._unread or self.has_ended):
            self._is_all_read.set()
            self._has_unread.clear()
            self._shortcut = shortcut
            try:
                await self._has_unread.wait()
            finally:
                self._shortcut = None
        if self.has_ended:
            return None
        self._unread_bytes -= max(len(self._unread[0]), _MIN_CHARGE_BYTES)
        return self._unread.popleft()

    async def inject(self, message: str) -> None:
        """Add a message from elsewhere, once all before it have been read."""
        while self._unread and not self.has_ended:
            self._is_all_read.clear()
            await self._is_all_read.wait()
        self._enqueue(message)

    def send(self, frame: Frame) -> None:
        assert isinstance(frame, str)
        if self._channel and not self.has_ended:
            self._channel.send(frame)

    async def run(self, max_idle_s: float) -> None:
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(self._connect_and_watch(max_idle_s))
            await self._ended.wait()
            watching.cancel()

    def end(self, code: int, reason: str | None) -> None:
        """With no `reason`, it was the caller that ended it."""
        is_fault = code in (CloseCode.POLICY_VIOLATION, CloseCode.MESSAGE_TOO_BIG)
        cause = "client_error" if is_fault else reason or "caller_hung_up"
        self._finish(cause, is_ours=reason is not None)

    async def close(self) -> None:
        self._finish("server_shutdown")
        try:
            if self._track and self._was_ended_here:
                await asyncio.sleep(_PLAY_OUT_S)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                        await (self._channel.finish() if self._channel else asyncio.sleep(0))
        finally:
            if self._channel:
                self._channel._handle_disconnect()
            await self._dtls.stop()
            self._ice.close()

    def _finish(self, reason: str, *, is_ours: bool = False) -> None:
        if self.has_ended:
            return
        self._end_reason, self._was_ended_here = reason, is_ours
        for event in self._ended, self._has_unread, self._is_all_read:
            event.set()
        if self._timer:
            self._timer.cancel()
        if track := self._track:
            counts = {"packets": track.jitter.received, "lost": track.jitter.lost}
            self.log.info("webrtc ended", reason=reason, **counts)

    async def _connect_and_watch(self, max_idle_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._config.timeout_s):
                await self._dtls.start(self._offer.dtls)
        if self._dtls.state != "connected":
            is_refused = self._dtls.state == "failed"
            unreached = "nothing reached its UDP port: see webrtc.host and webrtc.public_address"
            self.log.warning(
                "webrtc not connected", cause="DTLS failed" if is_refused else unreached
            )
            self._finish("connection_lost")
            return
        if self._channel:
            await self._channel.open()
        keys = self._dtls._rx_srtp, self._dtls._tx_srtp
        self._track = track = Track(self._offer.payload_type, self._ssrc, *keys, self._ice.send)
        self.on_connected()
        self._tick(track, time.monotonic())
        while True:
            await asyncio.sleep(_REVIEW_S)
            track.report()
            if time.monotonic() - max(self._ice.heard_at, self._active_at) > self._config.timeout_s:
                self._finish("connection_lost")
            elif time.monotonic() - self._active_at > max_idle_s:
                self._finish("idle", is_ours=True)

    def _note_state(self) -> None:
        if self._dtls.state == "closed":
            self._finish("caller_hung_up")

    def _tick(self, track: Track, due_at: float) -> None:
        now = time.monotonic()
        behind = int((now - due_at) / FRAME_S)
        if has_stalled := behind > _MAX_CATCH_UP_FRAMES:
            track.skip(behind)
            due_at += behind * FRAME_S
        try:
            pcm = self.next_frame()
            if self._offer.wants_audio:
                track.send(pcm, self.upcoming())
            # After a stall of our own, the caller's packets are not missing but unread.
            if not has_stalled and (heard := track.jitter.advance(now)):
                self._offer_frame(heard)
        except Exception:  # or the call would stay open with no sound
            self.log.exception("webrtc audio crashed")
            self._finish("server_error", is_ours=True)
        if not self.has_ended:
            due_at += FRAME_S
            self._timer = asyncio.get_running_loop().call_later(
                due_at - time.monotonic(), self._tick, track, due_at
            )

    def _take_rtp(self, datagram: bytes) -> None:
        if self._track and (pcm := self._track.receive(datagram, time.monotonic())):
            self._deliver(pcm)

    def _deliver(self, frame: Frame) -> None:
        self._active_at = time.monotonic()
        self._offer_frame(frame)

    def _offer_frame(self, frame: Frame) -> None:
        if self.has_ended or (self._shortcut and not self._unread and self._shortcut(frame)):
            return
        self._enqueue(frame)
        # The first is not counted, since `inject` may have added a larger one.
        if self._unread_bytes - len(self._unread[0]) > _MAX_UNREAD_BYTES:
            self.end(CloseCode.POLICY_VIOLATION, "the client is sending too fast")

    def _enqueue(self, frame: Frame) -> None:
        self._unread.append(frame)
        self._unread_bytes += max(len(frame), _MIN_CHARGE_BYTES)
        self._has_unread.set()


def _addresses_of(host: str) -> list[str]:
    """A port that is bound to every interface is announced with the address of each."""
    if not ipaddress.ip_address(host).is_unspecified:
        return [host]
    is_v6 = ":" in host
    return get_host_addresses(not is_v6, is_v6) or ["::1" if is_v6 else "127.0.0.1"]
