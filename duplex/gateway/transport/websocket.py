"""The WebSocket transport bounds what a client may send, and what may wait to be sent to it."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Self

from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState
from websockets.frames import CloseCode

from duplex.gateway.transport.interface import DIRECT, MAX_UNSENT_BYTES, Frame

if TYPE_CHECKING:
    from duplex.gateway.transport.direct import DirectWebSocket

MAX_MESSAGE_BYTES = 21 << 20  # Realtime allows 15 MiB of audio in one message, as base64
# What a client may send: this much at once, and then thirty times the pace of speech. It is hung up
# on, not slowed down, since behind a proxy with no back-pressure the rest would only pile up.
_BURST_BYTES = 64 << 20
_BYTES_PER_S = 2 << 20
_MIN_CHARGE_BYTES = 1 << 10
_CLOSE_TIMEOUT_S = 2
_SUBPROTOCOLS = ("realtime", "duplex")
_MEANT = {1000, 1001, 1009, 1012}  # a normal close, going away, too big, and a restart
_BROKEN = {1002, 1006, 1011}  # garbled, cut with no goodbye, and a missing pong


class WebSocketTransport:
    """A `WebSocketTransport` is a `Transport` over one WebSocket."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        extension = (socket.scope.get("extensions") or {}).get(DIRECT, {})
        self._direct: DirectWebSocket | None = extension.get("connection")
        self._is_writing = False
        self._unsent: deque[Frame] = deque()
        self._unsent_bytes = 0
        self._has_unsent = asyncio.Event()
        self.has_ended = False
        self._ended = asyncio.Event()
        self._heard_at = self._saved_at = time.monotonic()
        self._allowance_bytes: float = _BURST_BYTES
        self._code = 0
        self._is_idle = False
        self._reason: str | None = None  # None if it was the client that ended it

    @classmethod
    async def accept(cls, socket: WebSocket) -> Self:
        """A browser that offers subprotocols, as it must to present a key, needs one chosen."""
        offered = socket.scope.get("subprotocols", ())
        await socket.accept(next((name for name in offered if name in _SUBPROTOCOLS), None))
        return cls(socket)

    @property
    def dropped(self) -> bool:
        """A failed keepalive also closes with a code, so only some codes count as meant."""
        return self.has_ended and self._reason is None and self._code not in _MEANT

    @property
    def end_reason(self) -> str:
        if self._is_idle:
            return "idle"
        # The ASGI server itself closes with this code as it stops, or cancels our task.
        if self._code == CloseCode.SERVICE_RESTART or not self.has_ended:
            return "server_shutdown"
        if self._code == CloseCode.MESSAGE_TOO_BIG or (self._reason and self._code not in _MEANT):
            return "client_error"
        return "connection_lost" if self._code in _BROKEN else "caller_hung_up"

    def send(self, frame: Frame) -> None:
        if self.has_ended:
            return
        if self._direct and not (self._unsent or self._is_writing) and self._direct.try_send(frame):
            return
        self._unsent.append(frame)
        self._unsent_bytes += len(frame)
        self._has_unsent.set()
        if self._unsent_bytes > MAX_UNSENT_BYTES:
            self._unsent.clear()
            self.end(CloseCode.POLICY_VIOLATION, "the client is not reading")

    def end(self, code: int, reason: str | None) -> None:
        if not self.has_ended:
            self.has_ended, self._code, self._reason = True, code, reason
            self._ended.set()

    async def receive(self, shortcut: Callable[[Frame], bool] | None = None) -> Frame | None:
        if self._direct and shortcut:
            self._direct.offer = partial(self._offer, shortcut)
        try:
            message = await self._socket.receive()
        finally:
            if self._direct:
                self._direct.offer = None
        frame: Frame = message.get("text") or message.get("bytes") or ""
        if message["type"] != "websocket.receive":
            # uvicorn has one code for a goodbye with no code and for a cut, which has no reason.
            is_cut = message["code"] == CloseCode.NO_STATUS_RCVD and "reason" not in message
            self.end(CloseCode.ABNORMAL_CLOSURE if is_cut else message["code"], None)
        elif len(frame) > MAX_MESSAGE_BYTES:
            self.end(CloseCode.MESSAGE_TOO_BIG, f"a message may have {MAX_MESSAGE_BYTES} bytes")
        elif not self._can_afford(frame):
            self.end(CloseCode.POLICY_VIOLATION, "the client is sending too fast")
        return None if self.has_ended else frame

    async def run(self, max_idle_s: float) -> None:
        async with asyncio.TaskGroup() as group:
            writer = group.create_task(self._write())
            while not self.has_ended:
                if (left_s := self._heard_at + max_idle_s - time.monotonic()) <= 0:
                    self._is_idle = True
                    reason = f"the client sent nothing for {max_idle_s:g} s"
                    self.end(CloseCode.POLICY_VIOLATION, reason)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(left_s):
                        await self._ended.wait()
            writer.cancel()

    async def close(self) -> None:
        if self._reason is not None and self._socket.application_state is WebSocketState.CONNECTED:
            with contextlib.suppress(WebSocketDisconnect, TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                    await self._send_unsent()
                    await self._socket.close(self._code, self._reason)

    def _offer(self, shortcut: Callable[[Frame], bool], frame: Frame) -> bool:
        """A client that has spent its allowance goes the long way, where that is topped up."""
        left_bytes = self._allowance_bytes - max(len(frame), _MIN_CHARGE_BYTES)
        if self.has_ended or left_bytes < 0 or not shortcut(frame):
            return False
        self._heard_at, self._allowance_bytes = time.monotonic(), left_bytes
        return True

    def _can_afford(self, frame: Frame) -> bool:
        now = time.monotonic()
        saved = min(_BURST_BYTES, self._allowance_bytes + (now - self._saved_at) * _BYTES_PER_S)
        self._heard_at = self._saved_at = now
        self._allowance_bytes = saved - max(len(frame), _MIN_CHARGE_BYTES)
        return self._allowance_bytes >= 0

    async def _write(self) -> None:
        # It is left to the reader to notice that the client has gone, since it learns the code.
        with contextlib.suppress(WebSocketDisconnect):
            while await self._has_unsent.wait():
                self._has_unsent.clear()
                self._is_writing = True
                await self._send_unsent()
                self._is_writing = False

    async def _send_unsent(self) -> None:
        while self._unsent:
            frame = self._unsent.popleft()
            self._unsent_bytes -= len(frame)
            if isinstance(frame, str):
                await self._socket.send_text(frame)
            else:
                await self._socket.send_bytes(frame)
