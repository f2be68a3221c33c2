"""`POST /v1/audio/speech` streams the synthesiser's speech as it is made."""

import asyncio
from typing import Annotated, Literal

import msgspec

from duplex.audio.encoder import ENCODINGS, Encoder, FileFormat
from duplex.config.schema import Config, Name
from duplex.gateway.protocols.http.exchange import EVENT_STREAM, Exchange, event, settings_for
from duplex.gateway.protocols.http.jobs import Jobs
from duplex.gateway.protocols.rest import BODY_TIMEOUT_S, MAX_BODY_BYTES, decode_body
from duplex.pipeline.chunks import End
from duplex.pipeline.priority import Priority
from duplex.session.languages.choice import session_tag
from duplex.stage.payloads import Say, Speech, Voice

_MAX_INPUT_CHARS = 4096  # as at OpenAI
_NO_TOKENS = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}


class _VoiceId(msgspec.Struct):
    """A `_VoiceId` is the other way to name a voice."""

    id: Name


class _Request(msgspec.Struct):
    """A `_Request` is the body of a request for speech. Other fields are ignored."""

    input: Annotated[str, msgspec.Meta(min_length=1, max_length=_MAX_INPUT_CHARS)]
    model: str | None = None
    voice: Name | _VoiceId | None = None
    speed: Annotated[float, msgspec.Meta(ge=0.25, le=4)] | None = None
    response_format: FileFormat | None = None
    stream_format: Literal["audio", "sse"] | None = None


async def speak(config: Config, exchange: Exchange, jobs: Jobs) -> None:
    """Raises `RefusedError`, also after some of the speech has been sent."""
    asked = await _read(exchange)
    file_format = asked.response_format or "mp3"

    async def send(audio: bytes) -> None:
        if asked.stream_format != "sse":
            await exchange.write(ENCODINGS[file_format].media_type, audio)
        elif audio:
            await exchange.write(EVENT_STREAM, event("speech.audio.delta", audio=audio))

    with jobs.start(Say(asked.input, _voice(config, asked)), Priority.BULK) as job:
        job.feed(End())
        encoder = await asyncio.to_thread(Encoder, file_format)
        while (speech := await job.next()) is not None:
            if isinstance(speech, Speech):
                exchange.audio_s += speech.length_s
                await send(await asyncio.to_thread(encoder.push, speech.pcm, speech.rate_hz))
    await send(await asyncio.to_thread(encoder.end))
    if asked.stream_format == "sse":
        await exchange.write(EVENT_STREAM, event("speech.audio.done", usage=_NO_TOKENS))


def _voice(config: Config, asked: _Request) -> Voice:
    """A voice that we have is used whatever its language. Any other name means the default."""
    settings, voices = settings_for(config, asked.model or ""), config.abilities.voices
    name = asked.voice.id if isinstance(asked.voice, _VoiceId) else asked.voice
    speed = asked.speed or settings.speed
    if name and (name in voices or not voices):
        return Voice(name, speed)
    return Voice(settings.voice, speed, language=session_tag(settings))


async def _read(exchange: Exchange) -> _Request:
    body = b"".join([piece async for piece in exchange.body(MAX_BODY_BYTES, BODY_TIMEOUT_S)])
    return decode_body(body, _Request)
