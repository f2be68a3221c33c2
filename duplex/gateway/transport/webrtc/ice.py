"""A call has one UDP port, on which it answers the caller's ICE checks and seeks nobody out.

This is ICE-lite (RFC 8445, section 2.5). It needs no STUN server, and sends only to an address from
which a check has come with the call's password.
"""

import asyncio
import contextlib
import errno
import random
import secrets
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from aioice import stun
from aiortc import RTCIceParameters

from duplex.session.events import RefusedError

Address = tuple[Any, ...]

_MAX_DATAGRAM_BYTES = 2048
_MAX_ADDRESSES = 16
_MAX_QUEUED_DATAGRAMS = 256
# A call sends 50 datagrams a second, and a long message is a few hundred. The surplus is dropped.
_BURST_DATAGRAMS = 2000
_DATAGRAMS_PER_S = 500
_PEER_REFLEXIVE_PRIORITY = 1862270975
_DTLS, _RTP = range(20, 64), range(128, 192)  # by the first byte: RFC 7983


def bind(host: str, ports: tuple[int, int] | None) -> socket.socket:
    """Open any free UDP port in the range. Raises `RefusedError`."""
    choices = range(ports[0], ports[1] + 1) if ports else range(1)
    udp = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
    udp.setblocking(False)
    first = random.randrange(len(choices))
    for step in range(len(choices)):
        try:
            udp.bind((host, choices[(first + step) % len(choices)]))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                udp.close()
                cause = f"cannot open a UDP port on {host}: {error.strerror}; see webrtc.host"
                raise RefusedError("server_error", cause) from None
        else:
            return udp
    udp.close()
    raise RefusedError("server_full", "the server is full: all of webrtc.ports are in use")


class IceLite:
    """An `IceLite` sorts a port's datagrams. To aiortc's DTLS it stands for an ICE transport."""

    def __init__(
        self, udp: socket.socket, remote: RTCIceParameters, on_rtp: Callable[[bytes], None]
    ) -> None:
        self.local = RTCIceParameters(secrets.token_hex(4), secrets.token_hex(16))
        self.heard_at = time.monotonic()
        """When the caller last sent a valid check from the address that we send to."""
        self._udp = udp
        self._remote = remote
        self._on_rtp = on_rtp
        self._checked: deque[Address] = deque(maxlen=_MAX_ADDRESSES)
        self._peer: Address | None = None
        self._challenge: tuple[bytes, Address] | None = None
        self._dtls: asyncio.Queue[bytes] = asyncio.Queue(_MAX_QUEUED_DATAGRAMS)
        self._allowance: float = _BURST_DATAGRAMS
        self._counted_at = self.heard_at
        asyncio.get_running_loop().add_reader(udp, self._read)

    def send(self, datagram: bytes) -> None:
        if self._peer:
            self._send_to(datagram, self._peer)

    def close(self) -> None:
        if self._udp.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._udp)
            self._udp.close()

    async def _recv(self) -> bytes:
        return await self._dtls.get()

    async def _send(self, datagram: bytes) -> None:
        self.send(datagram)

    def _send_to(self, datagram: bytes, address: Address) -> None:
        with contextlib.suppress(OSError):  # a full buffer is one more way to lose a datagram
            self._udp.sendto(datagram, address)

    def _read(self) -> None:
        try:
            datagram, source = self._udp.recvfrom(_MAX_DATAGRAM_BYTES)
        except OSError:
            return
        if not datagram:
            return
        if datagram[0] < 4:
            self._take_stun(datagram, source)
        elif source in self._checked and self._can_afford():
            if datagram[0] in _RTP:
                self._on_rtp(datagram)
            elif datagram[0] in _DTLS and not self._dtls.full():
                # The handshake can end only if the caller really receives at this address.
                self._peer = self._peer or source
                self._dtls.put_nowait(datagram)

    def _can_afford(self) -> bool:
        now = time.monotonic()
        earned, self._counted_at = (now - self._counted_at) * _DATAGRAMS_PER_S, now
        self._allowance = min(_BURST_DATAGRAMS, self._allowance + earned)
        if can := self._allowance >= 1:
            self._allowance -= 1
        return can

    def _take_stun(self, datagram: bytes, source: Address) -> None:
        try:
            message = stun.parse_message(datagram)
        except (ValueError, struct.error):
            return
        if message.message_class is stun.Class.RESPONSE:
            if (message.transaction_id, source) == self._challenge:
                self._peer, self._challenge, self.heard_at = source, None, time.monotonic()
        elif message.message_class is stun.Class.REQUEST:
            key = str(self.local.password).encode()
            if message.check_message_integrity(key) and self._can_afford():
                self._answer(message, source, key)

    def _answer(self, check: stun.Message, source: Address, key: bytes) -> None:
        seen = {"XOR-MAPPED-ADDRESS": (source[0].partition("%")[0], source[1])}
        answer = stun.Message(stun.Method.BINDING, stun.Class.RESPONSE, check.transaction_id, seen)
        answer.add_message_integrity(key)
        self._send_to(bytes(answer), source)
        if source not in self._checked:
            self._checked.append(source)
        if source == self._peer:
            self.heard_at = time.monotonic()
        elif self._peer and "USE-CANDIDATE" in check.attributes:
            self._send_challenge(source)

    def _send_challenge(self, address: Address) -> None:
        """A source address can be forged, so the call moves only to one that answers our check."""
        attributes = {
            "USERNAME": f"{self._remote.usernameFragment}:{self.local.usernameFragment}",
            "PRIORITY": _PEER_REFLEXIVE_PRIORITY,
            "ICE-CONTROLLED": 0,
        }
        check = stun.Message(stun.Method.BINDING, stun.Class.REQUEST, attributes=attributes)
        check.add_message_integrity(str(self._remote.password).encode())
        self._challenge = check.transaction_id, address
        self._send_to(bytes(check), address)
