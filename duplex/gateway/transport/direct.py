"""Under `duplex serve`, most messages pass between a socket and its call with no task switch."""

import struct
from collections.abc import Callable

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets import frames
from websockets.frames import apply_mask  # type: ignore[attr-defined]
from websockets.http11 import Request
from websockets.protocol import State

from duplex.gateway.transport.interface import DIRECT, Frame

# The rest of a longer read goes through the call's task, which gives way to other calls. That is
# dearer, so a second's backlog must fit here, or a gateway that fell behind would not catch up.
_MAX_OFFERS_PER_READ = 64
_GOODBYE_S = 1.0  # within the time that the HTTP server gives its connections to end
_WHOLE_TEXT, _WHOLE_BINARY, _MASKED = 0x81, 0x82, 0x80  # RFC 6455, section 5.2
_SHORT, _MEDIUM, _LONG = (struct.Struct(head).pack for head in ("BB", "!BBH", "!BBQ"))


class DirectWebSocket(WebSocketsSansIOProtocol):
    """A `DirectWebSocket` is uvicorn's WebSocket, with a way round its queues in each direction.

    It frames the messages that it sends, and reads those that are small, whole and valid. All else
    is left to uvicorn.
    """

    offer: Callable[[Frame], bool] | None = None
    """A message that this takes is not queued for the app. It is set while the app is waiting."""
    _unparsed_bytes = 0  # the library's parser is in the middle of a frame

    def try_send(self, frame: Frame) -> bool:
        """Send a message now, unless the connection is closing or the client is behind."""
        transport = self.transport
        is_open = self.conn.state is State.OPEN and not transport.is_closing()
        if not (is_open and self.writable.is_set()):
            return False
        kind = _WHOLE_BINARY
        if isinstance(frame, str):
            kind, frame = _WHOLE_TEXT, frame.encode()
        if (size := len(frame)) < 126:
            head = _SHORT(kind, size)
        else:
            head = _MEDIUM(kind, 126, size) if size < 65536 else _LONG(kind, 127, size)
        transport.write(head + frame)
        return True

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if not self.close_sent:
            self.scope["extensions"][DIRECT] = {"connection": self}

    def shutdown(self) -> None:
        """Say that the server is restarting, and wait a moment for the client to agree.

        uvicorn would close the socket at once. Audio that is still arriving then resets the
        connection, and the client may never read the reason, or the last events before it.
        """
        if self.initial_response or not self.handshake_complete or self.transport.is_closing():
            super().shutdown()
            return
        self.stop_keepalive()
        if not self.close_sent:
            code = frames.CloseCode.SERVICE_RESTART
            self.queue.put_nowait({"type": "websocket.disconnect", "code": code})
            self.conn.send_close(code)
            self.transport.write(b"".join(self.conn.data_to_send()))
            self.close_sent = self.disconnected = True
        if self.read_paused:
            self.read_paused = False
            self.transport.resume_reading()
        if self.close_timer:
            self.close_timer.cancel()
        self.close_timer = self.loop.call_later(_GOODBYE_S, self.transport.abort)

    def data_received(self, data: bytes) -> None:
        is_between_messages = not (self._unparsed_bytes or self.frames)
        if self.offer and is_between_messages and self.queue.empty():
            data = data[_offer_frames(data, self.offer) :]
        if data:
            self._unparsed_bytes += len(data) if self.handshake_initiated else 0
            super().data_received(data)

    def handle_events(self) -> None:
        # A length that was spelled in more bytes than it needs ends the offers for good.
        for event in self.conn.events:
            if isinstance(event, frames.Frame):
                size = len(event.data)
                self._unparsed_bytes -= size + (6 if size < 126 else 8 if size < 65536 else 14)
        super().handle_events()


def _offer_frames(data: bytes, offer: Callable[[Frame], bool]) -> int:
    """Offer the first frames while each is a whole, plain message. Return the bytes taken."""
    at, offers, length = 0, 0, len(data)
    while at + 8 <= length and offers < _MAX_OFFERS_PER_READ:
        kind, size, start = data[at], data[at + 1] - _MASKED, at + 6
        if kind not in (_WHOLE_TEXT, _WHOLE_BINARY) or not 0 <= size <= 126:
            break
        if size == 126:
            size, start = data[at + 2] << 8 | data[at + 3], at + 8
        if (end := start + size) > length:
            break
        payload = apply_mask(data[start:end], data[start - 4 : start])
        if kind == _WHOLE_BINARY:
            is_taken = offer(payload)
        else:
            is_taken = payload.isascii() and offer(payload.decode())
        if not is_taken:
            break
        at, offers = end, offers + 1
    return at
