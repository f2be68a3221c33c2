"""A connection's messages become its session's commands here."""

import asyncio
import time
from collections.abc import Awaitable, Iterable, Iterator
from typing import Protocol

from websockets.frames import CloseCode

from duplex.gateway.sleep.backlog import Backlog
from duplex.gateway.transport.interface import Frame, Transport
from duplex.server.actor import SessionActor
from duplex.server.sessions import Sessions
from duplex.session.core import Link
from duplex.session.events import Command

AUDIO_PIECE_BYTES = 16 << 10
_WORK_SLICE_S = 0.005
_MAX_REST_S = 0.1
# After this much by the shortcut, a message goes the long way, where observers can hold it back.
_MAX_SHORTCUT_BYTES = 128 << 10


class _Codec(Protocol):
    """A `_Codec` is as much of a `Codec` as a reader needs."""

    session: SessionActor
    unposted: Iterator[Command]

    def decode(self, frame: Frame) -> Iterable[Command] | Awaitable[Iterable[Command]]: ...

    def decode_routine(self, frame: Frame) -> Command | None: ...


class Reader:
    """A reader posts one connection's commands, and lets other sessions in between them."""

    def __init__(self, codec: _Codec, transport: Transport, sessions: Sessions) -> None:
        self._codec = codec
        self._transport = transport
        self._sessions = sessions
        self._began_at = 0.0  # of the current step
        self._worked_s = 0.0  # since it last gave way
        self._shortcut_bytes = 0

    async def run(self, backlog: Backlog | None = None) -> None:
        """A `backlog` has been reading the connection until now, and its messages go first."""
        codec, transport = self._codec, self._transport
        if refusal := await codec.session.settled():
            transport.end(CloseCode.POLICY_VIOLATION, refusal)
            return
        self._began_at = time.monotonic()
        await self._post(codec.unposted, is_large=True)
        if backlog:
            for kept in backlog.kept():
                await self._take(kept)
            codec.session.post(Link(up=True))
        if backlog is not None:
            frame = await backlog.last()
            if transport.has_ended:
                return
            if frame is not None:
                await self._take(frame)
        while (frame := await transport.receive(self._shortcut)) is not None:
            await self._take(frame)

    async def _take(self, frame: Frame) -> None:
        self._shortcut_bytes = 0
        await self._sessions.make_room(self._codec.session, len(frame))
        self._began_at = time.monotonic()
        if not self._shortcut(frame):
            if isinstance(commands := self._codec.decode(frame), Awaitable):
                commands = await commands
            await self._post(commands, is_large=len(frame) > AUDIO_PIECE_BYTES)
        await self._give_way()  # a message that was refused took time too

    def _shortcut(self, frame: Frame) -> bool:
        self._shortcut_bytes += len(frame)
        if len(frame) > AUDIO_PIECE_BYTES or self._shortcut_bytes > _MAX_SHORTCUT_BYTES:
            return False
        if (command := self._codec.decode_routine(frame)) is None:
            return False
        self._codec.session.post(command)
        return True

    async def _post(self, commands: Iterable[Command], *, is_large: bool) -> None:
        session = self._codec.session
        for command in commands:
            session.post(command)
            await self._give_way(always=is_large)
            await self._sessions.make_room(session, 0)
            await session.settled()
            self._began_at = time.monotonic()

    async def _give_way(self, *, always: bool = False) -> None:
        """Serving another caller takes several turns of the loop, so a long step earns a rest."""
        step_s = time.monotonic() - self._began_at
        self._worked_s += step_s
        if always or self._worked_s > _WORK_SLICE_S:
            self._worked_s = 0.0
            await asyncio.sleep(min(step_s, _MAX_REST_S) if step_s > _WORK_SLICE_S else 0)
