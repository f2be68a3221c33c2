"""Each GPU stage runs its jobs as graphs, on a second device that has shapes and no data."""

import pytest
import torch

from duplex.check.trials.rows import run_rows
from duplex.check.trials.samples import from_session
from duplex_stages.minicpmo.code2wav.stage import Code2WavStage
from duplex_stages.minicpmo.talker.sampler import Draw
from duplex_stages.minicpmo.talker.stage import TalkerStage
from duplex_stages.minicpmo.thinker.stage import ThinkerStage
from duplex_stages.nn import weights
from duplex_stages.personaplex.decoder_stage import MimiDecoderStage
from duplex_stages.personaplex.encoder_stage import MimiEncoderStage
from duplex_stages.personaplex.lm.stage import MoshiStage
from tests.support.graphs import graphs_on_cpu, strict_meta_device

pytestmark = pytest.mark.slow
HALF = {"dtype": "bfloat16"}
MOSHI = HALF | {"context_frames": 256, "max_prompt_frames": 128, "pin_prompt": True}
STAGES = {
    "mimi-encoder": (MimiEncoderStage, {}),
    "moshi": (MoshiStage, MOSHI),
    "moshi-int8": (MoshiStage, MOSHI | {"kv_quantization": "int8"}),
    "mimi-decoder": (MimiDecoderStage, {}),
    "thinker": (ThinkerStage, HALF | {"context_tokens": 256, "opening_units": 0}),
    "talker": (TalkerStage, HALF | {"context_tokens": 128}),
    "code2wav": (Code2WavStage, {"voice_s": 2, "solver_steps": 2}),
}


@pytest.fixture
def device(monkeypatch):
    """Gives the graphs that are captured, and the operators that have waited for the device."""
    # A meta device has no generator.
    monkeypatch.setattr(weights.RandomWeights, "__init__", lambda self, seed, device="cpu": None)
    monkeypatch.setattr(weights.RandomWeights, "take", lambda self, name, *size: torch.ones(size))
    with graphs_on_cpu() as captured, strict_meta_device() as waits:
        yield captured, waits


def load(name):
    kind, keys = STAGES[name]
    config = kind.Config(kind=name, random_weights_seed=0, device="meta", batch_size=1, **keys)
    return kind(config), config


@pytest.mark.parametrize("name", STAGES)
async def test_a_stage_replays_graphs_and_leaves_no_tensor_on_the_wrong_device(device, name):
    (captured, _), (stage, config) = device, load(name)
    sample = stage.sample(config, 0) or from_session(type(stage), "Be brief.", 0)
    before = sum(graph.replays for graph in captured)
    (outputs,), _ = await run_rows(stage, {0: sample._replace(payloads=sample.payloads[:1])}, 60)
    assert outputs
    assert sum(graph.replays for graph in captured) > before


def test_a_chunk_of_code2wav_waits_for_the_device_only_to_read_its_sound(device):
    (_, waits), (stage, _) = device, load("code2wav")
    voice = stage._voices.take(stage._default_clip).stream
    _, streams = stage._vocoder([voice], [[1] * 13], [(1,)], [False])
    waits.clear()
    stage._vocoder(streams, [[1] * 9], [(2,)], [True])
    assert waits == ["read"]


def test_a_step_of_the_talker_waits_for_the_device_only_to_read_its_codes(device):
    (_, waits), (stage, _) = device, load("talker")
    row, fed = stage.batch.batcher.pool.new_row(), stage.batch.talker.embed([7])
    waits.clear()
    (hidden,) = stage.batch.batcher.step([row], [fed])
    stage.batch.sampler([hidden[-1]], [Draw(0.8, 25, 0.5, False, [7])])
    assert waits == ["read"]
