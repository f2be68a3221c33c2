"""`/v1/live/sessions` speaks OpenAI's Live protocol."""

import asyncio
import itertools
import time
from collections.abc import Iterator

import msgspec
from starlette.requests import HTTPConnection
from websockets.frames import CloseCode

from duplex.config.schema import Settings
from duplex.gateway.lifecycle import Lifecycle, audio_commands
from duplex.gateway.protocols.json_events import (
    UNREADABLE,
    Request,
    clone_command,
    malformed,
    read_event,
)
from duplex.gateway.protocols.live import requests, settings
from duplex.gateway.protocols.playout import Caption
from duplex.gateway.protocols.turnless import TurnlessCodec
from duplex.gateway.transport.interface import Frame, Transport
from duplex.session import events
from duplex.session.core import Open
from duplex.session.events import Command, Event, RefusedError, Rejected

_DECODER: msgspec.json.Decoder[requests.AnyRequest] = msgspec.json.Decoder(requests.AnyRequest)
_START_TIMEOUT_S = 300  # Pipecat connects as it is set up, and starts when its caller has come
_NEVER_S = 365 * 86_400  # a session must say when it expires, and ours do not
_STOPPED_SENDING_S = 0.25
_COMMENTARY = (
    "(A note for you, which the user has not heard. Act on it, or tell them in your own words: {})"
)


class InputTranscript:
    """An `InputTranscript` tells a turn once its words are final, since no delta is taken back."""

    def __init__(self) -> None:
        self._starts_ms: dict[str, int] = {}
        self._ends_ms: dict[str, int] = {}
        self._has_text = False

    def take(self, event: Event) -> dict[str, object] | None:
        """The fields of a delta, if `event` makes one."""
        match event:
            case events.SpeechStarted(item_id, start_ms):
                self._starts_ms[item_id] = start_ms
            case events.SpeechStopped(item_id, end_ms):
                self._ends_ms[item_id] = end_ms
            case events.Transcribed(item_id) | events.TranscriptionFailed(item_id):
                start_ms = self._starts_ms.pop(item_id, 0)
                end_ms = self._ends_ms.pop(item_id, start_ms)
                if isinstance(event, events.Transcribed) and event.text:
                    delta = f" {event.text}" if self._has_text else event.text
                    self._has_text = True
                    return {"delta": delta, "start_ms": start_ms, "end_ms": end_ms}
        return None


class LiveCodec(TurnlessCodec):
    """A `LiveCodec` translates Live's JSON events to and from the session's."""

    def __init__(self, lifecycle: Lifecycle, client: HTTPConnection, transport: Transport) -> None:
        super().__init__(lifecycle, client, transport)
        self._model_leads = self._config.abilities.lead is not None
        self._numbers = itertools.count(1)
        self._start = requests.Start(requests.LiveSession(model=""))
        self._resource: dict[str, object] = {}
        self._transcript = InputTranscript() if self._config.abilities.transcribes else None
        self._muted = False
        self._input_at = 0.0
        self._appending: requests.TextAppend | None = None
        self._is_responding = False
        self._owes_comment = False

    async def negotiate(self) -> Open:
        preset = self._authenticate()
        self._start = await self._await_start()
        session = self._start.session
        voice = settings.voice_of(session)
        defaults = self._defaults(preset, session.model, voice.id)
        opening = settings.opening(defaults, session, model_leads=self._model_leads)
        commands: list[Command] = []
        if voice.audio is not None:
            can_clone = self._config.abilities.clones
            commands.append(await clone_command(voice.audio, voice.transcript, can_clone=can_clone))
        if not self._model_leads:
            commands += [
                events.AddItem("system" if each.role == "developer" else each.role, each.text)
                for each in session.input or ()
            ]
        self.unposted = iter(commands)
        return self._open(opening)

    async def _await_start(self) -> requests.Start:
        try:
            frame = await asyncio.wait_for(self.transport.receive(), _START_TIMEOUT_S) or ""
        except TimeoutError:
            message = f"no session.start came in {_START_TIMEOUT_S} s"
            raise RefusedError("session_not_started", message) from None
        try:
            request = read_event(frame, _DECODER)
        except UNREADABLE as error:
            rejection = malformed(frame, error)
            self._start.event_id = rejection.command_id
            raise RefusedError(rejection.code, rejection.message) from None
        if not isinstance(request, requests.Start):
            self._start.event_id = request.event_id
            raise RefusedError("session_not_started", "the first event must be session.start")
        return request

    def decode(self, frame: Frame) -> Iterator[Command]:
        try:
            request = read_event(frame, _DECODER)
            for command in self._obey(request):
                command.id = request.event_id
                yield command
        except UNREADABLE as error:
            self.tell(malformed(frame, error))
        except RefusedError as refusal:
            self.tell(refusal.event(request.event_id))

    def _obey(self, request: requests.AnyRequest) -> Iterator[Command]:
        match request:
            case requests.AudioAppend(audio):
                self._input_at = time.monotonic()
                yield from audio_commands(
                    self._playout.silence(len(audio)) if self._muted else audio
                )
            case requests.Mute() | requests.Unmute():
                self._muted = isinstance(request, requests.Mute)
                self._answer(request, f"{_kind(request)}d")  # "muted" or "unmuted"
            case requests.TextAppend():
                item = self._item(request)
                self._appending = request
                yield item
                self._appending = None
            case requests.Update(changes):
                settings.check_update(changes)
                self._answer(request, "session.updated", session=self._resource)
            case requests.Close():
                usage = {"seconds": self._playout.sent_ms / 1000}
                closed = {"session": self._resource, "usage": usage}
                self._answer(request, "session.closed", reason="close_requested", **closed)
                self.transport.end(CloseCode.NORMAL_CLOSURE, "")
            case requests.Start():
                raise RefusedError("session_already_started", "session.start may come only once")

    def _item(self, request: requests.TextAppend) -> events.AddItem:
        if self._model_leads:
            raise RefusedError(
                "unsupported_event",
                f"{_kind(request)}: this model takes text only in session.start's instructions",
            )
        if request.delegation_id is not None:
            raise RefusedError("invalid_value", "delegation_id: nothing has been delegated")
        # Clients also send orders this way ("Greet the caller"), so it is not read out as it is.
        if isinstance(request, requests.Commentary):
            return events.AddItem("user", _COMMENTARY.format(request.content))
        return events.AddItem("system", request.content)

    def tell(self, event: Event) -> None:
        if self._transcript and (delta := self._transcript.take(event)):
            self._emit("session.input_transcript.delta", **delta)
        match event:
            case events.Opened(session_id, current):
                self._announce(session_id, current)
            case events.ItemAdded(committed=False) if request := self._appending:
                self._owes_comment |= isinstance(request, requests.Commentary)
                at_ms = self._playout.sent_ms
                self._answer(request, f"{_kind(request)}ed", start_ms=at_ms, end_ms=at_ms)
            case events.ResponseStarted():
                self._is_responding, self._owes_comment = True, False
            case events.ResponseEnded():
                self._is_responding = False
            case events.TranscriptionFailed(_, message):
                self.tell(Rejected("server_error", f"a turn could not be transcribed: {message}"))
            case events.Lagging(dropped_ms):
                message = f"the model is slower than real time, and has missed {dropped_ms} ms"
                self._emit("info", code="model_lagging", message=message)
            case Rejected(code, message, command_id):
                event_id = command_id if self._resource else self._start.event_id
                kind = "server_error" if code.startswith("server_") else "invalid_request_error"
                cause = {"type": kind, "code": code, "message": message}
                self._emit("error", error=cause | _about(event_id), **_about(event_id))

    def _announce(self, session_id: str, current: Settings) -> None:
        start = self._start
        self._resource = settings.describe(current) | {
            "id": f"live_{session_id}",
            "model": start.session.model,
            "expires_at": int(time.time()) + _NEVER_S,
        }
        self._answer(start, "session.started", session=self._resource)
        # Not fatal, since a client that reconnects sends its history whether or not we want it.
        if self._model_leads and any(m.role != "developer" for m in start.session.input or ()):
            message = "session.input: this model cannot be given a history, and starts without it"
            self.tell(Rejected("unsupported_parameter", message, start.event_id))

    def _play(self, output: bytes | Caption) -> None:
        if isinstance(output, Caption):
            times = {"start_ms": output.start_ms, "end_ms": output.end_ms}
            self._emit("session.output_transcript.delta", delta=output.text, **times)
            return
        self._emit("session.output_audio.delta", delta=output)
        if self._owes_comment and not self._is_responding:
            self._owes_comment = False
            self.session.post(events.Respond())
        # A turn ends in silence, which a muted client may not send. A leading model makes its own.
        stopped = time.monotonic() - self._input_at > _STOPPED_SENDING_S
        if self._muted and stopped and not self._model_leads:
            self.session.post(events.AppendAudio(self._playout.silence(len(output))))

    def _answer(self, request: Request, kind: str, **fields: object) -> None:
        self._emit(kind, **fields, **_about(request.event_id))

    def _emit(self, kind: str, /, **fields: object) -> None:
        head = {"type": kind, "event_id": f"event_{next(self._numbers)}"}
        self.transport.send(msgspec.json.encode(head | fields).decode())


def _kind(request: Request) -> str:
    return str(request.__struct_config__.tag)


def _about(event_id: str | None) -> dict[str, str]:
    return {} if event_id is None else {"client_event_id": event_id}
