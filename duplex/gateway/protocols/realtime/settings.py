"""The fields of Realtime's session object are translated to and from our `Settings`."""

import json
from typing import Any

from msgspec import UNSET, msgpack
from msgspec.structs import astuple, replace

from duplex.audio.formats import AudioFormat
from duplex.config.schema import Settings
from duplex.gateway.protocols.json_events import Format
from duplex.gateway.protocols.realtime import beta, requests
from duplex.session.events import RefusedError
from duplex.stage.language_tags import is_language

_PCM_RATE_HZ = 24000
_G711_RATE_HZ = 8000
_PARTIAL_EVERY_MS = {"minimal": 400, "low": 600, "medium": 800, "high": 1600, "xhigh": 3200}
# Most clients ask only for the final text, and the deltas of a short turn would hardly precede it.
_PARTIAL_AFTER_MS = 2000

Changes = dict[str, Any]


def split_clip(session: requests.Session) -> tuple[requests.Session, bytes | None, str]:
    """A voice's clip is no setting. Return the rest, the clip's file and its transcript."""
    audio = session.audio or requests.AudioSides()
    match audio.output:
        case requests.AudioOutput(voice=requests.CustomVoice(audio=bytes(file)) as clip) as spoken:
            rest = replace(audio, output=replace(spoken, voice=None))
            return replace(session, audio=rest), file, clip.transcript
    return session, None, ""


def changes(session: requests.Session) -> Changes:
    """The settings that a `session.update` changes. What it leaves out stays as it is."""
    audio = session.audio or requests.AudioSides()
    heard = audio.input or requests.AudioInput()
    given = overrides(session) | _without_none(
        input_format=_read_format(heard.format),
        speed=audio.output.speed if audio.output else None,
        transcribe_only=session.type and session.type == "transcription",
    )
    if heard.turn_detection is not UNSET:
        given |= _detection_changes(heard.turn_detection)
    if heard.transcription is not UNSET:
        given |= _transcription_changes(heard.transcription)
    for name in ("instructions", "greeting"):
        if (text := getattr(session, name)) is not UNSET:
            given[name] = text or ""
    if session.tools is None:
        given["tools"] = []
    if session.max_output_tokens == "inf":
        given["max_tokens"] = None
    return given


def overrides(options: requests.Options) -> Changes:
    """The settings that one response can have of its own. Raises `RefusedError`."""
    if options.prompt:
        raise RefusedError(
            "unsupported_parameter", "there are no stored prompts: send instructions"
        )
    beta.check_fields(options)
    spoken = (options.audio and options.audio.output) or requests.AudioOutput()
    if isinstance(spoken.voice, requests.CustomVoice) and spoken.voice.audio is not None:
        raise RefusedError(
            "unsupported_parameter",
            "a voice's clip can be given only in session.update, not in a response or a secret",
        )
    choice = options.tool_choice
    return _without_none(
        instructions=None if options.instructions is UNSET else options.instructions,
        speak=options.output_modalities and "audio" in options.output_modalities,
        max_tokens=options.max_output_tokens,
        tools=[*map(_read_tool, options.tools)] if isinstance(options.tools, list) else None,
        tool_choice={"name": choice.name} if isinstance(choice, requests.ToolName) else choice,
        parallel_tool_calls=options.parallel_tool_calls,
        voice=spoken.voice.id if isinstance(spoken.voice, requests.CustomVoice) else spoken.voice,
        output_format=_read_format(spoken.format),
    )


def describe(
    settings: Settings,
    transcription: requests.InputTranscription | None,
    max_reply_tokens: int | None,
) -> dict[str, Any]:
    """The fields of a session object. Strict clients choke on nulls, so unset ones are left out."""
    heard = {
        "format": _describe_format(settings.input_format),
        "turn_detection": _describe_detection(settings),
        **_without_none(transcription=transcription),
    }
    if settings.transcribe_only:
        kind = {"type": "transcription", "object": "realtime.transcription_session"}
        return kind | {"audio": {"input": heard}}
    spoken = _without_none(
        format=_describe_format(settings.output_format), speed=settings.speed, voice=settings.voice
    )
    choice = settings.tool_choice
    return {
        "type": "realtime",
        "object": "realtime.session",
        "instructions": settings.instructions,
        "output_modalities": modalities(settings.speak),
        "max_output_tokens": settings.max_tokens or max_reply_tokens or "inf",
        "tools": [requests.FunctionTool("function", *astuple(tool)) for tool in settings.tools],
        "tool_choice": choice if isinstance(choice, str) else requests.ToolName(choice.name),
        "parallel_tool_calls": settings.parallel_tool_calls,
        "audio": {"input": heard, "output": spoken},
        **_without_none(greeting=settings.greeting or None),
    }


def modalities(spoken: bool) -> list[str]:
    return ["audio" if spoken else "text"]


def _without_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _detection_changes(detection: requests.TurnDetection | None) -> Changes:
    if detection is None:
        return {"turn_detection": "manual"}
    given = _without_none(
        turn_detection="semantic" if detection.type == "semantic_vad" else "silence",
        eagerness="medium" if detection.eagerness == "auto" else detection.eagerness,
        threshold=detection.threshold,
        pre_roll_ms=detection.prefix_padding_ms,
        silence_ms=detection.silence_duration_ms,
        auto_respond=detection.create_response,
        interruptible=detection.interrupt_response,
    )
    if detection.idle_timeout_ms is not UNSET:
        given["idle_timeout_ms"] = detection.idle_timeout_ms
    return given


def _transcription_changes(given: requests.InputTranscription | None) -> Changes:
    """Only what is given, so that a client which names just a model keeps the config's hints."""
    if given is None:
        return {"language": None, "partial_every_ms": None}
    language = given.language
    if given.languages and not language:
        language = given.languages[0] if len(given.languages) == 1 else "auto"
    # These are only hints, so one that names no language must not cost the rest of the update.
    return _without_none(
        language="auto" if language and not is_language(language) else language,
        languages=given.languages and [*filter(is_language, given.languages)],
        transcription_prompt=given.prompt,
        keywords=given.keywords,
        partial_every_ms=_PARTIAL_EVERY_MS[given.delay or "medium"],
        partial_after_ms=0 if given.delay else _PARTIAL_AFTER_MS,
    )


def _read_tool(tool: requests.FunctionTool) -> dict[str, object]:
    if tool.type != "function":
        raise RefusedError(
            "unsupported_parameter", f"tools of the type {tool.type[:40]!r} are not supported"
        )
    parameters = tool.parameters
    try:
        msgpack.encode(parameters)  # this is far quicker than to look at every value
    except OverflowError:
        parameters = json.loads(json.dumps(parameters), parse_int=_portable)
    return _without_none(name=tool.name, description=tool.description, parameters=parameters)


def _portable(digits: str) -> float:
    """JavaScript writes 1e20 out in digits, and MessagePack has no such integer."""
    return float(value) if 2**63 <= abs(value := int(digits)) < 10**308 else value


def _read_format(given: Format | None) -> dict[str, object] | None:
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
