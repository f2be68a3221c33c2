"""A call's audio travels as Opus in SRTP, one stream each way."""

import secrets
import struct
from collections.abc import Callable

import pylibsrtp
from aiortc import rtp

from duplex.audio.libopus import FRAME_SAMPLES
from duplex.audio.opus import CLOCK_HZ, RATE_HZ
from duplex.gateway.transport.webrtc.encoding import AheadEncoder
from duplex.gateway.transport.webrtc.jitter import JitterBuffer

FRAME_S = FRAME_SAMPLES / RATE_HZ
_HEADER = struct.Struct("!BBHII")
_VERSION = 0x80


class Track:
    """A `Track` encodes and encrypts what is sent, and does the reverse for what is received."""

    def __init__(
        self,
        payload_type: int,
        ssrc: int,
        inbound: pylibsrtp.Session,
        outbound: pylibsrtp.Session,
        send: Callable[[bytes], None],
    ) -> None:
        self.jitter = JitterBuffer()
        self._payload_type = payload_type
        self._ssrc = ssrc
        self._inbound = inbound
        self._outbound = outbound
        self._send = send
        self._encoder = AheadEncoder()
        self._number, self._timestamp = secrets.randbits(15), secrets.randbits(31)
        self._their_ssrc: bytes | None = None
        self._reported = 0, 0

    def receive(self, datagram: bytes, now: float) -> bytes:
        """Return the PCM that is now ready. RTCP, and any stream but the first, are passed over."""
        ssrc = datagram[8 : _HEADER.size]
        if len(datagram) <= _HEADER.size or datagram[1] & 0x7F != self._payload_type:
            return b""
        if self._their_ssrc not in (None, ssrc):
            return b""
        try:
            packet = rtp.RtpPacket.parse(self._inbound.unprotect(datagram))
        except (pylibsrtp.Error, ValueError):
            return b""
        self._their_ssrc = ssrc
        return self.jitter.push(packet.sequence_number, packet.timestamp, packet.payload, now)

    def send(self, pcm: bytes | None, upcoming: bytes | bytearray) -> None:
        """Send one frame, or silence to keep the player's clock steady. `upcoming` may follow."""
        payload = self._encoder.encode(pcm)
        self._number = (self._number + 1) & 0xFFFF
        self.skip(1)
        head = _HEADER.pack(_VERSION, self._payload_type, self._number, self._timestamp, self._ssrc)
        self._send(self._outbound.protect(head + payload))
        self._encoder.foresee(upcoming)

    def skip(self, frames: int) -> None:
        self._timestamp = (self._timestamp + frames * round(FRAME_S * CLOCK_HZ)) & 0xFFFFFFFF

    def report(self) -> None:
        """Tell the caller of our losses. A browser adds error correction only once it knows."""
        if self._their_ssrc is None:
            return
        jitter = self.jitter
        received, lost = jitter.received - self._reported[0], jitter.lost - self._reported[1]
        self._reported = jitter.received, jitter.lost
        info = rtp.RtcpReceiverInfo(
            ssrc=int.from_bytes(self._their_ssrc),
            fraction_lost=min(255, 256 * lost // max(1, received + lost)),
            packets_lost=rtp.clamp_packets_lost(jitter.lost),
            highest_sequence=(jitter.next_number - 1) & 0xFFFFFFFF,
            jitter=0,
            lsr=0,
            dlsr=0,
        )
        self._send(self._outbound.protect_rtcp(bytes(rtp.RtcpRrPacket(self._ssrc, [info]))))
