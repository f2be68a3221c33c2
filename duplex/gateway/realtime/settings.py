"""Realtime's session object, to and from our `Settings`."""

from typing import Any

from msgspec import UNSET

from duplex.audio.formats import AudioFormat
from duplex.gateway.realtime import requests
from duplex.pipeline.config import Settings
from duplex.session.events import RefusedError

_PCM_RATE_HZ = 24000
_G711_RATE_HZ = 8000


def changes(session: requests.Session) -> dict[str, Any]:
    """The settings that a `session.update` changes. What it leaves out stays as it is."""
    audio = session.audio or requests.Audio()
    heard, spoken = audio.input or requests.AudioInput(), audio.output or requests.AudioOutput()
    given: dict[str, Any] = {
        "speak": speaks(session.output_modalities),
        "input_format": _read_format(heard.format),
        "output_format": _read_format(spoken.format),
        "voice": spoken.voice.id
        if isinstance(spoken.voice, requests.CustomVoice)
        else spoken.voice,
        "speed": spoken.speed,
    }
    if detection := heard.turn_detection:
        given |= {
            "turn_detection": "semantic" if detection.type == "semantic_vad" else "silence",
            "eagerness": "medium" if detection.eagerness == "auto" else detection.eagerness,
            "threshold": detection.threshold,
            "pre_roll_ms": detection.prefix_padding_ms,
            "silence_ms": detection.silence_duration_ms,
            "auto_respond": detection.create_response,
            "interruptible": detection.interrupt_response,
        }
    given = {name: value for name, value in given.items() if value is not None}
    if heard.turn_detection is None:
        given["turn_detection"] = "manual"
    if detection and detection.idle_timeout_ms is not UNSET:
        given["idle_timeout_ms"] = detection.idle_timeout_ms
    if heard.transcription is not UNSET:
        given["language"] = heard.transcription.language if heard.transcription else None
    if session.instructions is not UNSET:
        given["instructions"] = session.instructions or ""
    if session.max_output_tokens:
        given["max_tokens"] = token_limit(session.max_output_tokens)
    return given


def describe(settings: Settings) -> dict[str, Any]:
    """The fields of a session object. Strict clients choke on nulls, so unset ones are left out."""
    output = {"format": _describe_format(settings.output_format), "speed": settings.speed}
    return {
        "instructions": settings.instructions,
        "output_modalities": modalities(settings.speak),
        "max_output_tokens": settings.max_tokens or "inf",
        "tools": [],
        "audio": {
            "input": {
                "format": _describe_format(settings.input_format),
                "turn_detection": _describe_detection(settings),
            },
            "output": output | ({"voice": settings.voice} if settings.voice else {}),
        },
    }


def speaks(output_modalities: requests.Modalities | None) -> bool | None:
    return None if output_modalities is None else "audio" in output_modalities


def modalities(spoken: bool) -> list[str]:
    return ["audio" if spoken else "text"]


def token_limit(limit: requests.MaxTokens | None) -> int | None:
    return limit if isinstance(limit, int) else None


def _read_format(given: requests.Format | None) -> dict[str, object] | None:
    if given is None:
        return None
    if given.type != "audio/pcm":
        return {"encoding": given.type.removeprefix("audio/"), "rate_hz": _G711_RATE_HZ}
    if given.rate not in (None, _PCM_RATE_HZ):
        raise RefusedError("invalid_value", f"audio/pcm has the rate 24000, not {given.rate}")
    return {"encoding": "pcm16", "rate_hz": _PCM_RATE_HZ}


def _describe_format(audio_format: AudioFormat) -> dict[str, object]:
    if audio_format.encoding == "pcm16":
        return {"type": "audio/pcm", "rate": audio_format.rate_hz}
    return {"type": f"audio/{audio_format.encoding}"}


def _describe_detection(settings: Settings) -> dict[str, object] | None:
    if settings.turn_detection == "manual":
        return None
    both = {"create_response": settings.auto_respond, "interrupt_response": settings.interruptible}
    if settings.turn_detection == "semantic":
        return {"type": "semantic_vad", "eagerness": settings.eagerness, **both}
    return {
        "type": "server_vad",
        "threshold": settings.threshold,
        "prefix_padding_ms": settings.pre_roll_ms,
        "silence_duration_ms": settings.silence_ms,
        "idle_timeout_ms": settings.idle_timeout_ms,
        **both,
    }
