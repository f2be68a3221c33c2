"""The code predictor in 8 bits, beside itself in float32."""

from unittest import mock

import pytest
import torch

from duplex_stages.nn.layers.biased import Layers
from duplex_stages.nn.layers.linear import place
from duplex_stages.nn.shape import DecoderShape
from duplex_stages.nn.weights import RandomWeights
from duplex_stages.qwen_speech.predictor import CodePredictor
from duplex_stages.sleep.parts import put_to_sleep
from duplex_stages.tts.qwen3.dummy import DummyWeights
from tests.stages.qwen3_tts import speaking

SHAPE = DecoderShape("qwen3", 128, 192, 2, 4, 64, 65_536, 2, 32, rope_theta=1e6)
INPUTS = torch.randn(2, 3, 96, generator=torch.Generator().manual_seed(0))


def predictor(quantization, **keys):
    layers = Layers(RandomWeights(0), place("cpu", "float32", quantization), "predictor.")
    return CodePredictor(SHAPE, layers, 96, 16, speaking.talker_config(batch_size=3, **keys))


@pytest.fixture(scope="module")
def rounded():
    return predictor("int8", threads=2, lanes=2)


@torch.inference_mode()
def logits(model, rows):
    """[rows, passes, codes], with the same codes drawn whatever the logits."""
    seen = []
    model(*INPUTS[:, rows], lambda book, scores: seen.append(scores) or torch.tensor(rows) + book)
    return torch.stack(seen, dim=1)


def test_in_8_bits_every_pass_is_close_to_float32(rounded):
    exact, found = logits(predictor("none"), [0, 1, 2]), logits(rounded, [0, 1, 2])
    errors = (found - exact).norm(dim=2) / exact.norm(dim=2)
    assert 0.001 < errors.min() < errors.max() < 0.05


def test_in_8_bits_a_row_is_the_same_alone_and_after_a_sleep(rounded):
    together = logits(rounded, [0, 1, 2])
    put_to_sleep(rounded).close()
    for rows in [2], [1, 0]:
        torch.testing.assert_close(logits(rounded, rows), together[rows], atol=1e-4, rtol=0)


def test_a_predictor_that_overflows_fails_the_reply_and_makes_no_noise():
    take = DummyWeights.take

    def bent(self, name, *shape):
        gain = torch.inf if name == "talker.code_predictor.model.norm.weight" else 1
        return take(self, name, *shape) * gain

    with mock.patch.object(DummyWeights, "take", bent):
        job = speaking.said(speaking.talker(), "Hello.")
    assert ("not finite" in job.failure, job.codes) == (True, [])
