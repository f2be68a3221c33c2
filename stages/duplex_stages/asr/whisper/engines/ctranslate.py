"""On a GPU, Whisper runs on CTranslate2, which decodes a batch of clips at once."""

import ctypes
import sys
from collections.abc import Sequence
from pathlib import Path

import ctranslate2
import numpy as np
from ctranslate2 import StorageView

from duplex.stage.contract import StageError
from duplex.stage.extras import install_advice
from duplex_stages.asr.whisper.config import WhisperConfig
from duplex_stages.asr.whisper.engines.interface import Floats, Generated
from duplex_stages.asr.whisper.engines.sources import WhisperSources
from duplex_stages.options import device_index
from duplex_stages.sleep.parts import Sleeper

CUBLAS = "libcublas.so.12"


def open_cublas() -> None:
    """Load cuBLAS, or raise `StageError`.

    CTranslate2 asks for it by name at its first product, and so would not find pip's copy.
    """
    wheels = (Path(folder, "nvidia/cublas/lib", CUBLAS) for folder in sys.path)
    try:
        ctypes.CDLL(str(next(filter(Path.is_file, wheels), CUBLAS)))
    except OSError as error:
        advice = install_advice("cuda")
        raise StageError(f"Whisper needs cuBLAS 12 on a GPU ({error}): {advice}") from error


def check_device(config: WhisperConfig) -> None:
    """Raise `StageError` if the device is absent, or lacks the precision or a library."""
    device = config.device.partition(":")[0]
    if device == "cuda" and device_index(config.device) >= ctranslate2.get_cuda_device_count():
        raise StageError(f'device is "{config.device}", but CTranslate2 finds no such GPU')
    if device == "cuda":
        open_cublas()
    if config.compute_type not in (supported := ctranslate2.get_supported_compute_types(device)):
        raise StageError(
            f"dtype and quantization ask for {config.compute_type}; this {device} has "
            + ", ".join(sorted(supported))
        )


class CTranslate2Engine(Sleeper):
    """A `CTranslate2Engine` leaves the whole search to the library."""

    def __init__(self, sources: WhisperSources) -> None:
        config = sources.config
        self._text_start = sources.token_id("<|notimestamps|>")
        self._model = ctranslate2.models.Whisper(
            str(sources.converted),
            config.device.partition(":")[0],
            device_index=device_index(config.device),
            compute_type=config.compute_type,
            intra_threads=config.threads,
        )

    def use_threads(self, *, alone: bool) -> None:
        """The GPU does the work, so there are no threads to share."""

    def sleep(self) -> None:
        self._model.unload_model(to_cpu=True)

    def wake(self) -> None:
        self._model.load_model()

    def encode(self, features: Floats, *, fill: bool) -> StorageView:
        return self._model.encode(StorageView.from_array(features))

    def next_logits(self, encoded: StorageView, prompts: Sequence[list[int]]) -> Floats:
        results = self._model.generate(
            encoded,
            prompts,
            beam_size=1,
            max_length=len(prompts[0]) + 1,
            suppress_blank=False,
            suppress_tokens=[],
            return_logits_vocab=True,
        )
        rows = (result.logits[0][0].to(ctranslate2.DataType.float32) for result in results)
        return np.stack([np.array(row.to_device(ctranslate2.Device.cpu)).ravel() for row in rows])

    def detect_language(self, encoded: StorageView) -> list[dict[str, float]]:
        return [dict(ranking) for ranking in self._model.detect_language(encoded)]

    def generate(
        self, encoded: StorageView, prompts: Sequence[list[int]], limit: int, beams: int
    ) -> list[Generated]:
        # CTranslate2 counts the text that a prompt ends with as written, at no cost to the score.
        given = prompts[0][::-1].index(self._text_start)
        limit += given
        results = self._model.generate(
            encoded,
            prompts,
            beam_size=beams,
            # CTranslate2 generates at most half of this, and at most what the prompt leaves of it.
            max_length=limit + max(limit, len(prompts[0]) - given - 1),
            return_scores=True,
            return_no_speech_prob=True,
        )
        generated = []
        for result in results:
            tokens = result.sequences_ids[0]
            score = result.scores[0] * (len(tokens) / max(1, len(tokens) - given) if given else 1)
            generated.append(Generated(tokens[given:], score, result.no_speech_prob))
        return generated
