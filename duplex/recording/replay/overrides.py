"""Overrides are settings for a replay, which win over what the recorded client chose."""

from collections.abc import Iterator, Mapping, Sequence

import msgspec

from duplex.config.errors import ConfigError, convert
from duplex.config.schema import Config, Settings, check_languages
from duplex.recording.encoding import Fields, plain, revive
from duplex.recording.reader import Step

# These follow the playing of the real replies, so they mean nothing in another call.
_NOT_THE_CALLERS = ("job_output", "tick", "played", "truncate")
_FIXED = {
    "stages": "the recording cannot tell what other models would do: try --against",
    "abilities": "they follow from the stages, and cannot be set",
    "session.input_format": "the recorded audio has the format that it has",
}


def overridden(config: Config, overrides: Mapping[str, object]) -> Config:
    """Return the config with the overrides applied. Raises `ConfigError`."""
    tables = msgspec.to_builtins(config)
    for key, value in overrides.items():
        if isinstance(value, dict) and "." not in key:
            raise ConfigError(f"{key}: set one key at a time, such as session.silence_ms")
        for fixed, why in _FIXED.items():
            if f"{key}.".startswith(f"{fixed}."):
                raise ConfigError(f"{key}: {why}")
        tables = _with(tables, key.split("."), value)
    changed = convert(tables, Config)
    try:
        if overrides.keys() & {"session.language", "session.languages"}:
            check_languages(changed.session, changed.abilities.heard_languages)
    except ValueError as error:
        raise ConfigError(f"session.{error}") from None
    return changed


def caller_inputs(
    steps: Sequence[Step], overrides: Mapping[str, object]
) -> Iterator[tuple[float, Fields]]:
    """Yield what the client did, and when. Raises `ConfigError`."""
    forced = {key: value for key, value in overrides.items() if key.startswith("session.")}
    names = {key.split(".")[1] for key in forced}
    for step in steps:
        fields = step.input
        match fields, step.effects:
            case {"type": kind}, _ if kind in _NOT_THE_CALLERS:
                continue
            case {"type": "clone_voice"}, _ if "voice" in names:
                continue
            case ({"type": "open"}, [{"settings": dict(settings)}, *_]) | (
                {"type": "open", "settings": dict(settings)},
                _,
            ):
                fields = fields | {"settings": _forced(settings, forced)}
            case {"type": "configure"}, [{"type": "configured", "settings": dict(settings)}, *_]:
                chosen = _forced(settings, forced)
                changes = {name: chosen[name] for name in chosen if name in fields["changes"]}
                fields = fields | {"changes": changes}
            case {"type": "respond"}, _:
                fields = {name: value for name, value in fields.items() if name not in names}
        yield step.now, fields


def _forced(settings: Fields, overrides: Mapping[str, object]) -> Fields:
    """Apply the overrides to those of the settings that this version knows."""
    table = msgspec.to_builtins(revive(settings, Settings))
    for key, value in overrides.items():
        table = _with(table, key.split(".")[1:], value)
    checked: Fields = plain(convert(table, Settings, "session"))
    return checked


def _with(table: object, path: list[str], value: object) -> object:
    if not path:
        return value
    members = table if isinstance(table, dict) else {}
    return members | {path[0]: _with(members.get(path[0]), path[1:], value)}
