"""Random weights: these prove the arithmetic of experts. tests/parity has the shared expert."""

import json

import msgspec
import pytest
import torch
import transformers

from duplex_stages.hub import ModelFiles
from duplex_stages.nn.layers.experts import Experts
from duplex_stages.nn.layers.linear import place
from duplex_stages.nn.paged.batcher import Batcher
from duplex_stages.nn.paged.decoder import Decoder
from duplex_stages.nn.shape import DecoderShape
from duplex_stages.nn.weights import Checkpoint, RandomWeights
from tests.stages.nn.checkpoints import TINY

MIXTURE = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 16}


@pytest.mark.parametrize(
    ("is_stacked", "renormalises", "quantization", "tolerance"),
    [(False, True, "none", 1e-4), (True, False, "none", 1e-4), (False, True, "fp16", 0.01)],
)
def test_experts_match_transformers_in_either_layout(
    tmp_path, is_stacked, renormalises, quantization, tolerance
):
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**TINY, **MIXTURE, norm_topk_prob=renormalises)
    reference = transformers.Qwen3MoeForCausalLM(config).eval().requires_grad_(False)
    for name, parameter in reference.named_parameters():
        parameter.normal_(1.0 if "norm" in name else 0.0, 0.15)
    reference.save_pretrained(tmp_path, save_original_format=not is_stacked)
    table = json.loads((tmp_path / "config.json").read_text()) | {"model_type": "qwen3"}
    weights = Checkpoint(ModelFiles(str(tmp_path)))
    assert ("model.layers.0.mlp.experts.down_proj" in weights) == is_stacked
    placement = place("cpu", "float32", quantization)
    decoder = Decoder(msgspec.convert(table, DecoderShape), weights, placement)
    weights.finish()

    batcher, tokens = Batcher(decoder, 64), torch.randint(256, (2, 12))
    rows = [batcher.pool.new_row() for _ in tokens]
    prompts = batcher.step(rows, [decoder.embed(each[:-1]) for each in tokens])
    for row, prompt, each in zip(rows, prompts, tokens, strict=True):
        [last] = batcher.step([row], [decoder.embed(each[-1:])])
        logits = decoder.logits(torch.cat((prompt, last)))
        torch.testing.assert_close(logits, reference(each[None]).logits[0], atol=tolerance, rtol=0)


@pytest.mark.parametrize("tokens", [1, 40])
def test_experts_in_8_bits_are_within_two_percent(tokens):
    shape = DecoderShape("qwen3", 64, 64, 1, 4, 256, 64, **MIXTURE)
    x = torch.randn(tokens, 64, generator=torch.Generator().manual_seed(0))
    exact, rounded = (
        Experts(shape, RandomWeights(0), "mlp", place("cpu", "float32", each))(x)
        for each in ("none", "int8")
    )
    assert 0 < (rounded - exact).norm() / exact.norm() < 0.02
