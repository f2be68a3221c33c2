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


async def serve_realtime(socket: WebSocket, config: Config, access: Access, roster: Roster) -> None:
    connection = await Connection.accept(socket)
    codec = RealtimeCodec(socket.query_params.get("model", "duplex"))

    def tell(event: Event) -> None:
        connection.send(codec.encode(event))

    def commands(results: Iterable[Command | Rejected]) -> Iterator[Command]:
        for result in results:
            if isinstance(result, Rejected):
                tell(result)
            else:
                yield result

    async def decode(frame: Frame) -> Iterator[Command]:
        return commands(await codec.decode(frame))

    try:
        if _asks_for_beta(socket):
            raise beta_refusal()
        preset = access.admit(socket)
        if socket.query_params.get("intent") == "transcription":
            preset = msgspec.structs.replace(preset, type="transcription")
        settings = codec.open(config.session, preset)
        session = roster.admit(tell, connection.end_in_error)
    except RefusedError as refusal:
        tell(refusal.event())
        connection.refuse(refusal)
    else:
        try:
            session.post(Open(settings))
            await connection.carry(decode, session, config.server.max_idle_s)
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
