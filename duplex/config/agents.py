"""An `[agents.NAME]` table has the keys of `[session]` and those of an `Agent`."""

import re
import zoneinfo
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from duplex.config.errors import ConfigError, check_keys, convert, nearest
from duplex.config.report_schema import check_schema
from duplex.config.schema import Agent, Config, Settings, check_languages, check_tools

PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")
CALL_VALUES = ("date", "time", "weekday", "caller", "called", "call_id")
"""The server gives every call these values for its instructions."""
HANG_UP, TRANSFER = "hang_up", "transfer"

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
_OWN_KEYS = set(Agent.__struct_fields__) - {"settings", "native_detection"}
_KEYS = {*_OWN_KEYS, *Settings.__struct_fields__, "instructions_file"}


def read_agent(name: str, table: Any, config: Config) -> Agent:
    """Return an agent whose other settings are those of `[session]`. Raises `ConfigError`."""
    path = f"agents.{name}"
    if not _NAME.fullmatch(name):
        raise ConfigError(f"{path}: a name has up to 64 letters, digits, dots, dashes and _")
    if not isinstance(table, dict):
        raise ConfigError(f"{path}: expected a table")
    check_keys(table, _KEYS, path)
    given = {key: value for key, value in table.items() if key not in _OWN_KEYS}
    if "instructions_file" in given:
        if "instructions" in given:
            raise ConfigError(f"{path}: has both instructions and instructions_file")
        given["instructions"] = _read_text(given.pop("instructions_file"), path)
    checked = convert(given, Settings, path)
    settings = replace(config.session, tools=(), **{key: getattr(checked, key) for key in given})
    agent = convert({key: table[key] for key in table.keys() & _OWN_KEYS}, Agent, path)
    detection = settings.turn_detection if "turn_detection" in given else None
    agent = replace(agent, settings=settings, native_detection=detection)
    try:
        _check(agent, config)
    except ValueError as error:
        raise ConfigError(f"{path}.{error}") from None
    return agent


def _read_text(file: object, path: str) -> str:
    key = f"{path}.instructions_file"
    if not isinstance(file, str):
        raise ConfigError(f"{key}: expected the path of a file")
    try:
        text = Path(file).read_text("utf-8-sig").strip()
    except OSError as error:
        raise ConfigError(f"{key}: cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{key}: {file} is not UTF-8 text ({error})") from None
    if not text:
        raise ConfigError(f"{key}: {file} is empty")
    return text


def _check(agent: Agent, config: Config) -> None:
    """Raises `ValueError`, which names the key."""
    settings, voices = agent.settings, config.voice_names()
    check_languages(settings, config.abilities.heard_languages)
    check_tools(tuple(tool.definition for tool in agent.tools))
    if voices and settings.voice and settings.voice not in voices:
        raise ValueError(
            f"voice: is not one of the stages' voices{nearest(settings.voice, voices)}"
        )
    names = [tool.name for tool in agent.tools]
    names += [HANG_UP] * agent.hang_up + [TRANSFER] * bool(agent.transfer_to)
    for name in {name for name in names if names.count(name) > 1}:
        raise ValueError(f'tools: two are named "{name}"')
    if (names or agent.mcp or agent.report_schema) and config.abilities.lead:
        raise ValueError("tools: a model that leads can use neither tools nor a report_schema")
    if agent.report_schema is not None:
        check_schema(agent.report_schema)
    for name in agent.variables.keys() & CALL_VALUES:
        raise ValueError(f"variables.{name}: the server sets this one")
    known = {*CALL_VALUES, *agent.variables}
    for key in ("instructions", "greeting"):
        for name in set(PLACEHOLDER.findall(getattr(settings, key))) - known:
            raise ValueError(f"{key}: {{{{{name}}}}} is not in variables{nearest(name, known)}")
    if agent.timezone and agent.timezone not in (zones := zoneinfo.available_timezones()):
        hint = nearest(agent.timezone, zones)[:100]
        raise ValueError(f'timezone: "{agent.timezone}" is not like "Europe/Paris"{hint}')
