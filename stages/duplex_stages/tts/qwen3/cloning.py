"""A Base model imitates a clip: by its speaker's vector, and with a transcript also in context."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from duplex.audio.formats import Samples
from duplex.stage.contract import StageError
from duplex.stage.payloads import CLIP_RATE_HZ
from duplex_stages.codecs.mimi.format import FRAME_SAMPLES
from duplex_stages.codecs.mimi.model import MimiEncoder
from duplex_stages.codecs.mimi.weights import encoder_weights, mimi_shape
from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.linear import place
from duplex_stages.tts.qwen3.checkpoint import TalkerCheckpoint
from duplex_stages.tts.qwen3.speaker_encoder import SpeakerEncoder

# The speech goes on from the clip's end, so without a pause it would begin with the clip's sound.
_PAUSE_SAMPLES = CLIP_RATE_HZ // 2


class Clone(NamedTuple):
    """A `Clone` is all that is taken from a clip. With no transcript it has no frames."""

    vector: Tensor
    transcript: str
    frames: list[list[int]]


class Cloner:
    """A `Cloner` runs on the CPU, for one clip at a time."""

    def __init__(self, checkpoint: TalkerCheckpoint, model: str) -> None:
        cpu, codec = place("cpu", "float32"), checkpoint.codec
        shape = checkpoint.shape.speaker_encoder_config
        if {shape.sample_rate, codec.format.input_sample_rate} != {CLIP_RATE_HZ}:
            raise StageError(f'"{model}" does not take clips at {CLIP_RATE_HZ} Hz')
        self._speaker = SpeakerEncoder(shape, Layers(checkpoint.weights, cpu, "speaker_encoder."))
        weights = codec.weights(without="decoder.")
        mimi = encoder_weights(mimi_shape(codec.format.encoder_config, model), weights, "encoder.")
        codebooks = codec.format.decoder_config.num_quantizers
        self._encoder = MimiEncoder(mimi, cpu, 1, codebooks=codebooks)
        self._slot = self._encoder.rows.join()
        weights.finish()

    @torch.inference_mode()
    def __call__(self, clip: Samples, transcript: str) -> Clone:
        """The clip is never shortened, as the model babbles if the transcript says other words."""
        frames = []
        if transcript:
            padding = _PAUSE_SAMPLES + -(len(clip) + _PAUSE_SAMPLES) % FRAME_SAMPLES
            pieces = torch.from_numpy(np.pad(clip, (0, padding))).view(-1, 1, FRAME_SAMPLES)
            self._encoder.rows.reset(self._slot)
            frames = [self._encoder([self._slot], piece)[0].tolist() for piece in pieces]
        return Clone(self._speaker(clip), transcript, frames)
