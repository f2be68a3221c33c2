"""What is derived from a model's files, such as a conversion, is made once and then cached."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import structlog
from filelock import FileLock
from huggingface_hub import cached_assets_path

from duplex.stage.contract import StageError
from duplex_stages.hub import ModelFiles

_CHECKSUMS = "checksums.json"


def derived(files: ModelFiles, form: str, make: Callable[[Path], None], *, repair: bool) -> Path:
    """Return a folder that `make` has filled from `files.used`, in the hub's cache.

    `form` names what `make` makes, and must change whenever that does. With `repair`, an earlier
    result is read in full, and made again if it is damaged.
    """
    sources = list(files.used)
    identity = repr([files.identity(path) for path in sources])
    name = hashlib.sha256(identity.encode()).hexdigest()[:16]

    def is_usable(folder: Path) -> bool:
        return folder.is_dir() and (not repair or _is_intact(folder, sources))

    try:
        folder = cached_assets_path("duplex", "derived", form) / name
        if not is_usable(folder):  # if it is, the cache may be read-only
            with FileLock(folder.with_suffix(".lock")):
                if not is_usable(folder):
                    structlog.get_logger().info("converting", model=files.name, to=form)
                    _fill(folder, make, sources)
    except OSError as error:
        raise StageError(
            f'cannot store the conversion of "{files.name}" ({error}): check the free disk space, '
            "or run `duplex pull` with the same options as a user who may write there"
        ) from error
    return folder


@contextmanager
def loading(folder: Path) -> Iterator[None]:
    """Report an engine's failure to load a derived folder as damage."""
    try:
        yield
    except StageError:
        raise
    except Exception as error:
        cause = f"cannot load {folder} ({error}): run `duplex pull` to repair it"
        raise StageError(cause) from error


def contents(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*"))


def _fill(folder: Path, make: Callable[[Path], None], sources: Sequence[Path]) -> None:
    unfinished = folder.with_suffix(".unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir()
    try:
        make(unfinished)
        (unfinished / _CHECKSUMS).write_text(json.dumps(_checksums(unfinished, sources)))
        shutil.rmtree(folder, ignore_errors=True)
        unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _checksums(folder: Path, sources: Sequence[Path]) -> dict[str, str]:
    """The sources count too: what was made from a damaged file must go once that is replaced."""
    paths = {f"source/{path.name}": path for path in sources}
    paths |= {path.name: path for path in contents(folder) if path.name != _CHECKSUMS}
    checksums = {}
    for name, path in paths.items():
        with path.open("rb") as file:
            checksums[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums


def _is_intact(folder: Path, sources: Sequence[Path]) -> bool:
    try:
        return bool(json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder, sources))
    except (OSError, ValueError):
        return False
