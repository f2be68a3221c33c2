"""The 8-bit engine, on tiny checkpoints with random weights."""

import mmap
import random
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from duplex import StageError
from duplex_stages.hub import ModelFiles
from duplex_stages.llm.local.config import DecoderConfig
from duplex_stages.llm.local.engine import load_engine
from duplex_stages.nn.int8.conversion import converted
from duplex_stages.nn.int8.engine import Int8Engine
from duplex_stages.nn.shape import DecoderShape
from duplex_stages.options import ModelConfig
from duplex_stages.ort import int8
from tests.stages.nn.checkpoints import ARCHITECTURES, TINY, write_random

TOKENS = np.random.default_rng(0).integers(256, size=(4, 90)).tolist()


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    monkeypatch.setitem(TINY, "hidden_size", 128)

    def load(architecture="llama", change=lambda _: None):
        model = str(tmp_path / architecture)
        change(reference := write_random(tmp_path / "unchanged", architecture))
        reference.save_pretrained(model, max_shard_size="300KB")
        shape, config = (
            DecoderShape.read(ModelFiles(model)),
            ModelConfig(kind="", model=model, threads=1),
        )
        return Int8Engine(converted(model), shape, config, 1000, 200), reference

    return load


def alone(engine, tokens):
    """A token at a time."""
    row = engine.pool.new_row()
    logits = np.concatenate([engine.step([row], [[token]], [0]) for token in tokens])
    row.truncate(0)
    return logits


def error(engine, reference):
    due = reference(torch.tensor(TOKENS[:1])).logits[0].numpy()
    whole = engine.step([engine.pool.new_row()], TOKENS[:1], range(90))
    worst = max(np.linalg.norm(logits - due) for logits in (whole, alone(engine, TOKENS[0])))
    return worst / np.linalg.norm(due)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_but_for_its_rounding_the_graph_equals_transformers(load, monkeypatch, architecture):
    def linear(graph, x, weight, bias=None, onto=None):
        product = graph.op("Gemm", x, weight, bias, transB=1)
        return graph.op("Add", onto, product) if onto else product

    monkeypatch.setattr(int8, "quantize", lambda _, x: x)
    monkeypatch.setattr(int8, "linear", linear)
    assert error(*load(architecture)) < 1e-4


def test_in_8_bits_the_logits_are_near_those_of_transformers(load):
    assert error(*load("qwen3")) < 0.07


def test_no_rows_logits_depend_on_its_neighbours_by_a_single_bit(load):
    (engine, _), dice = load(), random.Random(0)
    plans = [[dice.choice([1, 1, 1, 7]) for _ in range(12)] for _ in TOKENS]

    def run(members):
        rows = {index: engine.pool.new_row() for index in members}
        left = {index: list(plans[index]) for index in members}
        logits = {index: [] for index in members}
        while ready := [index for index in members if left[index]]:
            batch = dice.sample(ready, dice.randint(1, len(ready)))
            pieces = [TOKENS[index][len(rows[index]) :][: left[index].pop()] for index in batch]
            ends = np.cumsum([*map(len, pieces)]) - 1
            for index, each in zip(
                batch, engine.step([rows[i] for i in batch], pieces, ends), strict=True
            ):
                logits[index].append(each)
        for row in rows.values():
            row.truncate(0)
        return logits

    for index, together in run(range(4)).items():
        np.testing.assert_array_equal(together, run([index])[index])


def test_forks_of_a_row_go_their_own_ways_and_leave_it_as_it_was(load):
    engine, _ = load()
    trunk = engine.pool.new_row()
    for token in TOKENS[0][:20]:
        engine.step([trunk], [[token]], [])
    rows = [trunk.fork(20), trunk.fork(10), trunk]
    assert engine.pool.free == 980
    starts = [TOKENS[0][: len(row)] for row in rows]
    for row, start, token in zip(rows, starts, (1, 2, 3), strict=True):
        engine.step([row], [[token]], [])
        start.append(token)
    for start, logits in zip(starts, engine.step(rows, [[9]] * 3, range(3)), strict=True):
        np.testing.assert_array_equal(logits, alone(engine, [*start, 9])[-1])
    for row in rows:
        row.truncate(0)
    assert engine.pool.free == 1000


def test_a_store_that_is_short_of_strips_has_no_room(load):
    engine, _ = load()
    rows = []
    while engine.pool.free:
        rows += (batch := [engine.pool.new_row() for _ in range(8)])
        engine.step(batch, [[1]] * 8, [])
    assert len(rows) == 72


@pytest.mark.parametrize("alive", [0, 30])
def test_a_pruned_checkpoint_in_fp16_is_as_near_as_any(load, alive):
    def prune(model):
        model.model.layers[0].mlp.up_proj.weight[alive:] = 0
        model.model.layers[1].mlp.down_proj.weight[:, alive:] = 0
        model.half()

    engine, reference = load(change=prune)
    assert error(engine, reference.float()) < 0.1


@pytest.mark.parametrize("length", [3, 63])
def test_a_row_decodes_beside_a_long_piece_at_either_end_of_the_context(load, monkeypatch, length):
    monkeypatch.setitem(TINY, "max_position_embeddings", 64)
    engine, _ = load()
    rows = [engine.pool.new_row() for _ in range(2)]
    for token in TOKENS[0][:length]:
        engine.step(rows[:1], [[token]], [])
    [logits] = engine.step(rows, [[9], TOKENS[1][:40]], [0])
    np.testing.assert_array_equal(logits, alone(engine, [*TOKENS[0][:length], 9])[-1])


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, freed pages may keep their values")
def test_shared_instructions_keep_no_memory_for_the_conversation_that_followed_them(load):
    engine, _ = load()
    row = engine.pool.new_row()
    engine.step([row], TOKENS[:1], [])
    shared, held = row.fork(10), engine.pool.kv[:, row.strip]
    before = held[:, :, :10].copy()
    row.truncate(0)
    np.testing.assert_array_equal(held[:, :, : len(shared)], before)
    assert not held[:, :, mmap.PAGESIZE // held.strides[2] :].any()


def odd_heads(monkeypatch, folder):
    monkeypatch.setitem(TINY, "hidden_size", 96)
    write_random(folder, "llama")


def unwritable_cache(monkeypatch, folder):
    write_random(folder, "llama")
    monkeypatch.setattr("duplex_stages.derived.FileLock", Mock(side_effect=PermissionError))


def damaged_cache(_, folder):
    write_random(folder, "llama")
    converted(str(folder)).with_suffix(".bin").write_bytes(b"")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (odd_heads, "heads of size 24"),
        (unwritable_cache, "cannot store the conversion"),
        (damaged_cache, "run `duplex pull` to repair it"),
    ],
)
def test_where_int8_cannot_run_it_says_why_and_auto_runs_the_model_anyway(
    load, tmp_path, monkeypatch, spoil, cause
):
    spoil(monkeypatch, folder := tmp_path / "model")
    shape = DecoderShape.read(ModelFiles(str(folder)))
    options = {"kind": "decoder", "model": str(folder), "threads": 1, "cache_tokens": 512}
    with pytest.raises(StageError, match=cause):
        load_engine(DecoderConfig(**options, quantization="int8"), shape, 100)
    engine = load_engine(DecoderConfig(**options, quantization="auto"), shape, 100)
    assert np.isfinite(alone(engine, [1, 2])).all()
