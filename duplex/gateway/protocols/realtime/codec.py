"""`/v1/realtime` speaks OpenAI's Realtime protocol. A session lasts as long as its connection."""

import itertools
import re
from collections.abc import Iterable, Iterator

import msgspec
from starlette.requests import HTTPConnection

from duplex.config.errors import ConfigError, convert
from duplex.config.schema import Settings
from duplex.gateway.lifecycle import Codec, Lifecycle, audio_commands
from duplex.gateway.protocols.json_events import UNREADABLE, clone_command, malformed, read_event
from duplex.gateway.protocols.pictures import check_pictures
from duplex.gateway.protocols.realtime import beta, requests, settings
from duplex.gateway.protocols.realtime.items import describe_item, read_item
from duplex.gateway.protocols.realtime.responses import ResponseEvents, ServerEvent
from duplex.gateway.protocols.realtime.session import DROPPED, SessionObject, read_preset
from duplex.gateway.protocols.realtime.transcripts import TranscriptEvents
from duplex.gateway.transport.interface import Frame, Transport
from duplex.session import events
from duplex.session.core import Open, changed_settings
from duplex.session.events import CANNOT_SEE, Command, Event, RefusedError, Rejected

_DECODER: msgspec.json.Decoder[requests.AnyRequest] = msgspec.json.Decoder(requests.AnyRequest)
# Pipecat ends its call at almost any error, and shows nothing of itself but the form of its ids.
_PIPECAT_EVENT_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class RealtimeCodec(Codec):
    """A `RealtimeCodec` translates Realtime's JSON events to and from the session's."""

    def __init__(self, lifecycle: Lifecycle, client: HTTPConnection, transport: Transport) -> None:
        super().__init__(lifecycle, client, transport)
        model = client.query_params.get("model", "duplex")
        self._object = SessionObject(model, self._config.abilities)
        self._numbers = itertools.count(1)
        self._transcripts = TranscriptEvents()
        self._responses: dict[str, ResponseEvents] = {}

    async def negotiate(self) -> Open:
        if beta.asks_for_beta(self._client):
            raise beta.beta_refusal()
        preset = read_preset(claimed := self._authenticate())
        defaults = self._choose(self._client.query_params.get("model"), claimed)
        if self._client.query_params.get("intent") == "transcription":
            preset.type = "transcription"
        return Open(self._object.open(defaults, preset), cancels_on_speech=True)

    async def decode(self, frame: Frame) -> Iterable[Command]:
        """It waits only for a voice's clip, and for pictures."""
        try:
            request = read_event(frame, _DECODER)
            if isinstance(request, requests.SessionUpdate):
                return self._stamped(await self._update(request.session), request.event_id)
            commands: Iterable[Command] = self._stamped(self._commands(request), request.event_id)
            if isinstance(request, requests.ItemCreate | requests.ResponseCreate):
                for command in (commands := list(commands)):
                    await check_pictures(command, self._config.turns.max_pictures)
            return commands
        except UNREADABLE as error:
            self.tell(malformed(frame, error))
        except RefusedError as refusal:
            self.tell(refusal.event(request.event_id))
        return ()

    def decode_routine(self, frame: Frame) -> Command | None:
        try:
            request = _DECODER.decode(frame)
        except UNREADABLE:
            return None
        if not (isinstance(request, requests.InputAppend) and request.audio):
            return None
        return events.AppendAudio(request.audio, id=request.event_id)

    def tell(self, event: Event) -> None:
        for kind, fields in self._translate(event):
            if kind.startswith("response."):
                fields = {"turn": event.turn, "epoch": event.epoch} | fields
            self._send(self._encode(kind, fields))

    def _encode(self, kind: str, fields: dict[str, object]) -> str:
        head: dict[str, object] = {"type": kind, "event_id": f"event_{next(self._numbers)}"}
        return msgspec.json.encode(head | fields).decode()

    def _send(self, message: str) -> None:
        self.transport.send(message)

    def _stamped(self, commands: Iterable[Command], event_id: str | None) -> Iterator[Command]:
        try:
            for command in commands:
                command.id = event_id
                yield command
        except RefusedError as refusal:
            self.tell(refusal.event(event_id))
        except (UnicodeError, RecursionError) as error:
            self.tell(Rejected("invalid_value", str(error)[:500], event_id))

    def _commands(self, request: requests.AnyRequest) -> Iterator[Command]:
        match request:
            case requests.InputAppend(audio):
                yield from audio_commands(audio)
            case requests.InputCommit():
                yield events.Commit()
            case requests.InputClear():
                yield events.ClearInput()
            case requests.ItemCreate(item, previous_item_id):
                yield read_item(item, previous_item_id)
            case requests.ItemRetrieve(item_id):
                yield events.RetrieveItem(item_id)
            case requests.ItemDelete(item_id):
                yield events.DeleteItem(item_id)
            case requests.ItemTruncate(item_id, audio_end_ms):
                yield events.Truncate(item_id, audio_end_ms)
            case requests.ResponseCreate(response):
                yield _respond(response or requests.ResponseOptions())
            case requests.ResponseCancel(response_id):
                yield events.CancelResponse(response_id)
            case requests.OutputClear():
                yield events.ClearOutput()

    async def _update(self, session: requests.Session) -> list[Command]:
        session, file, transcript = settings.split_clip(session)
        changes = self._object.propose(session)
        if file is None:
            return [events.Configure(changes)]
        # The update is two commands, and neither may take effect if the other would not.
        changed_settings(self._config.session, changes, self._config.abilities.heard_languages)
        clone = await clone_command(file, transcript, can_clone=self._config.abilities.clones)
        return [clone, events.Configure(changes)]

    def _translate(self, event: Event) -> Iterator[ServerEvent]:
        match event:
            case events.AudioDelta(response_id):
                yield self._responses[response_id].audio(event)
            case events.TextDelta(response_id):
                yield self._responses[response_id].text(event)
            case events.ResponseStarted(response_id):
                self._responses[response_id] = ResponseEvents(event, f"conv_{self.session.id}")
                yield self._responses[response_id].start()
            case events.OutputAdded(response_id):
                yield from self._responses[response_id].add(event)
            case events.ResponseEnded(response_id):
                yield from self._responses.pop(response_id).end(event)
            case events.OutputCleared(response_id):
                yield "output_audio_buffer.cleared", {"response_id": response_id or ""}
            case events.SpeechStarted(item_id, start_ms):
                fields = {"item_id": item_id, "audio_start_ms": start_ms}
                yield "input_audio_buffer.speech_started", fields
            case events.SpeechStopped(item_id, end_ms):
                fields = {"item_id": item_id, "audio_end_ms": end_ms}
                yield "input_audio_buffer.speech_stopped", fields
            case events.TimedOut(item_id, start_ms, end_ms):
                times = {"audio_start_ms": start_ms, "audio_end_ms": end_ms}
                yield "input_audio_buffer.timeout_triggered", {"item_id": item_id, **times}
            case events.InputCleared():
                yield "input_audio_buffer.cleared", {}
            case events.Lagging(dropped_ms) if self._object.tells_lag:
                yield DROPPED, {"dropped_ms": dropped_ms}
            case events.ItemAdded(item, previous_id, committed):
                place = {"previous_item_id": previous_id}
                if committed:
                    yield "input_audio_buffer.committed", place | {"item_id": item.id}
                yield "conversation.item.added", place | {"item": describe_item(item)}
                yield "conversation.item.done", place | {"item": describe_item(item)}
            case events.ItemRetrieved(item):
                yield "conversation.item.retrieved", {"item": describe_item(item)}
            case events.ItemDeleted(item_id):
                yield "conversation.item.deleted", {"item_id": item_id}
            case events.Truncated(item_id, played_ms):
                fields = {"item_id": item_id, "content_index": 0, "audio_end_ms": played_ms}
                yield "conversation.item.truncated", fields
            case events.PartialTranscript() | events.Transcribed() | events.TranscriptionFailed():
                if self._object.transcription:
                    yield from self._transcripts.translate(event)
            case events.Opened(_, current):
                yield "session.created", self._describe(current)
            case events.Configured(current):
                self._object.accept()
                yield "session.updated", self._describe(current)
            case Rejected(code, _, str(key)) if code == CANNOT_SEE and _PIPECAT_EVENT_ID.match(key):
                pass  # the item's status and the server's log say it
            case Rejected(code, message, command_id):
                if code == "response_cancel_not_active":  # some clients go by the message's start
                    message = f"Cancellation failed: {message}"
                kind = "server_error" if code.startswith("server_") else "invalid_request_error"
                cause = {"type": kind, "code": code, "message": message, "event_id": command_id}
                yield "error", {"error": cause}

    def _describe(self, current: Settings) -> dict[str, object]:
        able = self._config.abilities
        session = {"id": f"sess_{self.session.id}"} | self._object.describe(current)
        if self.agent:
            session |= {"model": self.agent.name, "agent": self.agent.name}
        elif "model" in self._client.query_params:
            session["agent"] = None  # so a client can tell that its name chose nothing
        if not able.transcribes:
            session["transcribes"] = False
        abilities = {"model_leads": able.lead is not None, "clones_voices": able.clones}
        abilities["sees"] = able.sees
        return {"session": session | {name: True for name, has in abilities.items() if has}}


def _respond(response: requests.ResponseOptions) -> events.Respond:
    fields = settings.overrides(response) | {
        "metadata": response.metadata,
        "say": response.say,
        "uninterruptible": response.uninterruptible,
        "out_of_band": response.conversation == "none",
    }
    try:
        command = convert(fields, events.Respond, "response")
    except ConfigError as error:
        raise RefusedError("invalid_value", str(error)) from None
    if response.input is not None:
        command.context = [
            each.id if isinstance(each, requests.ItemReference) else read_item(each)
            for each in response.input
        ]
    return command
