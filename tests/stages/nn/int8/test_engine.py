"""The 8-bit engine, on tiny checkpoints with random weights."""

import random

import numpy as np
import pytest
import torch

from duplex_stages.hub import ModelFiles
from duplex_stages.nn.int8.conversion import converted
from duplex_stages.nn.int8.engine import Int8Engine
from duplex_stages.nn.shape import DecoderShape
from duplex_stages.options import ModelConfig
from duplex_stages.ort import int8
from tests.stages.nn.checkpoints import ARCHITECTURES, TINY, write_random

TOKENS = np.random.default_rng(0).integers(256, size=(4, 90)).tolist()


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "assets")
    monkeypatch.setitem(TINY, "hidden_size", 128)

    def load(architecture="llama"):
        model = str(tmp_path / architecture)
        reference = write_random(model, architecture)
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
    def linear(graph, x, weight, bias=None):
        return graph.op("Gemm", x, weight, bias, transB=1)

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
