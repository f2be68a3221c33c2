"""The data channel carries a call's events, with the bounds that aiortc's SCTP lacks."""

import asyncio
from collections.abc import Callable

from aiortc import RTCDataChannel, RTCDtlsTransport, RTCSctpTransport
from aiortc.sdp import MediaDescription
from websockets.frames import CloseCode

from duplex.gateway.transport.interface import MAX_UNSENT_BYTES
from duplex.gateway.transport.webrtc.sdp import SCTP_PORT

_MAX_STREAMS = 16
_MAX_PIECES = 2048  # of messages that are not yet whole

End = Callable[[int, str | None], None]


class Channel(RTCSctpTransport):
    """A `Channel` is the first data channel that the caller opens, whatever its label."""

    def __init__(
        self,
        dtls: RTCDtlsTransport,
        offered: MediaDescription,
        on_message: Callable[[str], None],
        end: End,
    ) -> None:
        super().__init__(dtls, SCTP_PORT)
        self._offered = offered
        self._on_message = on_message
        self._end = end
        self._channel: RTCDataChannel | None = None
        self._early: list[str] = []  # these wait for the channel to open
        self._early_bytes = 0
        self._closed = asyncio.Event()
        stated = offered.sctpCapabilities.maxMessageSize if offered.sctpCapabilities else 64 << 10
        self.max_message_bytes = stated or MAX_UNSENT_BYTES
        self.on("datachannel", self._adopt)

    async def open(self) -> None:
        assert self._offered.sctp_port
        await self.start(self._offered.sctpCapabilities, self._offered.sctp_port)

    def send(self, message: str) -> None:
        if len(message.encode()) > self.max_message_bytes:
            return
        if self._channel is None:
            self._early.append(message)
            self._early_bytes += len(message)
        elif self._channel.readyState == "open":
            self._channel.send(message)
        unsent = self._channel.bufferedAmount if self._channel else self._early_bytes
        if unsent > MAX_UNSENT_BYTES:
            self._end(CloseCode.POLICY_VIOLATION, "the client is not reading")

    async def finish(self) -> None:
        """Deliver what is left, and close the channel. To abort would be an error in a browser."""
        if channel := self._channel:
            channel.close()  # it waits for the messages before it
            await self._closed.wait()

    def _adopt(self, channel: RTCDataChannel) -> None:
        if self._channel is None:
            self._channel = channel
            channel.on("message", self._take)
            channel.on("close", lambda: self._end(CloseCode.NORMAL_CLOSURE, None))
            channel.on("close", self._closed.set)
            while self._early:
                self.send(self._early.pop(0))

    def _take(self, message: str | bytes) -> None:
        self._on_message(message if isinstance(message, str) else message.decode(errors="replace"))

    async def _handle_data(self, data: bytes) -> None:
        await super()._handle_data(data)
        streams = self._inbound_streams.values()
        pieces = len(self._sack_misordered) + sum(len(each.reassembly) for each in streams)
        if len(streams) > _MAX_STREAMS or pieces > _MAX_PIECES or self._advertised_rwnd < 0:
            self._end(CloseCode.MESSAGE_TOO_BIG, "the client sent too much on its data channels")
            self._handle_disconnect()
