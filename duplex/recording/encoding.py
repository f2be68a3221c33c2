"""A recording holds maps keyed by name, so that a type can gain fields and still be read."""

import zlib
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from typing import Any, TypeVar, get_args

from msgspec import Struct, inspect, msgpack, structs

from duplex.pipeline.chunks import End, Failed
from duplex.session.core import Input, JobOutput
from duplex.session.effects import Effect
from duplex.session.events import CallMessage, Command, Configure, Event, snake_case
from duplex.stage.payloads import SESSION_TAKES, Tool

FORMAT = 1
"""Rises only for a change that an older reader would misread. New fields and types do not count."""
PROFILE = "duplex"
SESSION_TOPIC = "session"
STEPS_TOPIC = "steps"

Fields = dict[str, Any]
T = TypeVar("T", bound=Struct)

_SCALARS = frozenset({bool, bytes, float, int, str, type(None)})
_LONG_INT = 1  # the code of the MessagePack extension that holds an integer of over 64 bits

_encode = msgpack.Encoder().encode


def duplex_version() -> str:
    try:
        return metadata.version("duplex-server")
    except metadata.PackageNotFoundError:
        return "unknown"


def encode(value: Any) -> bytes:
    """Write what `plain` has made as MessagePack, even if that cannot hold some of it as it is."""
    try:
        return _encode(value)
    except (OverflowError, UnicodeError):
        return _encode(_escaped(value))


def encode_step(now: float, given: Fields, effects: list[Fields]) -> bytes:
    """Encode a step. An input says if it has escapes, as a client may send extensions too."""
    try:
        return _encode({"now": now, "input": given, "effects": effects})
    except (OverflowError, UnicodeError):
        return encode({"now": now, "input": given | {"escaped": True}, "effects": effects})


def plain(value: Any) -> Any:
    """Return maps and lists, which may share a client's data. Only a tagged struct is named."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Struct):
        return named(value) if value.__struct_config__.tag else _fields(value)
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    return [*map(plain, value)] if isinstance(value, list | tuple) else value


def named(value: Struct) -> Fields:
    kind: type = type(value)
    return {"type": snake_case(kind.__name__)} | _fields(value)


def named_effects(effects: Sequence[Effect]) -> list[Fields]:
    """The caller's audio, pictures and clip are in the inputs, so a job has only fingerprints."""
    described = [*map(named, effects)]
    for effect, fields in zip(effects, described, strict=True):
        if not isinstance(effect, Event) and (payload := fields.get("payload")):
            if "pcm" in payload:
                payload["pcm"] = _fingerprint(payload["pcm"])
            if payload.get("earlier_pcm"):
                payload["earlier_pcm"] = _fingerprint(payload["earlier_pcm"])
            for message in payload.get("messages", ()):
                if message["pcm"]:
                    message["pcm"] = _fingerprint(message["pcm"])
                parts = message.pop("content")  # `text` and `pcm` tell all but the pictures
                if any(isinstance(part, dict) and part["type"] == "image_part" for part in parts):
                    message["content"] = [*map(_without_data, parts)]
            if "image" in payload:
                payload["image"] = _without_data(payload["image"])
            if (voice := payload.get("voice")) and voice["clip"]:
                voice["clip"] = _fingerprint(voice["clip"])
            if voice and not voice["transcript"]:
                del voice["transcript"]
    return described


def revive_input(fields: Fields) -> Input | None:
    """Rebuild an input, or return None if this version lacks its type or needs more fields."""
    try:
        fields = map_leaves(fields, _unescaped) if fields.get("escaped") else fields
        if fields["type"] == "job_output":
            outcome = fields["outcome"]
            return JobOutput(fields["job"], revive(outcome, _OUTCOMES[outcome["type"]]))
        given: Input = revive(fields, _INPUTS[fields["type"]])
    except (KeyError, TypeError):
        return None
    return given


def revive(fields: Fields, kind: type[T]) -> T:
    """Fields that `kind` lacks are left out. Raises `TypeError` if one that it needs is missing."""
    return kind(
        **{
            field.name: _revive_value(fields[field.name], field.type)
            for field in _declared(kind)
            if field.name in fields
        }
    )


def _escaped(value: Any) -> Any:
    match value:
        case dict():
            return {_escaped(key): _escaped(member) for key, member in value.items()}
        case list() | tuple():
            return tuple(map(_escaped, value))
        case int() if not -(2**63) <= value < 2**64:
            return msgpack.Ext(_LONG_INT, hex(value).encode())
        case str():
            return value.encode(errors="replace").decode()  # a lone surrogate has no UTF-8
    return value


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of nested maps and lists, with `change` applied to all else in them."""
    if isinstance(value, dict):
        return {key: map_leaves(member, change) for key, member in value.items()}
    return (
        [map_leaves(each, change) for each in value] if isinstance(value, list) else change(value)
    )


def _unescaped(value: Any) -> Any:
    is_long_int = isinstance(value, msgpack.Ext) and value.code == _LONG_INT
    return int(bytes(value.data), 16) if is_long_int else value


def _without_data(part: Fields | str) -> Fields | str:
    return part if isinstance(part, str) else {k: v for k, v in part.items() if k != "data"}


def _fingerprint(pcm: bytes) -> Fields:
    return {"size": len(pcm), "crc32": zlib.crc32(pcm)}


def _fields(value: Struct) -> Fields:
    kind: type = type(value)
    if kind is Tool:  # its schema is plain already, and may be too large to walk at every step
        return structs.asdict(value)
    if isinstance(value, Configure):  # the same goes for what a client has sent
        return {name: getattr(value, name) for name in _kept(kind)}
    return {name: plain(getattr(value, name)) for name in _kept(kind)}


@cache
def _kept(kind: type[Struct]) -> tuple[str, ...]:
    """`seq` and `ack` belong to the connection."""
    dropped = ("seq", "ack") if issubclass(kind, CallMessage) else ()
    return tuple(name for name in kind.__struct_fields__ if name not in dropped)


_INPUTS = {
    snake_case(kind.__name__): kind for kind in (*get_args(Input), *Command.__subclasses__())
}
_OUTCOME_KINDS: tuple[Any, ...] = End, Failed, *SESSION_TAKES
_OUTCOMES = {snake_case(kind.__name__): kind for kind in _OUTCOME_KINDS}


@cache
def _declared(kind: type) -> tuple[inspect.Field, ...]:
    info = inspect.type_info(kind)
    assert isinstance(info, inspect.StructType)
    return info.fields


def _revive_value(value: Any, declared: inspect.Type) -> Any:
    """Nothing is validated: the core must get what it got, even if that was out of range."""
    if type(value) in _SCALARS:
        return value
    for option in declared.types if isinstance(declared, inspect.UnionType) else (declared,):
        match option, value:
            case inspect.StructType(cls=kind), dict():
                return revive(value, kind)
            case inspect.ListType(item_type=item), list():
                return [_revive_value(each, item) for each in value]
            case inspect.VarTupleType(item_type=item), list():
                return tuple(_revive_value(each, item) for each in value)
    return value
