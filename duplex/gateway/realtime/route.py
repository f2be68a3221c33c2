"""`/v1/realtime`: a session that lasts as long as its socket."""

from collections.abc import Iterable, Iterator

import msgspec
from starlette.websockets import WebSocket

from duplex.gateway.access import Access
from duplex.gateway.connection import Connection, Frame
from duplex.gateway.realtime.codec import RealtimeCodec
from duplex.pipeline.config import Config
from duplex.session.core import Open
from duplex.session.events import Command, Event, RefusedError, Rejected
from duplex.session.roster import Roster


class _RealtimeConnection(Connection):
    """A frame is decoded as it is received, since that is where the reader can wait."""

    def __init__(self, socket: WebSocket) -> None:
        super().__init__(socket)
        self.codec = RealtimeCodec(socket.query_params.get("model", "duplex"))
        self._decoded: Iterable[Command | Rejected] = ()

    async def receive(self) -> Frame | None:
        if (frame := await super().receive()) is not None:
            self._decoded = await self.codec.decode(frame)
        return frame

    def commands(self, _frame: Frame) -> Iterator[Command]:
        for result in self._decoded:
            if isinstance(result, Rejected):
                self.tell(result)
            else:
                yield result

    def tell(self, event: Event) -> None:
        self.send(self.codec.encode(event))


async def serve_realtime(socket: WebSocket, config: Config, access: Access, roster: Roster) -> None:
    connection = await _RealtimeConnection.accept(socket)
    try:
        if _asks_for_beta(socket):
            raise beta_refusal()
        preset = access.admit(socket)
        if socket.query_params.get("intent") == "transcription":
            preset = msgspec.structs.replace(preset, type="transcription")
        settings = connection.codec.open(config.session, preset)
        session = roster.admit(connection.tell, connection.end_in_error)
    except RefusedError as refusal:
        connection.tell(refusal.event())
        connection.refuse(refusal)
    else:
        try:
            session.post(Open(settings))
            await connection.carry(connection.commands, session)
        finally:
            roster.release(session)
    await connection.close()


def beta_refusal() -> RefusedError:
    return RefusedError(
        "beta_api_shape_disabled",
        "the Realtime beta is retired: send no OpenAI-Beta header or openai-beta subprotocol, and "
        "in the openai SDK use client.realtime instead of client.beta.realtime",
    )


def _asks_for_beta(socket: WebSocket) -> bool:
    in_header = any("realtime=v1" in value for value in socket.headers.getlist("openai-beta"))
    return in_header or "openai-beta.realtime-v1" in socket.scope.get("subprotocols", ())
