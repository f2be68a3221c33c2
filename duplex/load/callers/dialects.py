"""A dialect is the client's side of a protocol. Each is read as the session's own events."""

import contextlib
from typing import Any, cast

import msgspec
from websockets.frames import Opcode

from duplex.config.schema import Settings
from duplex.load.scenario import Scenario
from duplex.session import events
from duplex.wire import FROM_SERVER, Hello

_pack = msgspec.msgpack.Encoder().encode
_json = msgspec.json.Encoder().encode


class Native:
    """The native dialect never resumes, so it numbers no commands and encodes its audio once."""

    route = "duplex"
    opcode = Opcode.BINARY
    server_speaks_first = False

    def __init__(self) -> None:
        self._seq = self._turn = self._epoch = 0

    def has_opened(self, model: str) -> bool:
        return True  # or it would have refused the call

    @staticmethod
    def audio(pcm: bytes) -> bytes:
        return _pack(events.AppendAudio(pcm))

    def settings(self, scenario: Scenario) -> bytes:
        pcm = {"encoding": "pcm16", "rate_hz": scenario.rate_hz}
        settings = _given(
            input_format=pcm,
            output_format=pcm,
            turn_detection="semantic" if scenario.semantic else "silence",
            silence_ms=scenario.silence_ms,
            instructions=scenario.instructions,
            max_tokens=scenario.max_tokens,
        )
        return _pack(Hello(settings))

    def played(self, response_id: str, played_ms: int) -> bytes:
        return _pack(
            events.Played(response_id, played_ms, ack=self._seq, turn=self._turn, epoch=self._epoch)
        )

    cut = played

    def read(self, frame: bytes) -> events.CallMessage | None:
        try:
            message = FROM_SERVER.decode(frame)
        except msgspec.DecodeError:
            return None
        if message.seq:
            self._seq = message.seq
            self._turn, self._epoch = max(self._turn, message.turn), max(self._epoch, message.epoch)
        return message


class _Error(msgspec.Struct):
    """An `_Error` is the cause that a server gives."""

    message: str | None = None
    code: str | int | None = None
    type: str | None = None


class _Details(msgspec.Struct):
    """The `_Details` say why a response did not complete."""

    reason: str | None = None
    error: _Error | None = None


class _Response(msgspec.Struct):
    """A `_Response` is Realtime's response object."""

    id: str | None = None
    status: str | None = None
    status_details: _Details | None = None


class _Session(msgspec.Struct):
    """A `_Session` is Realtime's session object."""

    model_leads: bool = False
    agent: str | msgspec.UnsetType | None = msgspec.UNSET


class _Event(msgspec.Struct):
    """An event has only the fields that are needed. All are optional, since servers differ."""

    type: str
    response_id: str | None = None
    item_id: str | None = None
    delta: msgspec.Raw = msgspec.Raw(b'""')
    filler: bool = False
    transcript: str | None = None
    audio_end_ms: float | None = None
    dropped_ms: int = 0
    session: _Session | None = None
    response: _Response | None = None
    error: _Error | None = None


_read_event = msgspec.json.Decoder(_Event).decode
_read_base64 = msgspec.json.Decoder(bytes).decode
_read_text = msgspec.json.Decoder(str).decode


class Realtime:
    """The Realtime dialect works with any server that speaks OpenAI's protocol."""

    route = "realtime"
    opcode = Opcode.TEXT
    server_speaks_first = True

    def __init__(self) -> None:
        self._latest_id = ""
        self._model_leads = False
        self._item_ids: dict[str, str | None] = {}
        self._captioned: set[str] = set()
        self._agent: str | msgspec.UnsetType | None = msgspec.UNSET

    def has_opened(self, model: str) -> bool:
        """Only our server names an agent. Any other is taken at its word."""
        return self._agent in (model, msgspec.UNSET)

    @staticmethod
    def audio(pcm: bytes) -> bytes:
        return _json({"type": "input_audio_buffer.append", "audio": pcm})

    def settings(self, scenario: Scenario) -> bytes:
        pcm = {"format": {"type": "audio/pcm", "rate": scenario.rate_hz}}
        detection = {"type": "server_vad", "silence_duration_ms": scenario.silence_ms}
        heard = _given(
            turn_detection={"type": "semantic_vad"} if scenario.semantic else detection,
            transcription={"model": "whisper-1"} if scenario.transcripts else None,
        )
        session = _given(
            type="realtime",
            audio={"input": pcm | heard, "output": pcm},
            instructions=scenario.instructions,
            max_output_tokens=scenario.max_tokens,
            include=["input_audio_buffer.dropped"] if self._model_leads else None,
        )
        return _json({"type": "session.update", "session": session})

    def played(self, response_id: str, played_ms: int) -> None:
        return None

    def cut(self, response_id: str, played_ms: int) -> bytes | None:
        if not (item_id := self._item_ids.get(response_id)):
            return None
        # Rounded down, as a time past the end of the audio is an error.
        place = {"item_id": item_id, "content_index": 0, "audio_end_ms": max(0, played_ms - 1)}
        return _json({"type": "conversation.item.truncate"} | place)

    def read(self, frame: bytes) -> events.CallMessage | None:
        with contextlib.suppress(msgspec.DecodeError):
            return self._translate(_read_event(frame))
        return None

    def _translate(self, event: _Event) -> events.CallMessage | None:
        response = event.response
        response_id = event.response_id or (response and response.id) or self._latest_id
        match event.type:
            case "response.output_audio.delta":
                self._item_ids[response_id] = event.item_id
                pcm = _read_base64(event.delta)
                return events.AudioDelta(response_id, pcm[: len(pcm) & ~1], event.filler)
            case "response.output_audio_transcript.delta":
                self._captioned.add(response_id)
                return events.TextDelta(response_id, _read_text(event.delta))
            case "response.output_audio_transcript.done" if response_id not in self._captioned:
                return events.TextDelta(response_id, f" {event.transcript or ''}")
            case "response.created":
                self._latest_id = response_id
                return events.ResponseStarted(response_id, "", spoken=True, metadata=None)
            case "response.done" if response:
                details = response.status_details or _Details()
                reason = details.error.message if details.error else details.reason
                status = cast(events.Status, response.status or "completed")
                return events.ResponseEnded(response_id, status, reason, "")
            # At this Realtime clients stop playing. A model that leads may talk on regardless.
            case "input_audio_buffer.speech_started" if not self._model_leads:
                return events.Cleared()
            case "input_audio_buffer.speech_stopped" if event.audio_end_ms is not None:
                return events.SpeechStopped("", round(event.audio_end_ms))
            case "input_audio_buffer.dropped":
                return events.Lagging(event.dropped_ms)
            case "session.created" if event.session:
                self._model_leads, self._agent = event.session.model_leads, event.session.agent
            case "session.updated":
                return events.Opened("", Settings(), self._model_leads)
            case "error" if error := event.error:
                code = str(error.code or error.type)
                return events.Rejected(code, error.message or code)
        return None


Dialect = Native | Realtime
"""Its `read` gives `Opened` once the settings hold, and None for what a caller has no use for."""


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
