"""`ModelFiles` finds a model's files, in a folder or on the Hugging Face hub."""

import io
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hf
import structlog
from huggingface_hub import constants, errors
from tqdm import tqdm

from duplex.stage.contract import StageError

# Or its warnings would be printed twice: by its own handler, as plain text, and in our log.
logging.getLogger("huggingface_hub").handlers.clear()

# The default models are pinned to the commits that they were tested at. Piper's voices matter
# most, as their weights are found by name. Any other model comes from its main branch.
REVISIONS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "a10cc1512eabd3dde888204e902eca88bddb4951",
    "openai/whisper-base": "e37978b90ca9030d5170a5c07aadb050351a65bb",
    "openai/whisper-base.en": "911407f4214e0e1d82085af863093ec0b66f9cd6",
    "openai/whisper-small": "973afd24965f72e36ca33b3055d56a652f456b4d",
    "openai/whisper-small.en": "e8727524f962ee844a7319d92be39ac1bd25655a",
    "rhasspy/piper-voices": "787e2bde51f316fdd6727dbe37b765f37c766413",
}


class ModelFiles:
    """`ModelFiles` downloads each file when it is first asked for, and then works offline."""

    def __init__(self, model: str) -> None:
        self.name = model
        self.used: list[Path] = []  # the files that have been asked for and found
        self._cache = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
        self._pin = REVISIONS.get(model)
        self._absent: list[str] = []
        folder = Path(model).expanduser()
        self.folder = folder if folder.is_dir() else None
        if not self.folder and (model.startswith(("/", ".", "~")) or model.count("/") > 1):
            raise StageError(f'the model folder "{model}" does not exist')

    def get(self, file: str) -> Path:
        if path := self.find(file):
            return path
        if self._pin and not self.folder:  # a mirror may have the model, but not this commit
            file += f" at its tested revision, {self._pin}"
        raise StageError(f'"{self.name}" has no {file}: is it the right model for this stage?')

    def find(self, file: str) -> Path | None:
        """Return None if the model has no such file. Raises `StageError` if we cannot tell."""
        path = self.folder / file if self.folder else self._download(file)
        if not (path and path.is_file()):
            return None
        if path not in self.used:
            self.used.append(path)
        self._remember_absences()
        return path

    def check_not_refused(self, file: str) -> None:
        """Raise `StageError` if a server has withheld the file, but not said that it is absent."""
        if file in self._absent:
            raise StageError(
                f'cannot download {file} of "{self.name}": the hub answered 404 and '
                "gave no reason, as a mirror does for any file that it does not serve. Check the "
                "name, set HF_ENDPOINT to another server, or set the stage's model to a folder "
                "that holds it"
            )

    def names(self) -> list[str]:
        """The files beside config.json, for an engine that chooses among them by itself."""
        root = self.get("config.json").parent
        if self.folder:
            found = (path.name for path in root.iterdir() if path.is_file())
            return sorted(name for name in found if not name.startswith("."))
        kept = hf.cached_assets_path("duplex", self.name, "names") / f"{root.name}.json"
        with suppress(OSError, ValueError):
            return list(json.loads(kept.read_bytes()))
        try:
            listed = hf.HfApi().model_info(self.name, revision=self._pin).siblings or []
        except Exception as error:
            raise self._unreachable("the list of files", error) from error
        names = sorted(each.rfilename for each in listed if "/" not in each.rfilename)
        kept.write_text(json.dumps(names))
        return names

    def identity(self, path: Path) -> tuple[object, ...]:
        """What tells a file from its other versions, even if the cache is copied into an image."""
        if self.folder:
            return str(path.resolve()), path.stat().st_size, int(path.stat().st_mtime)
        return self.name, *path.relative_to(self._cache).parts

    @contextmanager
    def reading(self, file: str) -> Iterator[Path]:
        """Give a file to a parser, whose errors are then reported as damage."""
        path = self.get(file)
        try:
            yield path
        except StageError:
            raise
        except Exception as error:
            remedy = f"replace {path}"
            if not self.folder:
                remedy = f"delete {self._cache} to download it again"
            raise StageError(f'{file} of "{self.name}" is damaged ({error}): {remedy}') from error

    def _download(self, file: str) -> Path | None:
        try:
            if cached := hf.try_to_load_from_cache(self.name, file, revision=self._pin):
                return Path(cached) if isinstance(cached, str) else None
            return Path(
                hf.hf_hub_download(self.name, file, revision=self._pin, tqdm_class=_Progress)
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise StageError(
                f'"{self.name}" is gated: accept its terms at https://huggingface.co/{self.name}, '
                "then run `hf auth login` or set HF_TOKEN"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise StageError(
                f'"{self.name}" is neither a folder nor a model on the hub: check the name, and if '
                "it is private run `hf auth login` or set HF_TOKEN"
            ) from error
        except Exception as error:
            is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
            refusal = error.__cause__ if is_wrapped else error
            if isinstance(refusal, errors.HfHubHTTPError) and refusal.response.status_code == 404:
                self._absent.append(file)  # as a mirror says it
                return None
            raise self._unreachable(file, error) from error

    def _remember_absences(self) -> None:
        """Mark the files that a mirror lacks, as the library does for the hub, to ask only once.

        This waits until a later file is found, so a file whose lack stops a stage is not marked.
        """
        with suppress(OSError):
            while self._absent:
                revision = self._pin or (self._cache / "refs" / "main").read_text()
                mark = self._cache / ".no_exist" / revision / self._absent.pop()
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

    def _unreachable(self, what: str, error: Exception) -> StageError:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        return StageError(
            f'cannot download {what} of "{self.name}" ({cause}): check the name, the network '
            "and the free disk space, or set the stage's model to a folder that holds it"
        )


class _Progress(tqdm):  # type: ignore[type-arg]
    """`_Progress` logs a download, since the bars of several stages would overwrite each other."""

    def __init__(self, *args: Any, **options: Any) -> None:
        quiet: Any = {"disable": False, "file": io.StringIO(), "mininterval": 2, "leave": True}
        super().__init__(*args, **options | quiet)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.total and self.total > 1e6:
            progress = f"{self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB"
            structlog.get_logger().info("downloading", file=self.desc, progress=progress)
