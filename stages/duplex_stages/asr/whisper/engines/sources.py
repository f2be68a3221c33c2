"""A Whisper checkpoint is found, checked, and converted once for the engine that will run it."""

import json
import subprocess
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from duplex.stage.contract import StageError
from duplex_stages.asr.whisper.config import WhisperConfig
from duplex_stages.derived import contents, derived
from duplex_stages.hub import ModelFiles

_GRAPHS_VERSION = 3


class WhisperSources:
    """`WhisperSources` holds the files that the stage reads of a model, and loads no weights."""

    def __init__(self, config: WhisperConfig, *, repair: bool = False) -> None:
        """With `repair`, an earlier conversion is read in full, and made again if it is damaged."""
        self.config = config
        self._files = files = ModelFiles(config.model)
        self.shape = self._table("config.json")
        if (kind := self.shape.get("model_type")) != "whisper":
            raise StageError(
                f'"{files.name}" is a {kind} model, not Whisper as transformers has it'
            )
        self.generation = self._table("generation_config.json")
        self.languages = {each.strip("<|>") for each in self.generation.get("lang_to_id") or ["en"]}
        files.get("tokenizer.json")
        if repair:
            _ = self.tokenizer
        self._table("tokenizer_config.json")  # CTranslate2's converter reads it
        with files.reading("model.safetensors") as self._weights:
            safe_open(self._weights, framework="numpy")
        form, make = f"whisper-ctranslate2-{config.compute_type}", self._convert_for_ctranslate2
        if config.runs_on_onnx:
            form, make = f"whisper-onnx{_GRAPHS_VERSION}-{config.compute_type}", self._write_graphs
        self.converted = derived(files, form, make, repair=repair)
        self.paths = [*files.used, *contents(self.converted)]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with self._files.reading("tokenizer.json") as path:
            return Tokenizer.from_file(str(path))

    def token_id(self, token: str) -> int:
        if (found := self.tokenizer.token_to_id(token)) is None:
            raise StageError(f'the tokenizer of "{self._files.name}" has no {token}')
        return found

    def _table(self, file: str) -> dict[str, Any]:
        with self._files.reading(file) as path:
            return dict(json.loads(path.read_bytes()))

    def _write_graphs(self, folder: Path) -> None:
        from duplex_stages.asr.whisper.engines.graphs import write_graphs  # it imports onnx
        from duplex_stages.asr.whisper.engines.silence import write_silence

        quantized = self.config.quantization == "int8"
        try:
            write_graphs(self._weights, self.shape, folder, quantized=quantized)
        except (KeyError, ValueError, SafetensorError) as error:
            raise StageError(
                f'the weights and config.json of "{self._files.name}" are not those of one '
                f"Whisper model ({error})"
            ) from error
        write_silence(folder, self.shape)

    def _convert_for_ctranslate2(self, folder: Path) -> None:
        """A subprocess converts, so that the memory of torch and transformers is freed."""
        source = self._weights.parent
        command = [sys.executable, "-P", "-m", "ctranslate2.converters.transformers", "--force"]
        command += ["--model", str(source), "--output_dir", str(folder)]
        command += ["--quantization", self.config.compute_type]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2]
            raise StageError(f"cannot convert {source} for CTranslate2: {cause}")
