"""A ring in 8 bits attends nearly as a full one does, in about half the memory."""

from contextlib import nullcontext

import pytest
import torch

from duplex_stages.nn.streaming import int8
from duplex_stages.nn.streaming.ring import KvRing, RingAttention
from duplex_stages.nn.streaming.rows import Rows
from tests.stages.nn.streaming.test_ring import CPU, Model, noise, plain_attention, stream
from tests.support.graphs import Graph, graphs_on_cpu, needs_gpu

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
PATHS = pytest.mark.parametrize("path", ["cpu", "graphs", pytest.param("cuda", marks=needs_gpu)])


def build(path, **options):
    with graphs_on_cpu() if path == "graphs" else nullcontext():
        return Model("cuda" if path == "cuda" else "cpu", in_8_bits=True, **options)


def error(ours, wanted):
    return float((ours - wanted).norm() / wanted.norm())


@DTYPES
def test_a_number_is_off_by_at_most_half_a_step_and_zeros_and_nans_stay(dtype):
    x = (noise(50) * torch.logspace(-2, 3, 50)[:, None]).to(dtype)
    x[0], x[1, 3] = 0, torch.nan
    numbers, scales = int8.quantize(x)
    back = numbers * scales.float()
    assert not back[0].any()
    assert back[1].isnan().all()
    assert ((back - x).abs() <= 0.501 * scales.float())[2:].all()


@PATHS
@DTYPES
@pytest.mark.parametrize(("capacity", "new", "pinned"), [(40, 1, 3), (10, 2, 0)])
def test_streaming_follows_attention_over_the_whole_signal(path, dtype, capacity, new, pinned):
    model = build(path, capacity=capacity, new=new, dtype=dtype)
    model.ring.pinned.fill_(pinned)
    signals = {slot: noise(3 * capacity, seed=slot) for slot in (3, 0, 1)}
    for slot, out in stream(model, signals, new).items():
        assert len(out) > capacity
        assert error(out, plain_attention(signals[slot], capacity, new, pinned)[: len(out)]) < 0.015


@PATHS
def test_a_nan_reaches_no_neighbour_and_does_not_outlive_a_reset(path):
    model, clean = build(path), build(path)
    for tick in range(4):
        inputs = noise(2, 1, seed=tick)
        clean.tick([0], inputs[:1])
        model.tick([0, 1], inputs * torch.tensor([1, torch.nan])[:, None, None])
    model.rows.reset(1)
    torch.testing.assert_close(model.tick([0, 1], noise(2, 1)), clean.tick([0, 1], noise(2, 1)))


@DTYPES
def test_a_saved_row_comes_back_bit_for_bit_and_can_be_shifted(dtype):
    small, full = Model(dtype=dtype, in_8_bits=True), Model()
    for model in small, full:
        for inputs in noise(6, 1, 1):
            model.tick([0], inputs)
        model.ring.restore(1, saved := model.ring.save(0))
        model.ring.restore(2, saved, shift=7)
    widened = small.ring.store * small.ring.scales.float()
    assert torch.equal(widened[:, 1], widened[:, 0])
    assert error(widened[:, 2], full.ring.store[:, 2]) < 0.015 < error(widened[:, 2], widened[:, 0])


def test_it_takes_half_the_memory_and_a_step_widens_only_one_row_of_one_layer_at_a_time():
    rows = Rows(8, CPU, 256, padded=True)
    full, ring = (KvRing(rows, 3, 2, 128, torch.bfloat16, in_8_bits=on) for on in (False, True))
    assert (ring.store.nbytes + ring.scales.nbytes) / full.store.nbytes == 130 / 256
    rows.activate(range(8))
    graph = Graph.of(lambda: RingAttention(ring, rows.batch((rows.buckets()[0],), 1))(0))
    largest = max(tensor.nbytes for *_, made in graph.operators for tensor in made)
    assert largest == full.store[0, 0, :2, :256].nbytes
