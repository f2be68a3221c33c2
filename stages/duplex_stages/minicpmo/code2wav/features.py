"""Code2Wav takes three features from a voice's clip: codes, a mel and a speaker embedding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from duplex.audio.formats import Samples
from duplex.audio.resample import resample
from duplex.stage.contract import StageError
from duplex.stage.payloads import LISTEN_RATE_HZ
from duplex_stages.mel import HOP, log_mel, vocoder_mel
from duplex_stages.minicpmo.code2wav.config import FRAME_SAMPLES, MEL_BINS, RATE_HZ, FlowShape

TOKENIZER_BINS = 128
FBANK_BINS = 80
Analyser = Callable[..., NDArray[Any]]
"""It takes the inputs of an ONNX graph in their order, and gives its output."""


class Features(NamedTuple):
    """`Features` holds all that the flow is told about a voice."""

    codes: list[int]
    mel: Samples
    """[frames, bins]"""
    speaker: Samples


class FeatureExtractor:
    """A `FeatureExtractor` runs the S3 tokenizer and CAM++, once for each voice and on the CPU."""

    def __init__(self, shape: FlowShape, tokenizer: Analyser, campplus: Analyser) -> None:
        self._shape, self._tokenizer, self._campplus = shape, tokenizer, campplus

    def __call__(self, clip: Samples, seconds: int) -> Features:
        """A clip of at most `seconds`. Only the speaker's vector is taken before it is padded."""
        heard = resample(clip, RATE_HZ, LISTEN_RATE_HZ)
        frames = seconds * LISTEN_RATE_HZ // HOP
        mel = log_mel(heard, TOKENIZER_BINS, frames)
        codes = self._tokenizer(mel[None], np.array([frames], np.int32)).ravel()
        bank = fbank(heard)
        speaker = self._campplus((bank - bank.mean(0))[None]).ravel()

        shape = self._shape
        if len(codes) != seconds * shape.code_rate_hz:
            raise StageError(
                f"the speech tokenizer gives {len(codes) / seconds:g} codes a second, but the flow "
                f"takes {shape.code_rate_hz:g}"
            )
        if not 0 <= codes.min() <= codes.max() < shape.vocab_size:
            raise StageError(f"the speech tokenizer gives codes not below {shape.vocab_size}")
        if len(speaker) != shape.spk_embed_dim or not np.isfinite(speaker).all():
            raise StageError(f"CAM++ does not give {shape.spk_embed_dim} finite numbers")
        padded = np.pad(clip, (0, seconds * RATE_HZ - len(clip)))
        return Features(codes.tolist(), flow_mel(padded), speaker)


def fbank(samples: Samples) -> Samples:
    """Kaldi's, of 16 kHz audio and without dither: [frames, bins]."""
    filters = mel_filter_bank(
        257, FBANK_BINS, 20, 8000, 16000, mel_scale="kaldi", triangularize_in_mel_space=True
    )
    return spectrogram(
        samples,
        window_function(400, "povey", periodic=False),
        frame_length=400,
        hop_length=160,
        fft_length=512,
        power=2,
        center=False,
        preemphasis=0.97,
        remove_dc_offset=True,
        mel_filters=filters,
        mel_floor=float(np.finfo(np.float32).eps),
        log_mel="log",
    ).T


def flow_mel(samples: Samples) -> Samples:
    """The kind that the flow makes and HiFT takes: [frames, bins]."""
    return vocoder_mel(samples, RATE_HZ, 4 * FRAME_SAMPLES, FRAME_SAMPLES, MEL_BINS, 8000)
