"""A config is read from its file, the files that it extends, and any overrides."""

import codecs
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from duplex.assets import asset_folder
from duplex.config.agents import read_agent
from duplex.config.errors import ConfigError, check_keys, convert, nearest
from duplex.config.for_model import RawTable, tuned
from duplex.config.kinds import find_kind
from duplex.config.replicas import flatten, replicate
from duplex.config.routes import SESSION, abilities, route
from duplex.config.schema import Config, check_languages, check_tools
from duplex.stage.contract import StageConfig


def load_config(
    source: str | os.PathLike[str] = "cpu", overrides: Mapping[str, object] | None = None
) -> Config:
    """Read and check a bundled config by name, or a TOML file. No model is loaded.

    `overrides` maps dotted keys, such as "stages.llm.threads", to values.
    Raises `ConfigError`, which names the key at fault.
    """
    changes: RawTable = {}
    for key, value in (overrides or {}).items():
        for name in reversed(key.split(".")):
            value = {name: value}
        changes = _merge(changes, value)
    table = _read(_locate(os.fspath(source), Path()), ())
    if "agents" in table and "pipeline" not in table:
        table = _merge(_read(_locate("cpu", Path()), ()), table)
    table = _merge(table, changes)

    if "pipeline" not in table:
        raise ConfigError('pipeline: is missing; to change the default, start with extends = "cpu"')
    check_keys(table, set(Config.__struct_fields__) - {"abilities"})
    tables = table.get("stages", {})
    if not isinstance(tables, dict):
        raise ConfigError("stages: expected one table for each stage")
    if not isinstance(agents := table.get("agents", {}), dict):
        raise ConfigError("agents: expected one table for each agent, such as [agents.clinic]")
    config = convert(table | {"stages": {}, "agents": {}}, Config)
    stages = {name: _stage(name, tables) for name in tables}
    config = msgspec.structs.replace(config, stages=stages)
    routes = route(config)
    _check_processes(flatten(replicate(stages)))
    for name, stage in stages.items():
        if (voices := stage.voice_names()) and config.session.voice not in (None, *voices):
            hint = nearest(config.session.voice or "", voices)
            raise ConfigError(f"session.voice: is not one of stages.{name}.voices{hint}")
    able = abilities(config, routes)
    try:
        check_tools(config.session.tools)
        check_languages(config.session, able.heard_languages)
    except ValueError as error:
        raise ConfigError(f"session.{error}") from None
    is_greeting_spoken = config.session.greeting and config.session.speak and not able.lead
    if is_greeting_spoken and "Say" not in routes[SESSION]:
        raise ConfigError("session.greeting: no edge leads to a stage that speaks an exact text")
    remote = {name for name, stage in stages.items() if find_kind(stage.kind).remote}
    billed = {name for name in remote if not stages[name].is_free()}
    hears_freely = routes[SESSION].get("Utterance") not in billed
    is_semantic = able.transcribes and hears_freely and not able.lead
    is_chosen = "turn_detection" in table.get("session", {}) or not is_semantic
    defaults: dict[str, object] = {
        "speculate": not billed,
        "partials": hears_freely,
        "native_detection": config.session.turn_detection if is_chosen else "semantic",
    }
    unset = {key: value for key, value in defaults.items() if getattr(config.turns, key) is None}
    recogniser = stages.get(routes[SESSION].get("Utterance", ""))
    if "glance_ms" not in table.get("turns", {}) and recogniser:
        unset["glance_ms"] = recogniser.first_probe_ms() or config.turns.glance_ms
    turns = msgspec.structs.replace(config.turns, **unset)
    config = msgspec.structs.replace(config, turns=turns, abilities=able)
    agents = {name: read_agent(name, each, config) for name, each in agents.items()}
    return msgspec.structs.replace(config, agents=agents)


def parse_override(assignment: str) -> tuple[str, object]:
    """Split "KEY=VALUE". The value is TOML, or else a string without its quotes."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not (key and equals):
        raise ConfigError(f'"{assignment}" is not of the form KEY=VALUE')
    try:
        parsed = tomllib.loads(f"value = {text}")
    except (ValueError, RecursionError):
        return key, text
    return key, parsed["value"] if len(parsed) == 1 else text


def _locate(source: str, beside: Path) -> Path:
    bundled = {path.stem: path for path in asset_folder("configs").glob("*.toml")}
    if source in bundled:
        return bundled[source]
    path = beside / os.path.expanduser(source)  # noqa: PTH111 - it does not raise
    if not os.path.exists(path):  # noqa: PTH110 - nor does this
        hint = "" if path.suffix else nearest(source, bundled)
        raise ConfigError(f'"{path}" is neither a file nor the name of a bundled config{hint}')
    return path


def _read(path: Path, extended_by: tuple[Path, ...]) -> RawTable:
    if path.resolve() in extended_by:
        raise ConfigError(f"extends: {path} ends up extending itself")
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        table = tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}): save it so") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from error
    _anchor_files(table, path.parent)
    match table.pop("extends", None):
        case None:
            return table
        case str(base):
            inherited = _read(_locate(base, path.parent), (*extended_by, path.resolve()))
            return dict(_merge(inherited, table))
        case _:
            raise ConfigError(f"extends: expected a config's name or a file's path in {path}")


def _anchor_files(table: RawTable, folder: Path) -> None:
    """An agent's file is named from the folder of the config that names it."""
    agents = table.get("agents")
    for agent in agents.values() if isinstance(agents, dict) else ():
        match agent:
            case {"instructions_file": str(file)}:
                agent["instructions_file"] = str(folder / os.path.expanduser(file))  # noqa: PTH111
        match agent:
            case {"mcp": list(servers)}:
                for each in (server for server in servers if isinstance(server, dict)):
                    if "command" in each and isinstance(cwd := each.get("cwd", ""), str):
                        each["cwd"] = str(folder.absolute() / os.path.expanduser(cwd))  # noqa: PTH111


def _merge(base: Any, changes: Any) -> Any:
    """Tables merge key by key, except that a stage of another kind starts afresh."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    if "kind" in base and changes.get("kind", base["kind"]) != base["kind"]:
        return changes
    return base | {key: _merge(base.get(key), value) for key, value in changes.items()}


def _stage(name: str, tables: RawTable) -> StageConfig:
    table, path = tables[name], f"stages.{name}"
    if not (isinstance(table, dict) and isinstance(table.get("kind"), str)):
        hint = nearest(name, others) if (others := tables.keys() - {name}) else ""
        raise ConfigError(f"{path}: a new stage needs a table with a kind{hint}")
    struct = find_kind(table["kind"], f"{path}.kind").Config
    return convert(tuned(table, struct, path), struct, path)


def _check_processes(stages: Mapping[str, StageConfig]) -> None:
    first: dict[str, str] = {}
    for name, stage in stages.items():
        other = first.setdefault(stage.process or name, name)
        for key in ("nice", "lanes"):
            if getattr(stages[other], key) != getattr(stage, key):
                raise ConfigError(f"stages.{name}.{key}: differs from {other}'s, in one process")
