"""A WebRTC call speaks Realtime's events on its data channel, and has its audio on a track."""

import asyncio
import secrets
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace
from starlette.requests import HTTPConnection
from websockets.frames import CloseCode

from duplex.audio.formats import AudioFormat
from duplex.gateway.lifecycle import Lifecycle, audio_commands
from duplex.gateway.protocols.realtime import requests
from duplex.gateway.protocols.realtime.codec import RealtimeCodec
from duplex.gateway.protocols.realtime.minting import Preset, bind_agent
from duplex.gateway.protocols.realtime.output_buffer import Notice, OutputBuffer
from duplex.gateway.protocols.realtime.session import SessionObject, read_preset
from duplex.gateway.transport.interface import Frame, Transport
from duplex.session import events
from duplex.session.core import Link, Open
from duplex.session.events import Command, Event, Played, RefusedError, Rejected

if TYPE_CHECKING:
    from duplex.gateway.transport.webrtc.peer import Peer

CALL_ID = r"rtc_[0-9a-f]{28}"
_PCM = AudioFormat("pcm16", 24000)
_MAX_SIDEBANDS = 4


class CallCodec(RealtimeCodec):
    """A `CallCodec` plays the replies itself, and shares its events with any sideband sockets."""

    def __init__(
        self, lifecycle: Lifecycle, client: HTTPConnection, peer: "Peer", asked: Preset | None
    ) -> None:
        """`asked` is the session that came with the offer."""
        super().__init__(lifecycle, client, peer)
        self.id = f"rtc_{secrets.token_hex(14)}"
        self.names = (self.id,)
        self.opened: asyncio.Future[RefusedError | None] = asyncio.Future()
        """It is done once the session has opened, or has been refused."""
        self._peer = peer
        self._asked = asked
        self._buffer = OutputBuffer()
        self._sidebands: set[Transport] = set()

    async def negotiate(self) -> Open:
        preset = read_preset(claimed := self._authenticate())
        asked = self._asked
        model = (asked and asked.model) or self._client.query_params.get("model")
        if asked and not self.guest:
            named = replace(asked, model=model) if model in self._config.agents else asked
            claimed = msgspec.json.encode(bind_agent(self._config, named))
        elif asked and asked.variables:
            cause = "session.variables needs the API key; put them in the client secret"
            raise RefusedError("invalid_value", cause)
        if self._client.query_params.get("intent") == "transcription":
            preset.type = "transcription"
        self._object = SessionObject(model or "duplex", self._config.abilities)
        settings = self._object.open(self._choose(model, claimed), preset)
        if asked:
            settings = self._object.open(settings, asked)
        return Open(replace(settings, input_format=_PCM, output_format=_PCM), client_can_pause=True)

    async def decode(self, frame: Frame) -> Iterable[Command]:
        if isinstance(frame, bytes):
            return audio_commands(frame)
        return map(_without_formats, await super().decode(frame))

    def decode_routine(self, frame: Frame) -> Command | None:
        return events.AppendAudio(frame) if isinstance(frame, bytes) else None

    def on_waking(self) -> None:
        """The offer is answered now, since nothing that the caller says can reach us until then."""
        self._settle(None)

    def on_attach(self) -> None:
        self._peer.log = self._peer.log.bind(session=self.session.id)
        self._peer.on_connected = lambda: self.session.post(Link(up=True))
        self._peer.next_frame, self._peer.upcoming = self._next_frame, self._buffer.upcoming

    def on_event(self, event: Event) -> None:
        if not isinstance(event, events.AudioDelta | events.OutputCleared):
            self.tell(event)
        self._perform(self._buffer.take(event))
        if isinstance(event, events.Opened):
            if not self._peer.is_connected:  # or a greeting would be spoken to nobody
                self.session.post(Link(up=False))
            self._settle(None)

    def tell(self, event: Event) -> None:
        if isinstance(event, Rejected):
            self._settle(RefusedError(event.code, event.message))
        super().tell(event)

    def on_detach(self) -> None:
        self._settle(RefusedError("server_error", "the session ended before it had opened"))
        for sideband in self._sidebands:
            sideband.end(CloseCode.NORMAL_CLOSURE, "the call has ended")

    def hang_up(self) -> None:
        self._lifecycle.release(self, CloseCode.NORMAL_CLOSURE, "caller_hung_up")

    async def join(self, sideband: Transport) -> None:
        """Serve a sideband socket until it or the call ends."""
        if len(self._sidebands) >= _MAX_SIDEBANDS:
            sideband.end(CloseCode.POLICY_VIOLATION, f"a call may have {_MAX_SIDEBANDS} sidebands")
        elif self._peer.has_ended:
            sideband.end(CloseCode.NORMAL_CLOSURE, "the call has ended")
        self._sidebands.add(sideband)
        try:
            async with asyncio.TaskGroup() as group:
                reader = group.create_task(self._read(sideband))
                await sideband.run(max_idle_s=float("inf"))  # it may only be listening
                reader.cancel()
        finally:
            self._sidebands.discard(sideband)
        await sideband.close()

    async def _read(self, sideband: Transport) -> None:
        while (frame := await sideband.receive()) is not None:
            text = frame if isinstance(frame, str) else frame.decode(errors="replace")
            await self._peer.inject(text)

    def _commands(self, request: requests.AnyRequest) -> Iterator[Command]:
        if isinstance(request, requests.InputAppend):
            raise RefusedError("unsupported_parameter", "on WebRTC, audio goes on the audio track")
        return super()._commands(request)

    def _send(self, message: str) -> None:
        for sideband in self._sidebands:
            sideband.send(message)
        if (limit := self._peer.max_message_bytes) and len(message.encode()) > limit:
            cause = f"an event was left out, since the data channel takes only {limit} bytes"
            [error] = self._translate(Rejected("event_too_large", cause))
            message = self._encode(*error)
        self._peer.send(message)

    def _settle(self, refusal: RefusedError | None) -> None:
        if not self.opened.done():
            self.opened.set_result(refusal)

    def _next_frame(self) -> bytes | None:
        pcm, outputs = self._buffer.next_frame()
        self._perform(outputs)
        return pcm

    def _perform(self, outputs: list[Notice | Played]) -> None:
        for output in outputs:
            if isinstance(output, Played):
                self.session.post(output)
            else:
                kind = f"output_audio_buffer.{output.what}"
                self._send(self._encode(kind, {"response_id": output.response_id}))


def _without_formats(command: Command) -> Command:
    """The track decides the format, whatever a client asks for."""
    if isinstance(command, events.Configure):
        command.changes.pop("input_format", None)
        command.changes.pop("output_format", None)
    elif isinstance(command, events.Respond):
        command.output_format = None
    return command
