"""Untyped tables are converted to structs here, with errors that name the key."""

import difflib
import math
import re
from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import TypeVar

import msgspec
from msgspec import inspect

T = TypeVar("T")

_MAX_SHOWN_CHARS = 100  # of a name that is not valid, which a client may have sent
_type_info: Callable[[type], inspect.Type] = cache(inspect.type_info)


class ConfigError(Exception):
    """A `ConfigError` names the key that is at fault, and says what would be valid."""


def nearest(given: str, valid: Iterable[str]) -> str:
    """Return the end of a message: the valid name closest to `given`, or else all of them."""
    names = sorted(valid)
    if close := [
        name for name in names if len(given) > 2 and name.startswith(given)
    ] or difflib.get_close_matches(given, names, n=1, cutoff=0.62):
        return f'; did you mean "{close[0]}"?'
    return f"; choose from {', '.join(names)}"


def check_keys(given: Iterable[object], valid: Collection[str], path: str = "") -> None:
    for shown in (str(name)[:_MAX_SHOWN_CHARS] for name in given if name not in valid):
        raise ConfigError(f"{path}.{shown}: unknown key{nearest(shown, valid)}".lstrip("."))


def convert(table: object, struct: type[T], path: str = "") -> T:
    """Return `table` as a `struct`. `path` is its dotted key, for errors."""
    _check(table, _type_info(struct), path)
    try:
        return msgspec.convert(table, struct)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$")
        problem = re.sub(r"\bObject\b|`object`", "a table", problem).replace("`", "")
        key = (path + where.rstrip("`")).lstrip(".") or "config"
        if key == "config" and error.__cause__:  # from a `__post_init__`, which names the key
            raise ConfigError(problem) from None
        raise ConfigError(f"{key}: {problem[0].lower()}{problem[1:500]}") from None


def _check(value: object, expected: inspect.Type, path: str) -> None:
    """Catch what msgspec would accept, or refuse without a hint."""
    match expected, value:
        case inspect.StructType(fields=fields), dict():
            types = {field.name: field.type for field in fields}
            check_keys(value, types, path)
            for name, member in value.items():
                _check(member, types[name], f"{path}.{name}".lstrip("."))
        case inspect.LiteralType(values=values), str() if value not in values:
            shown = value[:_MAX_SHOWN_CHARS]
            raise ConfigError(f'{path}: "{shown}" is not valid{nearest(shown, map(str, values))}')
        case _, float() if not math.isfinite(value):
            raise ConfigError(f"{path}: expected a finite number, got {value}")
