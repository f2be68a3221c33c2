"""Random weights: these prove the arithmetic. tests/stages/llm/test_local.py has the real ones."""

import json
import random

import pytest
import torch

from duplex import StageError
from duplex_stages.hub import ModelFiles
from duplex_stages.nn.layers.linear import place
from duplex_stages.nn.paged.batcher import Batcher
from duplex_stages.nn.paged.decoder import Decoder
from duplex_stages.nn.paged.slots import Row
from tests.stages.nn.checkpoints import ARCHITECTURES, write_random
from tests.support.graphs import CUDA, graphs_on_cpu, needs_gpu


def load(folder, device="cpu", dtype="float32", quantization="none"):
    decoder = Decoder.load(ModelFiles(str(folder)), place(device, dtype, quantization))
    batcher = Batcher(decoder, slots=2048)
    batcher.shard.store.fill_(torch.nan)  # so that reading a slot that was never written shows
    batcher.capture_graphs(rows=6, length=400)
    return batcher


def read(batcher, rows, tokens):
    """Each row's logits after its new tokens."""
    decoder = batcher.decoder
    embeddings = [decoder.embed(torch.tensor(t, device=decoder.placement.device)) for t in tokens]
    return [decoder.logits(hidden)[-1].float().cpu() for hidden in batcher.step(rows, embeddings)]


def expected(reference, tokens):
    return reference(torch.tensor([tokens])).logits[0, -1]


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_rows_that_join_skip_fork_and_roll_back_each_match_transformers(
    tmp_path, architecture, device
):
    reference = write_random(tmp_path, architecture, max_shard_size="100KB")
    batcher, chance = load(tmp_path, device), random.Random(0)
    rows = {Row(batcher.pool): [] for _ in range(6)}
    for _ in range(60):
        victim, donor = chance.sample(list(rows), 2)
        keep = chance.randint(0, len(victim))
        if chance.random() < 0.2:
            victim.truncate(keep)
            del rows[victim][keep:]
        elif chance.random() < 0.2:
            rows[victim.fork(keep)] = rows[victim][:keep]
            donor.truncate(0)
            del rows[donor]
        active = [row for row in chance.sample(list(rows), chance.randint(1, 6)) if len(row) < 330]
        sizes = chance.choice([(1,), (1, 1, 2, 7, 70)])
        new = [chance.choices(range(256), k=chance.choice(sizes)) for _ in active]
        for row, tokens, logits in zip(
            active, new, read(batcher, active, new) if active else [], strict=True
        ):
            rows[row] += tokens
            torch.testing.assert_close(logits, expected(reference, rows[row]), atol=1e-4, rtol=0)
    assert max(map(len, rows)) > 128
    for row in rows:
        row.truncate(0)
    assert batcher.pool.free == 2048


def test_recorded_graphs_of_each_size_match_transformers(tmp_path):
    reference, histories = write_random(tmp_path, "qwen3"), [[1] * 3, [2] * 40, [3] * 126]
    with graphs_on_cpu() as captured:
        batcher = load(tmp_path)
        rows = [Row(batcher.pool) for _ in histories]
        read(batcher, rows, histories)
        for token, chosen in enumerate([[0, 1, 2], [1], [2, 0], [2], [1, 2, 0], [0, 1, 2]]):
            seen = read(batcher, [rows[at] for at in chosen], [[token + at] for at in chosen])
            for at, logits in zip(chosen, seen, strict=True):
                histories[at].append(token + at)
                wanted = expected(reference, histories[at])
                torch.testing.assert_close(logits, wanted, atol=1e-4, rtol=0)
    assert sorted(graph.replays for graph in captured if graph.replays) == [1, 1, 1, 1, 2]


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_row_full_of_nan_harms_neither_its_neighbour_nor_the_next_tenant_of_its_slots(
    tmp_path, device
):
    reference, batcher = write_random(tmp_path, "llama"), load(tmp_path, device)
    poisoned, clean, later = (Row(batcher.pool) for _ in range(3))
    batcher.step([poisoned], [torch.full((9, 64), torch.nan, device=device)])
    _, beside = read(batcher, [poisoned, clean], [[1], [5]])
    poisoned.truncate(0)
    [after] = read(batcher, [later], [[5]])
    for logits in (beside, after):
        torch.testing.assert_close(logits, expected(reference, [5]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("device", "dtype", "quantization", "tolerance"),
    [
        ("cpu", "float32", "fp16", 0.01),
        ("cpu", "bfloat16", "none", 0.3),
        pytest.param("cuda", "bfloat16", "none", 0.3, marks=needs_gpu),
        pytest.param("cuda", "float16", "none", 0.04, marks=needs_gpu),
    ],
)
def test_narrow_formats_stay_close(tmp_path, device, dtype, quantization, tolerance):
    reference = write_random(tmp_path, "qwen3")
    batcher = load(tmp_path, device, dtype, quantization)
    row = Row(batcher.pool)
    read(batcher, [row], [list(range(20))])
    [logits] = read(batcher, [row], [[20]])
    torch.testing.assert_close(logits, expected(reference, list(range(21))), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type = 'gpt2'.*--llm-url"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"rope_parameters": {"rope_type": "yarn"}}, '"yarn" is not supported'),
        ({"intermediate_size": 8}, r"gate_proj.weight .* has shape \(96, 64\)"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has tensors that its architecture lacks"),
    ],
)
def test_a_checkpoint_that_we_would_misread_is_refused(tmp_path, change, message):
    write_random(tmp_path, "llama")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(StageError, match=message):
        load(tmp_path)


def test_a_truncated_checkpoint_is_reported_as_damaged(tmp_path):
    write_random(tmp_path, "llama")
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StageError, match=r"damaged .* replace .*model\.safetensors"):
        load(tmp_path)
