"""`/v1/realtime`: a session that lasts as long as its socket."""

from collections.abc import Iterable, Iterator

import msgspec
from starlette.websockets import WebSocket

from duplex.gateway.access import Access
from duplex.gateway.connection import Connection, Frame
from duplex.gateway.realtime.beta import asks_for_beta, beta_refusal
from duplex.gateway.realtime.codec import RealtimeCodec
from duplex.pipeline.config import Config
from duplex.session.core import Open
from duplex.session.events import Command, Event, RefusedError, Rejected
from duplex.session.guest import Guest
from duplex.session.roster import Roster


async def serve_realtime(socket: WebSocket, config: Config, access: Access, roster: Roster) -> None:
    connection = await Connection.accept(socket)
    model = socket.query_params.get("model", "duplex")
    codec = RealtimeCodec(model, config.abilities.max_reply_tokens)

    def tell(event: Event) -> None:
        connection.send(codec.encode(event))

    def hang_up(refusal: RefusedError) -> None:
        tell(refusal.event())
        connection.refuse(refusal)

    def commands(results: Iterable[Command | Rejected]) -> Iterator[Command]:
        for result in results:
            if isinstance(result, Rejected):
                tell(result)
            else:
                yield result

    async def decode(frame: Frame) -> Iterator[Command]:
        return commands(await codec.decode(frame))

    try:
        if asks_for_beta(socket):
            raise beta_refusal()
        preset, secret_id = access.admit(socket)
        if socket.query_params.get("intent") == "transcription":
            preset = msgspec.structs.replace(preset, type="transcription")
        settings = codec.open(config.session, preset)
        guest = Guest(secret_id, config, hang_up) if secret_id else None
        session = roster.admit(tell, connection.end_in_error, guest)
    except RefusedError as refusal:
        access.refusals.note(socket, refusal)
        hang_up(refusal)
    else:
        try:
            session.post(Open(settings))
            await connection.carry(decode, session, roster, config.server.max_idle_s)
        finally:
            roster.release(session)
    await connection.close()
