"""Mimi's rows are streams of their own. Small random weights, and a ring that wraps early."""

import random

import pytest
import torch
from msgspec.structs import replace

from duplex_stages.codecs.mimi.model import MimiDecoder, MimiEncoder
from duplex_stages.codecs.mimi.weights import random_weights
from duplex_stages.nn.layers.linear import place
from tests.stages.personaplex.mimi_probe import noise, revealing_encoder, stream
from tests.support.graphs import graphs_on_cpu

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def build(half, slots, device="cpu", window=10, **options):
    weights = random_weights(0)
    weights = weights._replace(shape=replace(weights.shape, sliding_window=window))
    make = revealing_encoder if half == "encoder" else MimiDecoder
    return make(weights, place(device, "float32"), slots, **options)


def inputs(half, *size):
    if half == "encoder":
        return noise(*size)
    return torch.randint(2048, (*size, 8), generator=torch.Generator().manual_seed(0))


def assert_same_stream(half, got, wanted):
    if half == "encoder":  # a near tie may flip a code
        assert (got[..., :8] == wanted[..., :8]).float().mean() > 0.9 or got.shape[1] < 10
        got, wanted = got[..., 8:], wanted[..., 8:]
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=0)


def churn(half, model, ticks, upset):
    """Return each stream's inputs and outputs, after random joins, skips, resets and leaves."""
    chance, live, streams = random.Random(1), {}, []
    for frames in inputs(half, ticks, model.rows.slots):
        if len(live) < model.rows.slots and chance.random() < 0.4:
            streams.append(live.setdefault(model.rows.join(), []))
        for slot in list(live):
            if (draw := chance.random()) < upset:
                model.rows.leave(slot)
                del live[slot]
            elif draw < 2 * upset:
                model.rows.reset(slot)
                live[slot] = []
                streams.append(live[slot])
        if slots := [slot for slot in live if chance.random() < 0.7]:
            chance.shuffle(slots)
            for slot, output in zip(slots, model(slots, frames[slots]).cpu(), strict=True):
                live[slot].append((frames[slot], output))
    return [[torch.stack(side)[None] for side in zip(*s, strict=True)] for s in streams if s]


@pytest.fixture(params=["encoder", "decoder"])
def half(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["exact", "padded"])
def padded(request):
    return request.param


def test_each_row_is_a_lone_stream_whatever_the_others_do(half, padded):
    streams = churn(half, build(half, 5, padded=padded), ticks=60, upset=0.03)
    assert len(streams) > 10
    assert max(given.shape[1] for given, _ in streams) > 10
    lone = build(half, 1)
    for given, got in streams:
        assert_same_stream(half, got, stream(lone, given))


@needs_cuda
def test_each_row_of_the_cuda_graphs_is_a_lone_stream_on_the_cpu(half):
    streams = churn(half, build(half, 6, "cuda", window=250), ticks=400, upset=0.003)
    assert max(given.shape[1] for given, _ in streams) > 125
    lone = build(half, 1, window=250)
    for given, got in streams:
        assert_same_stream(half, got, stream(lone, given))


@needs_cuda
def test_a_step_on_cuda_does_not_wait_for_the_device(half):
    model, given = build(half, 2, "cuda"), inputs(half, 2).cuda()
    model.rows.activate([1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.inference_mode():
            outputs = model.step(model.rows.batch(model.rows.plan(2), 2), given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert outputs.isfinite().all()


def test_a_row_that_skips_ticks_goes_on_bit_for_bit(half, padded):
    def outputs(skips):
        model, heard = build(half, 2, padded=padded), []
        for frame in inputs(half, 8, 1):
            heard.append(model([0], frame))
            for _ in range(skips):
                model([1], frame)
        return torch.cat(heard)

    assert torch.equal(outputs(skips=2), outputs(skips=0))


def test_a_nan_reaches_neither_a_neighbour_nor_the_next_caller(padded):
    def outputs(first_caller):
        model, frames = build("encoder", 2, padded=padded), noise(9, 2)
        frames[:6, 0] = first_caller
        before = [model([0, 1], frame) for frame in frames[:6]]
        model.rows.reset(0)
        return torch.stack(before), torch.stack([model([0, 1], frame) for frame in frames[6:]])

    (poisoned, after), (clean, wanted) = outputs(torch.nan), outputs(0.5)
    assert poisoned[:, 0, 8:].isnan().all()
    assert torch.equal(poisoned[:, 1], clean[:, 1])
    assert torch.equal(after, wanted)


def test_each_row_of_recorded_graphs_is_a_lone_stream(half):
    with graphs_on_cpu() as captured:
        streams = churn(half, build(half, 3), ticks=20, upset=0.03)
    assert all(graph.replays for graph in captured)
    lone = build(half, 1)
    for given, got in streams:
        assert_same_stream(half, got, stream(lone, given))


def test_the_dummy_has_varied_codes_and_a_sound_within_range():
    weights, placement = random_weights(3), place("cpu", "float32")
    codes = stream(MimiEncoder(weights, placement, 1), noise(1, 40))
    assert min(len(book.unique()) for book in codes[0].T) >= 10
    sound = stream(MimiDecoder(weights, placement, 1), codes)
    assert 0.02 < sound.std() < 0.3
    assert sound.abs().max() < 1
