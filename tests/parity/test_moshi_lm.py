"""Our language model against `moshi`'s, in float32, from one file through both loaders."""

import dataclasses
import gc
import os
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from moshi.models import LMGen, LMModel, loaders
from safetensors.torch import load_file, save_file

from duplex.stage.contract import StageError
from duplex_stages.hub import ModelFiles
from duplex_stages.nn import tensor_files
from duplex_stages.nn.layers.linear import Placement, place
from duplex_stages.nn.streaming.rows import Rows
from duplex_stages.nn.weights import Checkpoint, RandomWeights
from duplex_stages.personaplex.lm.agents import Agents
from duplex_stages.personaplex.lm.model import LanguageModel, MoshiShape
from duplex_stages.personaplex.lm.prompt import PersonaPrompt, from_codes, load_presets
from duplex_stages.personaplex.payloads import PADDING, SILENCE, SINE
from tests.parity.moshi_reference import filled, published, unfilled
from tests.stages.personaplex.tiny import GREEDY, Watched, random_codes, write_voices

SMALL = MoshiShape(256, 192, 2, 64, 128, 96, 2)
CONTEXT = 28
VOICE, ROLE = random_codes(7, seed=1), [9, 41, 17, 5]
FORCED = [(PADDING, *codes) for codes in VOICE] + [
    (text, *SILENCE) for text in [PADDING] * 6 + ROLE + [PADDING] * 6
]
HEARD = random_codes(34, seed=2)


def write_checkpoint(folder, steps=8):
    layout = published(unfilled(dataclasses.replace(SMALL, depformer_steps=steps)))
    tensors = {name: RandomWeights(0).take(name, *like.shape) for name, like in layout.items()}
    for name in tensors:
        if "emb." in name:  # or the tokens would hardly matter, and the codes hardly vary
            tensors[name] *= 8
    save_file(
        {name: each.bfloat16() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    return ModelFiles(str(folder))


def our_model(files, placement):
    return LanguageModel.of_checkpoint(Checkpoint(files), placement)


def their_model(files, device="cpu"):
    shape = dataclasses.replace(MoshiShape.read(Checkpoint(files)), depformer_steps=8)
    tensors = load_file(files.get("model.safetensors"))
    return filled(shape, {n: t.to(device, torch.float32) for n, t in tensors.items()}, CONTEXT)


@torch.no_grad()
def theirs(model, forced):
    """The frames, hidden states and logits of the free passes, after stepping through `forced`."""
    logits, passes = [], []
    for head in (model.text_linear, *model.linears):
        head.register_forward_hook(lambda _, __, out: logits.append(out.flatten().cpu()))

    def force_text(text):
        if len(passes) + 1 < len(forced):
            text.fill_(forced[len(passes) + 1][0])

    def force_audio(codes):
        if len(passes) + 1 < len(forced):
            codes[0, 0] = forced[len(passes) + 1][1]
        if len(passes) < len(forced):
            codes[0, 1:] = torch.tensor(forced[len(passes)][2:])

    hooks = {"on_text_hook": force_text, "on_audio_hook": force_audio}
    generator = LMGen(model, use_sampling=False, support_out_of_sync=True, **hooks)
    with generator.streaming(1):
        for codes in [SINE] * len(forced) + HEARD:
            frame, hidden = generator._step(torch.tensor(codes, device=model.device)[None, :, None])
            passes.append((frame.flatten().tolist(), hidden.flatten().cpu(), torch.cat(logits)))
            logits.clear()
    return passes[len(forced) :]


def ours(files, prompt, device="cpu", slice_frames=1000):
    model = Watched(our_model(files, place(device, "float32", blocked=True)), slots=1)
    agents = Agents(model, Rows(1, model.placement.device, CONTEXT))
    agent = agents.join(prompt, GREEDY, seed=0)
    while agents.unread(agent):
        agents.read(agent, slice_frames)
        agents.tick([agent], [None])
    return [(list(agents.tick([agent], [codes])[0]), *model.seen(0)) for codes in HEARD]


def assert_same(got, wanted, tolerance=1e-4, distinct_codes=10):
    assert len(got) > CONTEXT
    assert len({frame[3] for frame, _, _ in wanted}) >= distinct_codes
    for (frame, *tensors), (their_frame, *their_tensors) in zip(got, wanted, strict=True):
        torch.testing.assert_close(tensors, their_tensors, atol=tolerance, rtol=tolerance)
        assert frame == (their_frame if min(their_frame) >= 0 else [PADDING, *SILENCE])


@pytest.mark.parametrize("steps", [pytest.param(8, marks=pytest.mark.slow), 16])
def test_hidden_states_logits_and_greedy_tokens_match_past_the_ring_wrap(tmp_path, steps):
    files = write_checkpoint(tmp_path, steps)
    assert_same(ours(files, None), theirs(their_model(files), []))


@pytest.mark.slow
def test_a_prompt_read_in_slices_matches_one_forced_a_frame_at_a_time(tmp_path):
    files, prompt = write_checkpoint(tmp_path), PersonaPrompt(from_codes(VOICE), ROLE)
    assert_same(ours(files, prompt, slice_frames=8), theirs(their_model(files), FORCED))


def test_a_preset_matches_the_voice_that_it_was_saved_from(tmp_path):
    model = their_model(files := write_checkpoint(tmp_path))
    inputs = []
    model.transformer.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    wanted = theirs(model, FORCED)
    # NVIDIA saves one pass fewer than the voice has frames, and what the next two will read.
    count, cache = len(VOICE) - 1, torch.full((1, 17, 4), -2)
    cache[0, :, count % 4] = torch.tensor([PADDING, VOICE[-1][0], *VOICE[-2][1:], *SINE])
    cache[0, :, (count + 1) % 4] = torch.tensor([-2, -2, *VOICE[-1][1:], -2, *SINE[1:]])
    write_voices(tmp_path, NATF0={"embeddings": torch.stack(inputs[:count]), "cache": cache})
    prompt = PersonaPrompt(load_presets(files, ["NATF0"], SMALL)["NATF0"], ROLE, "NATF0")
    assert_same(ours(files, prompt, slice_frames=4), wanted)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "count"), [(8, 355), (16, 475)])
def test_names_and_shapes_at_full_size_are_the_references(tmp_path, monkeypatch, steps, count):
    layout = published(LMModel(device="meta", **loaders._lm_kwargs | {"dep_q": steps}))
    file = MagicMock(
        keys=layout.keys,
        get_tensor=layout.get,
        get_slice=lambda name: SimpleNamespace(get_shape=layout[name].size),
    )
    file.__enter__.return_value = file
    monkeypatch.setattr(tensor_files, "safe_open", lambda *_, **__: file)
    (tmp_path / "model.safetensors").touch()
    nowhere = Placement(torch.device("meta"), torch.bfloat16)
    assert len(layout) == count
    assert our_model(ModelFiles(str(tmp_path)), nowhere).shape == MoshiShape(depformer_steps=steps)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"out_norm.alpha": None}, "lacks the tensor out_norm.alpha"),
        ({"extra_heads.0.weight": torch.zeros(1)}, "extra_heads.0.weight"),
        ({"emb.3.weight": torch.zeros(5, 256)}, r"emb.3.weight .* shape \(5, 256\)"),
        ({"linears.7.weight": None}, "has 7 steps"),
    ],
)
def test_a_file_that_is_not_quite_the_model_is_refused(tmp_path, changes, complaint):
    files = write_checkpoint(tmp_path)
    tensors = load_file(path := files.get("model.safetensors")) | changes
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, path)
    with pytest.raises(StageError, match=complaint):
        our_model(files, place("cpu", "float32"))


@pytest.mark.slow
@pytest.mark.skipif("DUPLEX_WEIGHTS" not in os.environ, reason="DUPLEX_WEIGHTS names no model")
def test_real_weights_match_through_a_prompt_and_past_the_ring_wrap():
    files = ModelFiles(os.environ["DUPLEX_WEIGHTS"])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    wanted = theirs(their_model(files, device), FORCED)
    gc.collect()  # one model at a time: each takes 31 GB
    got = ours(files, PersonaPrompt(from_codes(VOICE), ROLE), device)
    assert_same(got, wanted, tolerance=5e-3, distinct_codes=1)  # it may well keep silent
