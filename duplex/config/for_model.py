"""A stage's `for_model` tables hold the keys that suit one model and no other."""

from typing import Any

import msgspec

from duplex.config.errors import ConfigError, check_keys
from duplex.stage.contract import StageConfig

RawTable = dict[str, Any]

_FIXED_KEYS = ("kind", "model", "replicas")


def tuned(table: RawTable, struct: type[StageConfig], path: str) -> RawTable:
    """Return a stage's table with its model's keys filled in where it sets none itself.

    Raises `ConfigError`.
    """
    table = dict(table)
    defaults = {field.name: field.default for field in msgspec.structs.fields(struct)}
    by_model = _checked(table.pop("for_model", {}), defaults, f"{path}.for_model")
    model = table.get("model", defaults.get("model"))
    replicas = table.get("replicas")
    listed = replicas if isinstance(replicas, list) else []
    if not any(isinstance(each, dict) and "model" in each for each in listed):
        return _over(table, by_model.get(str(model), {}))
    # These replicas may differ in their model, so each is tuned by itself.
    table["replicas"] = []
    for replica in listed:
        if isinstance(replica, dict):
            keys = by_model.get(str(replica.get("model", model)), {})
            filled = _over(table, keys)
            table["replicas"].append({key: filled[key] for key in keys} | replica)
        else:
            table["replicas"].append(replica)  # it is refused when the table is converted
    return table


def _checked(by_model: object, known: RawTable, path: str) -> dict[str, RawTable]:
    """A misspelt key is an error even in the table of a model that is not in use."""
    if not (isinstance(by_model, dict) and all(isinstance(v, dict) for v in by_model.values())):
        raise ConfigError(f"{path}: expected one table for each model's name")
    if by_model and "model" not in known:
        raise ConfigError(f"{path}: this kind of stage has no model")
    for model, keys in by_model.items():
        for key in keys:
            if key in _FIXED_KEYS:
                raise ConfigError(f'{path}."{model}".{key}: cannot depend on the model')
        check_keys(keys, known.keys() - _FIXED_KEYS, f'{path}."{model}"')
    return by_model


def _over(own: RawTable, under: RawTable) -> RawTable:
    merged = under | own
    for key in own.keys() & under.keys():
        if isinstance(own[key], dict) and isinstance(under[key], dict):
            merged[key] = _over(own[key], under[key])
    return merged
