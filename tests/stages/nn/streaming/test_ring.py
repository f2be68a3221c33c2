import pytest
import torch

from duplex.stage.contract import StageError
from duplex_stages.nn.streaming.ring import KvRing, RingAttention
from duplex_stages.nn.streaming.rows import Rows, Run
from duplex_stages.nn.streaming.ticker import Ticker

HEADS, DIM, CPU = 2, 16, torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BATCHES = pytest.mark.parametrize(
    ("device", "padded"),
    [("cpu", False), ("cpu", True), pytest.param("cuda", True, marks=needs_gpu)],
)


class Model:
    """One layer of attention, and a running total of its input."""

    def __init__(
        self, device="cpu", padded=None, capacity=10, new=1, dtype=torch.float32, **options
    ):
        self.rows = Rows(4, torch.device(device), capacity, padded=padded)
        self.ring = KvRing(self.rows, 1, HEADS, DIM, dtype, **options)
        self.total = self.rows.state()
        self.tick = Ticker(self.rows, self._step, torch.zeros(new, 3 * HEADS * DIM), new)

    def _step(self, batch, qkv):
        batch.write(self.total, batch.read(self.total) + qkv.sum((1, 2)))
        attend = RingAttention(self.ring, batch)
        attend.qkv.copy_(qkv.flatten(0, 1))
        return attend(0).unflatten(0, (-1, batch.new))


def noise(*shape, seed=0):
    return torch.randn(*shape, 3 * HEADS * DIM, generator=torch.Generator().manual_seed(seed))


def plain_attention(qkv, capacity, new=1, pinned=0):
    """Over the whole signal [positions, 3 * heads * dim]."""
    queries, keys, values = qkv.unflatten(1, (3, HEADS, DIM)).permute(1, 2, 0, 3)
    at = torch.arange(len(qkv))
    turns = torch.exp(1j * at[:, None] / 10_000 ** (torch.arange(0, DIM, 2) / DIM))
    queries, keys = (
        torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turns).flatten(2)
        for x in (queries, keys)
    )
    written = (at // new * new + new)[:, None]
    seen = (at <= at[:, None]) & ((at < pinned) | (at >= written - capacity + pinned))
    scores = (queries @ keys.mT / DIM**0.5).masked_fill(~seen, -torch.inf)
    return (scores.softmax(2) @ values).transpose(0, 1).flatten(1)


def stream(model, signals, new):
    """Row n sits out every (n + 2)th tick. Returns each row's outputs."""
    outputs = {slot: [] for slot in signals}
    for tick in range(1, len(signals[3]) // new):
        if slots := [slot for slot in signals if tick % (slot + 2)]:
            inputs = torch.stack([signals[s][len(outputs[s]) * new :][:new] for s in slots])
            for slot, out in zip(slots, model.tick(slots, inputs).float().cpu(), strict=True):
                outputs[slot].append(out)
    return {slot: torch.cat(each) for slot, each in outputs.items()}


@BATCHES
@pytest.mark.parametrize(("capacity", "new", "pinned"), [(10, 1, 0), (10, 1, 3), (150, 2, 0)])
def test_streaming_matches_attention_over_the_whole_signal(device, padded, capacity, new, pinned):
    model = Model(device, padded, capacity, new)
    model.ring.pinned.fill_(pinned)
    signals = {slot: noise(3 * capacity, seed=slot) for slot in (3, 0, 1)}
    for slot, out in stream(model, signals, new).items():
        assert len(out) > capacity
        wanted = plain_attention(signals[slot], capacity, new, pinned)
        torch.testing.assert_close(out, wanted[: len(out)], atol=1e-4, rtol=0)


@needs_gpu
def test_ragged_attention_on_cuda_matches_attention_over_the_whole_signal():
    model = Model("cuda", capacity=300, dtype=torch.float16)
    signals = {slot: noise(700, seed=slot) for slot in (3, 0, 1)}
    for slot, out in stream(model, signals, 1).items():
        wanted = plain_attention(signals[slot], 300)
        torch.testing.assert_close(out, wanted[: len(out)], atol=1e-2, rtol=0)


@BATCHES
def test_a_row_that_skips_a_tick_stays_bit_for_bit_as_it_was(device, padded):
    model = Model(device, padded)
    for tick in range(12):
        model.tick([0, 1, 2], noise(3, 1, seed=tick))
    ring, total = model.ring.store[:, 1, :, :-1].clone(), model.total[1].clone()
    model.tick([0, 2], noise(2, 1))
    assert torch.equal(model.ring.store[:, 1, :, :-1], ring)
    assert torch.equal(model.total[1], total)
    assert model.rows.counts == [13, 12, 13, 0]


@BATCHES
def test_a_nan_reaches_no_neighbour_and_does_not_outlive_a_reset(device, padded):
    model, clean = Model(device, padded), Model(device, padded)
    for tick in range(4):
        inputs = noise(2, 1, seed=tick)
        clean.tick([0], inputs[:1])
        model.tick([0, 1], inputs * torch.tensor([1, torch.nan])[:, None, None])
    model.rows.reset(1)
    torch.testing.assert_close(model.tick([0, 1], noise(2, 1)), clean.tick([0, 1], noise(2, 1)))
    torch.testing.assert_close(model.total, clean.total)


def test_the_mask_is_one_tensor_and_takes_no_other_shape_type_or_device():
    rows = Rows(3, CPU, 10)
    mask = rows.active
    rows.activate(torch.tensor([True, False, True]))
    assert rows.active is mask
    assert (mask.tolist(), rows.chosen) == ([True, False, True], [0, 2])
    for wrong in mask[:2], mask[None], mask.int(), mask.to("meta"), [0, 0], [3]:
        with pytest.raises(ValueError, match=r"mask of active rows|different slots"):
            rows.activate(wrong)


def test_a_step_is_only_as_large_as_its_rows_and_what_they_have_filled():
    exact, padded = Rows(16, CPU, 3000), Rows(16, CPU, 3000, padded=True)
    for rows in exact, padded:
        for slot, count in {0: 10, 1: 20, 2: 700, 5: 30, 15: 5000}.items():
            rows.advance(count, slot)
        rows.activate([0, 1, 2, 5])
    assert exact.plan(1) == (Run(0, 2, 21), Run(2, 1, 701), Run(5, 1, 31))
    assert padded.plan(1) == (Run(0, 8, 1024),)
    padded.activate([15])
    assert padded.plan(1) == (Run(0, 16, 3000),) == tuple(padded.buckets()[:1])


def test_the_lowest_free_slot_is_taken_and_a_full_table_says_so():
    rows = Rows(2, CPU, 10)
    assert [rows.join(), rows.join()] == [0, 1]
    with pytest.raises(StageError, match="batch_size"):
        rows.join()
    rows.leave(0)
    assert rows.join() == 0
