"""`/v1/realtime`: a session that lasts as long as its socket."""

from collections.abc import Iterator

from starlette.websockets import WebSocket

from duplex.gateway.connection import Connection, Frame
from duplex.gateway.realtime.codec import RealtimeCodec
from duplex.pipeline.config import Config
from duplex.session.core import Open
from duplex.session.events import Command, Event, RefusedError, Rejected
from duplex.session.roster import Roster


async def serve_realtime(socket: WebSocket, config: Config, roster: Roster) -> None:
    await socket.accept("realtime" if "realtime" in socket.scope.get("subprotocols", ()) else None)
    connection = Connection(socket)
    codec = RealtimeCodec(socket.query_params.get("model", "duplex"))

    def tell(event: Event) -> None:
        connection.send(codec.encode(event))

    def decode(frame: Frame) -> Iterator[Command]:
        for result in codec.decode(frame):
            if isinstance(result, Rejected):
                tell(result)
            else:
                yield result

    try:
        connection.check_key(config.server.api_key)
        session = roster.admit(tell, connection.end_in_error)
    except RefusedError as refusal:
        tell(refusal.event())
        connection.refuse(refusal)
    else:
        try:
            session.post(Open())
            await connection.carry(decode, session)
        finally:
            roster.release(session)
    await connection.close()
