"""Seeded models stand in for Code2Wav's files. They run the real code, and make noise."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from duplex.audio.formats import Samples
from duplex_stages.minicpmo.code2wav import config
from duplex_stages.minicpmo.code2wav.features import FBANK_BINS, TOKENIZER_BINS, Analyser
from duplex_stages.nn.weights import RandomWeights

SMALL_FLOW = config.FlowShape(
    input_size=32,
    vocab_size=6561,
    spk_embed_dim=192,
    encoder=config.FlowEncoderShape(
        output_size=32, attention_heads=2, linear_units=64, num_blocks=1, num_up_blocks=1
    ),
    decoder=config.SolverShape(
        estimator=config.DitShape(hidden_size=32, depth=1, num_heads=1, head_dim=16)
    ),
)
SMALL_HIFT = config.HiftShape(width=16, pitch_width=16)
PUBLISHED_FLOW = config.FlowShape(
    input_size=512,
    vocab_size=6561,
    spk_embed_dim=192,
    encoder=config.FlowEncoderShape(
        output_size=512, attention_heads=8, linear_units=2048, num_blocks=6, num_up_blocks=4
    ),
    decoder=config.SolverShape(
        estimator=config.DitShape(hidden_size=512, depth=16, num_heads=8, head_dim=64)
    ),
)
SIZES = {"tiny": (SMALL_FLOW, SMALL_HIFT), "full": (PUBLISHED_FLOW, config.HiftShape(512, 512))}


class TameWeights(RandomWeights):
    """`TameWeights` scales HiFT's output down. It is an exponent, so every sample would clip."""

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = super().take(name, *shape)
        return tensor / 4 if name.startswith("conv_post") or ".convs2." in name else tensor


def tokenizer(seed: int, shape: config.FlowShape) -> Analyser:
    weight = _noise(seed, min(shape.vocab_size, 256), TOKENIZER_BINS, 4)

    def analyse(mel: Samples, length: object) -> NDArray[np.intp]:
        scores = np.tensordot(weight, mel[0].reshape(TOKENIZER_BINS, -1, 4), ((1, 2), (0, 2)))
        codes: NDArray[np.intp] = scores.argmax(0)
        return codes

    return analyse


def campplus(seed: int, shape: config.FlowShape) -> Analyser:
    weight = _noise(seed, FBANK_BINS, shape.spk_embed_dim)
    return lambda fbank: (fbank @ weight).max(1)


def clip(seed: int) -> Samples:
    return np.random.default_rng(seed).normal(0, 0.05, 2 * config.RATE_HZ).astype(np.float32)


def _noise(seed: int, *shape: int) -> Samples:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
