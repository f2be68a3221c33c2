"""The JSON protocols share how events and voice clips are read, and how they are refused."""

import asyncio
from typing import Annotated, Literal, TypeVar

import msgspec

from duplex.audio.files import AudioFileError, decode_audio
from duplex.audio.formats import to_pcm16
from duplex.gateway.protocols.shape import check_json
from duplex.gateway.transport.interface import Frame
from duplex.session.events import CloneVoice, RefusedError, Rejected
from duplex.session.history.limits import LONGEST_CLIP_S, check_clip
from duplex.stage.payloads import CLIP_RATE_HZ

T = TypeVar("T")
EventId = Annotated[str, msgspec.Meta(max_length=512)]
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


class Request(msgspec.Struct, kw_only=True):
    """A request is any client event. This much can be read even of one that is not valid."""

    event_id: EventId | None = None


class Format(msgspec.Struct):
    """A format is how OpenAI's protocols name an audio encoding."""

    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None


def read_event(frame: Frame, decoder: msgspec.json.Decoder[T]) -> T:
    """Raises one of `UNREADABLE`."""
    check_json(frame)
    return decoder.decode(frame)


def malformed(frame: Frame, error: Exception) -> Rejected:
    try:
        event_id = msgspec.json.decode(frame, type=Request).event_id
    except UNREADABLE as second:
        if not str(second).endswith("`$.event_id`"):
            return Rejected("invalid_json", f"an event is one JSON object: {error}"[:500])
        event_id = None
    problem = str(error)
    if problem.startswith("Invalid value") and problem.endswith("`$.type`"):
        code, problem = "unknown_event", f"this type of event is not supported: {problem}"
    else:
        code = "invalid_value"
    return Rejected(code, problem[:500], event_id)


async def clone_command(file: bytes, transcript: str, *, can_clone: bool) -> CloneVoice:
    """A command that the session will not refuse. Raises `RefusedError`."""
    pcm = await asyncio.to_thread(_decode_clip, file)  # or it would hold up every other call
    check_clip(pcm, can_clone=can_clone)
    return CloneVoice(pcm, transcript)


def _decode_clip(file: bytes) -> bytes:
    try:
        return to_pcm16(decode_audio(file, "the voice's clip", CLIP_RATE_HZ, LONGEST_CLIP_S))
    except AudioFileError as error:
        raise RefusedError("invalid_value", str(error)) from None
