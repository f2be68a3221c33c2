"""Qwen3-Omni beside transformers, on seeded random weights: this proves arithmetic, not speech."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from duplex.stage.payloads import Message, Prompt, Sampling, Usage, Voice
from duplex_stages.nn.layers.linear import Placement
from duplex_stages.nn.tensor_files import StrictWeights
from duplex_stages.qwen_omni import checkpoint, dummy
from duplex_stages.qwen_omni.code2wav import Code2WavStage
from duplex_stages.qwen_omni.payloads import TalkerPrompt, TalkerText
from duplex_stages.qwen_omni.talker.stage import TalkerStage
from duplex_stages.qwen_omni.thinker.stage import ThinkerStage
from duplex_stages.qwen_speech.config import FrameBudget
from tests.parity import qwen_omni_reference as reference
from tests.stages.qwen_omni import rig
from tests.stages.qwen_omni.rig import clip, picture

GREEDY = Sampling(text_temperature=0, audio_temperature=0)
BUDGET = FrameBudget(frames_per_token=8, spare_frames=4)
RULES = Message("system", "Be brief.")


def user(*parts):
    return Message.of("user", parts)


# transformers pads the clips of a prompt to one length, which shows in the last frames of the
# shorter. We encode each alone, so where there are two they end in silence.
FIRST, SECOND = clip(1.3, 1, quiet_end=400), clip(2.1, 2, quiet_end=400)
CASES = {
    "typed": ([RULES, user("Hello there.")], 4),
    "under a second": ([user(clip(0.537))], 4),
    "over eight seconds": ([RULES, user(clip(9.31, 3))], 12),
    "two turns": ([RULES, user(FIRST), Message("assistant", "da no"), user(SECOND, "And?")], 5),
    "pictures": (
        [
            user(picture(150, 90), FIRST),
            Message("assistant", "me"),
            user("This?", picture(300, 700, 1), picture(20, 30, 2)),
        ],
        5,
    ),
    "one token": ([user(FIRST)], 1),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("qwen-omni")


@pytest.fixture(scope="module")
def model(folder):
    return reference.write_random(folder)


@pytest.fixture(scope="module")
def stages(folder, model):
    # Steps this short cut every clip and picture into several pieces.
    thinker = {"picture_tokens": reference.PICTURE_TOKENS, "prefill_tokens": 23}
    return rig.load_all(folder, thinker, {"budget": BUDGET})


def prompt_of(case):
    messages, max_tokens = CASES[case]
    return Prompt(messages, Voice("Chelsie"), max_tokens, sampling=GREEDY)


@pytest.fixture(scope="module")
def answers(stages):
    return {case: rig.answer(stages, prompt_of(case), session=at) for at, case in enumerate(CASES)}


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
@pytest.mark.parametrize("case", CASES)
def test_greedy_text_codes_and_sound_are_those_of_transformers(folder, model, answers, case):
    (messages, max_tokens), ours = CASES[case], answers[case]
    processor, written = reference.processor_of(folder), ours.of(Usage)[-1].output_tokens
    inputs = reference.inputs_of(processor, messages)
    decode, project = model.code2wav.chunked_decode, model.talker.hidden_projection.forward
    with (
        patch.object(model.code2wav, "chunked_decode", wraps=decode) as decoding,
        patch.object(model.talker.hidden_projection, "forward", wraps=project) as projecting,
    ):
        # It does not voice the last token before its limit, nor decode the last frame.
        tokens, sound = model.generate(
            **inputs,
            speaker="chelsie",
            thinker_eos_token_id=model.config.im_end_token_id,
            thinker_min_new_tokens=1,
            thinker_max_new_tokens=max_tokens + 1,
            talker_do_sample=False,
            talker_min_new_tokens=written,
            talker_max_new_tokens=BUDGET.frames_for(written) + 1,
        )
    size = inputs["input_ids"].shape[1]
    assert ours.of(Usage)[-1].input_tokens == size
    text = processor.tokenizer.decode(tokens[0, size:-1])
    assert "".join(each.text for each in ours.of(TalkerText)) == text
    assert "".join(word.text for word in ours.words) == text
    [opening] = ours.of(TalkerPrompt)
    heard = opening.rows.tensor()[np.flatnonzero(opening.is_media)]
    theirs = projecting.call_args.args[0] if projecting.called else heard[:0]
    torch.testing.assert_close(heard, theirs, atol=5e-4, rtol=0)
    assert ours.codes == decoding.call_args.args[0][0].T.tolist()
    np.testing.assert_allclose(ours.sound, sound[0, 0], atol=2e-4)


def test_the_answers_vary_end_in_both_ways_and_outlast_the_codecs_window(answers):
    calls = answers.values()
    assert len({"".join(word.text for word in call.words) for call in calls}) == len(calls)
    assert len({tuple(frame) for call in calls for frame in call.codes}) > 100
    assert max(len(call.codes) for call in calls) > 72
    for stage in (0, 1):
        assert {call.jobs[stage].reason for call in calls} == {"complete", "length"}
    for call in calls:
        assert 0.01 < np.abs(call.sound).max() < 0.99


def test_replies_that_join_and_leave_a_batch_are_as_they_are_alone(stages, answers):
    calls = {}
    for at, case in enumerate(CASES):
        calls[case] = rig.Call(stages, prompt_of(case), session=100 + at)
        quitter = rig.Call(stages, prompt_of("pictures"), session=200 + at)
        for _ in range(2 + 2 * at):
            rig.step([quitter, *calls.values()])
        quitter.cancel()
    rig.finish(*calls.values())
    for case, call in calls.items():
        assert call.codes == answers[case].codes
        np.testing.assert_allclose(call.sound, answers[case].sound, atol=2e-4)


@pytest.mark.parametrize("case", ["two turns", "pictures"])
def test_a_turn_that_follows_a_cached_one_is_as_if_it_were_read_whole(stages, answers, case):
    messages, _ = CASES[case]
    rig.answer(stages, Prompt(messages[:-2], Voice(), 2), session=300)
    again = rig.answer(stages, prompt_of(case), session=300)
    assert again.of(Usage)[-1].cached_tokens > 30
    assert again.codes == answers[case].codes


class Shapes(StrictWeights):
    def __init__(self, shapes):
        super().__init__("the full model", dict(shapes))
        self._shapes = shapes

    def _read(self, name):
        return torch.empty(self._shapes[name], device="meta")

    def finish(self, ignoring=()):
        super().finish()
        raise LoadedError


class LoadedError(Exception):
    """It stops a stage that has taken all its tensors, before it tries to run them."""


@pytest.fixture(scope="module")
def full_shapes():
    config = reference.reference_config(dummy.config("full"))
    with torch.device("meta"):
        full = transformers.Qwen3OmniMoeForConditionalGeneration(config)
    published = revert_weight_conversion(full, full.state_dict())
    return {name: tuple(tensor.shape) for name, tensor in published.items()}


@pytest.mark.parametrize(
    ("kind", "prefix"),
    [(ThinkerStage, "thinker."), (TalkerStage, "talker."), (Code2WavStage, "code2wav.")],
)
def test_at_full_size_each_stage_takes_exactly_its_own_tensors(full_shapes, kind, prefix):
    assert sum(map(np.prod, full_shapes.values())) == 35_259_818_545  # as in the published files
    own = {name: shape for name, shape in full_shapes.items() if name.startswith(prefix)}
    meta = Placement(torch.device("meta"), torch.bfloat16)
    keys = {"random_size": "full", "dtype": "bfloat16"}
    with (
        patch.object(dummy, "DummyWeights", return_value=Shapes(own)),
        patch.object(checkpoint, "place", return_value=meta),
        pytest.raises(LoadedError),
    ):
        rig.load(kind, **keys)
    keys |= {"cache_tokens": 512, "context_tokens": 512} if kind is ThinkerStage else {}
    estimate = kind.Config(kind="", **keys).footprint().weights_bytes
    assert estimate == pytest.approx(2 * sum(map(np.prod, own.values())), rel=0.002)


def test_transformers_has_written_the_published_names(folder, model):
    names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    for published in (
        "thinker.model.layers.0.mlp.experts.7.gate_proj.weight",
        "thinker.audio_tower.conv2d1.weight",
        "thinker.visual.merger_list.0.ln_q.weight",
    ):
        assert published in names
