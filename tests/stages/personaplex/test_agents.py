"""Rows of the language model, on random weights. tests/parity compares it with the reference."""

import random

import pytest
import torch

from duplex_stages.nn.streaming.rows import Rows
from duplex_stages.personaplex.lm.agents import Agents
from duplex_stages.personaplex.lm.config import MoshiSampling
from duplex_stages.personaplex.lm.prompt import PersonaPrompt, from_codes
from duplex_stages.personaplex.payloads import PADDING, SILENCE
from tests.stages.personaplex.tiny import GREEDY, Watched, needs_gpu, random_codes, tiny_model
from tests.support.graphs import CUDA, graphs_on_cpu

PROMPT = PersonaPrompt(from_codes(random_codes(3, seed=0)), [7, 8])


class Stand:
    def __init__(self, slots=1, context=22, device="cpu", dtype="float32", padded=None, **options):
        self.model = Watched(tiny_model(device, dtype), slots)
        self.rows = Rows(slots, self.model.placement.device, context, padded=padded)
        self.agents = Agents(self.model, self.rows, **options)

    def join(self, prompt=None, sampling=GREEDY, seed=0, slice_frames=1000):
        agent = self.agents.join(prompt, sampling, seed)
        while self.agents.unread(agent):
            self.agents.read(agent, slice_frames)
            self.agents.tick([agent], [None])
        return agent

    def tick(self, agents, heard):
        """Each agent's frame, hidden state and logits."""
        frames = self.agents.tick(agents, heard)
        order = range(self.rows.slots) if self.rows.padded else self.rows.chosen
        seen = [self.model.seen(order.index(agent.slot)) for agent in agents]
        return [(list(frame), *each) for frame, each in zip(frames, seen, strict=True)]

    def call(self, heard, *arguments, **options):
        agent = self.join(*arguments, **options)
        passes = [self.tick([agent], [codes])[0] for codes in heard]
        self.agents.leave(agent)
        return passes


def frames(passes):
    return [frame for frame, _, _ in passes]


def assert_same(passes, others):
    torch.testing.assert_close([p[1:] for p in passes], [p[1:] for p in others], atol=1e-4, rtol=0)
    assert frames(passes) == frames(others)


@pytest.mark.parametrize(
    ("device", "padded"),
    [("cpu", False), ("cpu", True), pytest.param("cuda", True, marks=needs_gpu)],
)
def test_amid_joins_skips_and_leaves_each_row_is_as_if_alone(device, padded):
    crowd = Stand(5, device=device, padded=padded, cache_frames=100, pin_prompt=True)
    draw, live, calls = random.Random(0), {}, []
    for tick in range(40):
        if len(live) < 5 and draw.random() < 0.4:
            sampling = draw.choice([GREEDY, MoshiSampling(text_top_k=3, audio_top_k=5)])
            opening = draw.choice([None, PROMPT]), sampling, tick
            calls.append((opening, [], []))
            live[crowd.join(*opening)] = calls[-1]
        if len(live) > 2 and draw.random() < 0.1:
            del live[agent := draw.choice(list(live)[1:])]
            crowd.agents.leave(agent)
        if active := [agent for agent in draw.sample(list(live), len(live)) if draw.random() < 0.7]:
            heard = random_codes(len(active), seed=tick)
            for agent, codes, seen in zip(active, heard, crowd.tick(active, heard), strict=True):
                live[agent][1].append(codes)
                live[agent][2].append(seen)
    assert len(calls) > 5
    assert max(len(heard) for _, heard, _ in calls) > 22
    lone = Stand(pin_prompt=True)
    for opening, heard, passes in calls:
        assert_same(passes, lone.call(heard, *opening))


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_graphs_on_cuda_follow_float32_through_every_bucket(dtype):
    stands = Stand(6, 300), Stand(6, 300, "cuda", dtype)
    rows = [[stand.join() for _ in range(6)] for stand in stands]
    draw = random.Random(0)
    for tick in range(400):
        active = [row for row in range(6) if draw.random() < 1 - row / 6]
        seen = []
        for stand, agents in zip(stands, rows, strict=True):
            for agent in agents:
                agent.hushed_frames = 1  # forced, so that rounding cannot part their tokens
            passes = stand.tick([agents[row] for row in active], random_codes(len(active), tick))
            seen.append([tensors for _, *tensors in passes])
        torch.testing.assert_close(*seen, atol=0.3, rtol=0)


@pytest.mark.parametrize("kv_in_8_bits", [False, True])
def test_recorded_graphs_give_what_the_same_steps_give_eagerly(kv_in_8_bits):
    def passes(stand):
        agents = [stand.join(PROMPT, MoshiSampling(), seed) for seed in range(3)]
        rows = [agents[: 1 + tick % 3] for tick in range(12)]  # past the wrap
        return [
            p for at, own in enumerate(rows) for p in stand.tick(own, random_codes(len(own), at))
        ]

    options = {"dtype": "bfloat16", "pin_prompt": True, "kv_in_8_bits": kv_in_8_bits}
    wanted = passes(Stand(3, padded=True, **options))
    with graphs_on_cpu() as captured:
        assert_same(passes(Stand(3, **options)), wanted)
    assert all(graph.replays for graph in captured)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_an_8_bit_ring_follows_a_full_one_past_the_wrap_and_caches_its_prompt_exactly(device):
    def passes(stand):
        (agent := stand.join(PROMPT)).hushed_frames = 100  # so that their tokens cannot part
        seen = [stand.tick([agent], [codes])[0] for codes in random_codes(12, seed=1)]
        stand.agents.leave(agent)
        return torch.stack([logits for *_, logits in seen])

    small = Stand(device=device, cache_frames=100, pin_prompt=True, kv_in_8_bits=True)
    ours, wanted = passes(small), passes(Stand(pin_prompt=True))
    assert 1e-4 < (ours - wanted).norm() / wanted.norm() < 0.01
    assert torch.equal(passes(small), ours)


def test_a_seed_gives_the_same_call_however_its_prompt_was_read():
    stand, heard = Stand(cache_frames=0), random_codes(6, seed=1)
    whole = stand.call(heard, PROMPT, MoshiSampling(), seed=5)
    assert_same(whole, stand.call(heard, PROMPT, MoshiSampling(), seed=5, slice_frames=0))
    assert frames(whole) != frames(stand.call(heard, PROMPT, MoshiSampling(), seed=6))


def test_a_cached_prompt_leaves_one_pass_to_run_and_changes_nothing():
    stand, heard = Stand(2, cache_frames=100), random_codes(4, seed=1)
    first = stand.call(heard, PROMPT)
    again = PersonaPrompt(from_codes(random_codes(3, seed=0)), [7, 8])
    assert stand.agents.unread(stand.agents.join(again, GREEDY, 0)) == 1
    assert_same(first, stand.call(heard, again))
    other = PersonaPrompt(from_codes(random_codes(3, seed=0)), [7, 9])
    assert stand.agents.unread(stand.agents.join(other, GREEDY, 0)) == len(other)


@pytest.mark.parametrize("pinned", [False, True])
def test_only_a_pinned_prompt_still_counts_long_after_the_ring_has_wrapped(pinned):
    stand, last = Stand(pin_prompt=pinned), []
    for role in [7, 8], [30, 31]:
        agent = stand.join(PersonaPrompt(from_codes([]), role))
        agent.hushed_frames = 100  # so that nothing but the prompt differs
        passes = [stand.tick([agent], [SILENCE])[0] for _ in range(46)]
        stand.agents.leave(agent)
        last.append(passes[-1][1])
    assert torch.allclose(*last, atol=1e-4) != pinned


def test_a_pinned_prompt_stays_at_a_distance_that_the_model_knows():
    stand = Stand(pin_prompt=True)
    agent = stand.join(PROMPT)
    agent.hushed_frames = 100
    passes = [stand.tick([agent], [SILENCE])[0] for _ in range(56)]
    # With the same input for ever, only the prompt drifting away could change anything.
    torch.testing.assert_close(passes[-1][1], passes[-10][1], atol=1e-4, rtol=0)


def test_a_hushed_agent_hears_itself_fall_silent_and_then_goes_on():
    stand, heard = Stand(), random_codes(8, seed=1)
    free, agent = stand.call(heard), stand.join()
    passes = []
    for index, codes in enumerate(heard):
        agent.hushed_frames += 3 * (index == 2)
        passes += stand.tick([agent], [codes])
    quiet = [frame == [PADDING, *SILENCE] for frame in frames(passes)]
    assert quiet == [True, False, True, True, True, False, False, False]
    assert not torch.allclose(passes[3][1], free[3][1], atol=1e-2)
