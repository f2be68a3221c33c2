"""A Whisper checkpoint's files, with the weights converted to CTranslate2's format, once."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import structlog
from filelock import FileLock
from huggingface_hub import cached_assets_path
from safetensors import safe_open
from tokenizers import Tokenizer

from duplex.pipeline.stage import StageError
from stages.hub import ModelFiles


class WhisperSources:
    """All that the stage reads of a model."""

    def __init__(self, model: str, compute_type: str) -> None:
        files = ModelFiles(model)
        with files.reading("config.json") as path:
            if (kind := json.loads(path.read_bytes()).get("model_type")) != "whisper":
                raise StageError(f'"{model}" is a {kind} model, not Whisper as transformers has it')
        with files.reading("generation_config.json") as path:
            self.languages = set(json.loads(path.read_bytes()).get("lang_to_id") or ["<|en|>"])
        with files.reading("tokenizer.json") as path:
            self.tokenizer = Tokenizer.from_file(str(path))
        with files.reading("tokenizer_config.json") as path:
            json.loads(path.read_bytes())  # the converter reads it
        self.converted = _converted(files, compute_type)
        self.paths = [*files.used, *sorted(self.converted.iterdir())]


def _converted(files: ModelFiles, compute_type: str) -> Path:
    """The folder of the converted model, which is kept in the hub's cache of derived files."""
    with files.reading("model.safetensors") as weights:
        safe_open(weights, framework="numpy")
    # The cache may have been copied, as into an image: to another place, and with coarser times.
    identity: tuple[object, ...] = files.name, weights.parent.name
    if files.folder:
        identity = weights.resolve(), weights.stat().st_size, int(weights.stat().st_mtime)
    name = hashlib.sha256(repr((*identity, compute_type)).encode()).hexdigest()[:16]
    folder = cached_assets_path("duplex", "whisper", "ctranslate2") / name
    if not folder.is_dir():  # if it is, the cache may be read-only
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                structlog.get_logger().info("converting", model=files.name, to=compute_type)
                _convert(weights.parent, folder, compute_type)
    return folder


def _convert(source: Path, folder: Path, compute_type: str) -> None:
    """In a process of its own, which takes the memory of torch and transformers away with it."""
    unfinished = folder.with_suffix(".unfinished")
    command = [sys.executable, "-P", "-m", "ctranslate2.converters.transformers", "--force"]
    command += ["--model", str(source), "--output_dir", str(unfinished)]
    command += ["--quantization", compute_type]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        shutil.rmtree(unfinished, ignore_errors=True)
        cause = result.stderr.strip().rpartition("\n")[2]
        raise StageError(f"cannot convert {source} for CTranslate2: {cause}")
    unfinished.rename(folder)
