"""A checkpoint's config.json is read as plain tables, which are then checked against structs."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from duplex.stage.contract import StageError
from duplex_stages.hub import ModelFiles

T = TypeVar("T")


def read_config(files: ModelFiles, folder: str = "") -> dict[str, Any]:
    """`folder`, if there is one, ends with a slash."""
    with files.reading(f"{folder}config.json") as path:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])


def convert_config(table: Mapping[str, Any], struct: type[T], whose: str, **changes: Any) -> T:
    """Raises `StageError`, which names the key that does not fit."""
    try:
        return msgspec.convert({**table, **changes}, struct)
    except msgspec.ValidationError as error:
        raise StageError(f"config.json does not describe {whose}: {error}") from None
