"""One WebSocket joined to one session, through a protocol's codec."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Protocol

from starlette.websockets import WebSocket, WebSocketDisconnect

from duplex.session.actor import SessionActor
from duplex.session.events import AppendAudio, Command, Event, Rejected
from duplex.session.roster import FullError, Roster

Frame = str | bytes

MAX_MESSAGE_BYTES = 21 << 20  # Realtime allows 15 MiB of audio in one message, as base64
_MAX_UNSENT_BYTES = 4 << 20  # a minute of speech, on top of what the kernel holds
_AUDIO_PIECE_BYTES = 16 << 10
_CLOSE_TIMEOUT_S = 2
_POLICY_VIOLATION, _TOO_BIG, _INTERNAL_ERROR, _TRY_AGAIN_LATER = 1008, 1009, 1011, 1013


class Codec(Protocol):
    def decode(self, frame: Frame) -> Iterable[Command | Rejected]:
        """The commands in a client's message, or why there are none."""

    def encode(self, event: Event) -> Iterable[Frame]: ...


def audio_commands(audio: bytes) -> Iterator[Command]:
    """Audio in pieces that each hold up the event loop for no more than a few milliseconds."""
    for at in range(0, len(audio), _AUDIO_PIECE_BYTES):
        yield AppendAudio(audio[at : at + _AUDIO_PIECE_BYTES])


class Connection:
    """Sessions never wait for a client: one that falls too far behind is hung up on."""

    def __init__(self, socket: WebSocket, codec: Codec) -> None:
        self._socket = socket
        self._codec = codec
        self._unsent: deque[Frame] = deque()
        self._unsent_bytes = 0
        self._has_unsent = asyncio.Event()
        self._ending: asyncio.Future[tuple[int, str] | None] = asyncio.Future()

    async def serve(self, roster: Roster) -> None:
        try:
            session = roster.admit(
                self._queue, lambda: self._end((_INTERNAL_ERROR, "server error"))
            )
        except FullError as error:
            self._queue(Rejected("server_full", str(error)))
            await self._close(_TRY_AGAIN_LATER, "the server is full")
            return
        try:
            async with asyncio.TaskGroup() as group:
                tasks = group.create_task(self._read(session)), group.create_task(self._write())
                ending = await self._ending
                for task in tasks:
                    task.cancel()
        finally:
            roster.release(session)
        if ending:
            await self._close(*ending)

    def _end(self, ending: tuple[int, str] | None) -> None:
        """Close with a code and reason, or with None, note that the client has gone."""
        if not self._ending.done():
            self._ending.set_result(ending)

    def _queue(self, event: Event) -> None:
        for frame in self._codec.encode(event):
            self._unsent.append(frame)
            self._unsent_bytes += len(frame)
        self._has_unsent.set()
        if self._unsent_bytes > _MAX_UNSENT_BYTES:
            self._unsent.clear()
            self._end((_POLICY_VIOLATION, "the client is not reading"))

    async def _read(self, session: SessionActor) -> None:
        while (message := await self._socket.receive())["type"] == "websocket.receive":
            frame = message.get("text") or message.get("bytes") or ""
            if len(frame) > MAX_MESSAGE_BYTES:
                self._end((_TOO_BIG, f"a message may have {MAX_MESSAGE_BYTES} bytes"))
                return
            for index, command in enumerate(self._codec.decode(frame)):
                if index:
                    await asyncio.sleep(0)  # a huge message lets other sessions in between
                if isinstance(command, Rejected):
                    self._queue(command)
                else:
                    session.post(command)
        self._end(None)

    async def _write(self) -> None:
        with contextlib.suppress(WebSocketDisconnect):
            while True:
                await self._has_unsent.wait()
                self._has_unsent.clear()
                await self._send_unsent()
        self._end(None)

    async def _send_unsent(self) -> None:
        while self._unsent:
            frame = self._unsent.popleft()
            self._unsent_bytes -= len(frame)
            if isinstance(frame, str):
                await self._socket.send_text(frame)
            else:
                await self._socket.send_bytes(frame)

    async def _close(self, code: int, reason: str) -> None:
        with contextlib.suppress(WebSocketDisconnect, TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self._send_unsent()
                await self._socket.close(code, reason)
