"""The three stages together, on the dummy's random weights."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from duplex.stage.contract import StageError
from duplex.stage.payloads import Message, Prompt, Sampling, Say, Speech, Voice
from duplex_stages.nn.layers.linear import Placement
from duplex_stages.qwen_omni import checkpoint
from duplex_stages.qwen_omni.payloads import TalkerText
from duplex_stages.qwen_omni.talker.stage import TalkerStage
from duplex_stages.qwen_speech.config import FrameBudget
from tests.stages.qwen_omni import rig
from tests.stages.qwen_omni.rig import clip, picture
from tests.support.graphs import CUDA, graphs_on_cpu, strict_meta_device

GREEDY = Sampling(text_temperature=0, audio_temperature=0)
SEEDED = Sampling(text_temperature=0, seed=1)
SHORT = {"budget": FrameBudget(frames_per_token=1, spare_frames=3), "context_tokens": 128}
UNPACKED = SHORT | {"quantization": "none"}  # as on a GPU
SMALL = {"context_tokens": 512, "cache_tokens": 1024}


def prompt(seed=0, voice=None, sampling=GREEDY):
    turn = Message.of("user", [picture(96, 64, seed), clip(0.7, seed)])
    return Prompt([turn], Voice(voice), max_tokens=4, sampling=sampling)


@pytest.fixture(scope="module")
def small():
    return rig.load_all(thinker=SMALL, talker=UNPACKED, batch_size=2)


def together(stages):
    calls = rig.finish(*(rig.Call(stages, prompt(at), session=at) for at in range(2)))
    return [*calls, rig.answer(stages, prompt(2))]


def assert_alike(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert one.codes == other.codes != []
        np.testing.assert_allclose(one.sound, other.sound, atol=2e-4)


def test_the_first_sound_leaves_with_the_first_token_and_no_sample_is_lost_at_a_join(small):
    call = rig.Call(small, prompt())
    rig.step([call])
    assert len(call.of(TalkerText)) == len(call.of(Speech)) == 1
    rig.finish(call)
    assert len(call.sound) == 1920 * len(call.codes) - 555


def test_the_talker_waits_for_its_next_token_and_says_the_same_however_late_that_is(small):
    late = rig.Call(small, prompt(sampling=SEEDED))
    for written in (1, 2, 3):
        rig.step([late], only=0)
        while rig.step([late], only=1):
            pass
        assert len(late.codes) == written
    early = rig.Call(small, prompt(sampling=SEEDED))
    while rig.step([early], only=0):
        pass
    assert_alike(rig.finish(late), rig.finish(early))


def test_a_talker_that_never_stops_is_cut_off_and_its_words_are_kept(small):
    talker = small[1].talker.loop.talker
    talker._is_end, is_end = talker._is_end & False, talker._is_end
    call = rig.answer(small, prompt())
    talker._is_end = is_end
    assert (len(call.codes), call.reason) == (4 + 3, "length")
    assert "".join(w.text for w in call.words) == "".join(t.text for t in call.of(TalkerText))


def test_speech_at_twice_the_speed_takes_half_the_time(small):
    usual, quick = (rig.answer(small, Say("Hello.", Voice(speed=each))) for each in (1, 2))
    assert len(quick.sound) == pytest.approx(len(usual.sound) / 2, abs=1)


def test_each_voice_sounds_different(small):
    voices = ("ethan", "chelsie", "aiden")
    assert len({str(rig.answer(small, prompt(voice=each)).codes) for each in voices}) == 3


def test_more_replies_than_rows_take_turns_and_leave_nothing_behind(small):
    calls = [rig.Call(small, prompt(at), session=at) for at in range(5)]
    rig.step(calls)
    calls[0].cancel()
    rig.finish(*calls)
    assert_alike(calls[1:], [rig.answer(small, prompt(at)) for at in range(1, 5)])
    for stage in small:
        for session in range(5):
            stage.leave(session)
    pool = small[1].talker.loop.batcher.pool
    assert pool.free == pool.size - 1
    assert small[0].thinker.engine.pool.free >= 1024 - 3  # all sessions share a turn's header


def test_a_prompt_that_fills_the_talkers_context_fails_alone(small):
    long = Prompt([Message.of("user", [clip(10)])], Voice(), max_tokens=2)
    failed, other = rig.finish(rig.Call(small, long, session=1), rig.Call(small, prompt()))
    assert "context_tokens is 128" in failed.error
    assert other.error is None
    assert other.codes


def test_steps_with_experts_and_a_pictures_positions_replay_as_graphs(small):
    with graphs_on_cpu() as captured:
        stages = rig.load_all(thinker=SMALL, talker=UNPACKED, batch_size=2)
        calls = together(stages)
    used = [graph for graph in captured if graph.replays]
    with_experts = [g for g in used if any("grouped_mm" in op.name() for op, *_ in g.operators)]
    assert len(with_experts) >= 4  # the Thinker's and the Talker's, for one row and for two
    assert_alike(calls, together(small))


def test_no_step_mixes_the_hosts_tensors_with_the_devices():
    elsewhere = Placement(torch.device("meta"), torch.bfloat16)
    placed = patch.object(checkpoint, "place", return_value=elsewhere)
    with strict_meta_device(), graphs_on_cpu(), placed:
        call = rig.answer(rig.load_all(thinker=SMALL, talker=SHORT, batch_size=1), prompt())
    assert len(call.sound) == 1920 * len(call.codes) - 555


def test_random_weights_for_a_gpu_that_is_not_there_are_refused_by_its_name():
    with pytest.raises(StageError, match='device is "cuda:99", but torch finds'):
        rig.load(TalkerStage, device="cuda:99", random_size="full")


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_it_speaks_in_bfloat16(device):
    stages = rig.load_all(thinker=SMALL, talker=SHORT, device=device, dtype="bfloat16")
    for call in together(stages):
        assert call.error is None
        assert np.abs(call.sound).max() > 0.01


@pytest.mark.parametrize("quantization", ["fp16", "int8"])
def test_experts_packed_for_a_cpu_give_the_same_first_codes(small, quantization):
    packed = rig.load(TalkerStage, quantization=quantization, **SHORT)
    ours, theirs = (rig.answer([small[0], each], prompt()) for each in (packed, small[1]))
    assert ours.codes[:2] == theirs.codes[:2]


async def test_it_answers_as_before_after_a_sleep(stages):
    def answer():
        return [rig.answer(stages, prompt(sampling=SEEDED))]

    before = answer()
    for stage in stages:
        await stage.sleep()
        await stage.wake()
    assert_alike(answer(), before)
