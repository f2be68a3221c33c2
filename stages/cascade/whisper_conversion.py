"""Converting a Whisper checkpoint to CTranslate2's format, once."""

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

from duplex.pipeline.stage import StageError
from stages.hub import ModelFiles


def converted(files: ModelFiles, compute_type: str) -> Path:
    """The folder of the converted model, which is kept in the hub's cache of derived files."""
    with files.reading("config.json") as path:
        if (kind := json.loads(path.read_bytes()).get("model_type")) != "whisper":
            raise StageError(
                f'"{files.name}" is a {kind} model, not Whisper as transformers has it'
            )
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        with files.reading(name) as path:
            json.loads(path.read_bytes())
    with files.reading("model.safetensors") as weights:
        safe_open(weights, framework="numpy")
    identity = weights.resolve(), weights.stat().st_size, weights.stat().st_mtime_ns, compute_type
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    folder = cached_assets_path("duplex", "whisper", "ctranslate2") / name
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
