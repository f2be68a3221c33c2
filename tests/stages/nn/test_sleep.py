"""Level 1 of sleep mode, for models that are made of the shared parts."""

import contextlib
import threading
from functools import partial

import pytest
import torch

from duplex_stages.hub import ModelFiles
from duplex_stages.nn.layers.linear import place
from duplex_stages.nn.paged.batcher import Batcher
from duplex_stages.nn.paged.decoder import Decoder
from duplex_stages.nn.paged.ranks import Recipe
from duplex_stages.nn.prefix_cache import PrefixCache
from duplex_stages.nn.streaming.ring import KvRing, RingAttention
from duplex_stages.nn.streaming.rows import Rows
from duplex_stages.nn.streaming.ticker import Ticker
from duplex_stages.sleep.parts import put_to_sleep
from duplex_stages.voice_cache import ClonedVoice, VoiceCache
from tests.stages.nn.checkpoints import ARCHITECTURES, write_random

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def bytes_of(tensor):
    return tensor.untyped_storage().nbytes()


@pytest.mark.parametrize(
    ("device", "ranks"),
    [
        ("cpu", 1),
        pytest.param("cpu", 2, marks=pytest.mark.slow),
        pytest.param("cuda", 1, marks=needs_gpu),
    ],
)
@torch.inference_mode()
def test_a_decoder_sleeps_without_its_kv_and_wakes_with_its_instructions(tmp_path, device, ranks):
    write_random(tmp_path, next(iter(ARCHITECTURES)))
    load = partial(Decoder.load, ModelFiles(str(tmp_path)))
    decoder = load(place(device, "float32"))
    with contextlib.closing(Batcher(decoder, 64, Recipe(load, ranks))) as batcher:
        batcher.capture_graphs(1, 64)
        cache = PrefixCache(batcher.pool)

        def read(row, tokens):
            embeddings = decoder.embed(torch.tensor(tokens, device=device))
            return decoder.logits(batcher.step([row], [embeddings])[0]).cpu()

        def call():
            row = cache.fork(1, [1, 2, 3, 4])
            assert len(row) == 3
            logits = read(row, [4])
            cache.keep(1, [1, 2, 3, 4], row, 3)
            return logits

        read(instructions := batcher.pool.new_row(), [1, 2, 3])
        cache.pin((1, 2, 3), instructions)
        instructions.truncate(0)
        before = call()
        for _ in range(2):
            with put_to_sleep([batcher, cache]):
                assert bytes_of(batcher.shard.store) == 0
                assert batcher.pool.free == 64 - 3
            assert torch.equal(call(), before)


@pytest.mark.parametrize("device", DEVICES)
def test_a_streaming_model_sleeps_without_its_ring_and_wakes_to_the_same_output(device):
    placement = place(device, "float32")
    rows = Rows(4, placement.device, 512, padded=True)
    ring = KvRing(rows, 1, 2, 64, torch.float32)
    project = placement.linear(torch.randn(384, 1024) / 32)

    def step(batch, x):
        attend = RingAttention(ring, batch)
        attend.qkv.copy_(project(x))
        return attend(0)

    tick, signal = Ticker(rows, step, torch.ones(1024)), torch.randn(5, 3, 1024)

    def call():
        slots = [rows.join() for _ in range(3)]
        outputs = torch.stack([tick(slots, x).cpu() for x in signal])
        for slot in slots:
            rows.leave(slot)
        return outputs

    before = call()
    with put_to_sleep(tick):
        assert bytes_of(ring.store) == 0
        assert (bytes_of(project.keywords["weight"]) == 0) == (device == "cuda")
    assert torch.equal(call(), before)


def test_a_voice_that_is_still_being_cloned_finishes_before_the_tensors_are_taken():
    state, cache, is_slow = torch.zeros(1 << 20), VoiceCache(1), threading.Event()

    def clone():
        is_slow.wait(0.2)
        return bytes_of(state)

    voice = cache.hold(b"clip", lambda thread: ClonedVoice(thread.submit(clone)))
    cache.give_back(voice)
    with put_to_sleep([state, cache]):
        assert (bytes_of(state), voice.features.result()) == (0, 4 << 20)


@needs_gpu
def test_weights_that_only_a_closure_holds_leave_the_cuda_device_and_come_back():
    placement = place("cuda", "float32")
    norm = placement.layer_norm(torch.randn(1 << 20), torch.randn(1 << 20), 1e-5)
    x = torch.randn(1 << 20, device=placement.device)
    before, awake = norm(x), torch.cuda.memory_allocated()
    with put_to_sleep(norm):
        assert torch.cuda.memory_allocated() <= awake - (8 << 20)
    assert torch.equal(norm(x), before)
