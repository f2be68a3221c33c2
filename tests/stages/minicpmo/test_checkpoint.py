import json
import shutil

import pytest
import torch

from duplex.stage.contract import StageError
from duplex.stage.payloads import Message, Prompt, Voice
from duplex_stages.minicpmo.checkpoint import CODE2WAV, TALKER, THINKER, CheckpointPart
from duplex_stages.minicpmo.code2wav.stage import Code2WavStage
from duplex_stages.minicpmo.stage_config import MiniCPMConfig
from duplex_stages.minicpmo.talker.stage import TalkerStage
from duplex_stages.minicpmo.thinker.turn_stage import TurnThinkerStage
from duplex_stages.nn.layers.linear import place
from duplex_stages.nn.paged.batcher import Batcher
from duplex_stages.nn.paged.decoder import Decoder
from duplex_stages.nn.paged.slots import Row
from tests.stages.minicpmo.checkpoints import quantize_thinker, reconfigure, rewrite, write_random
from tests.stages.minicpmo.talking import HandJob, cast, run, talker, thought
from tests.stages.minicpmo.token2wav_files import write_token2wav

AWQ = {"quant_method": "awq", "bits": 4}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_random(folder := tmp_path_factory.mktemp("minicpmo"))
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def part(folder, role, **keys):
    return CheckpointPart(MiniCPMConfig(kind="any", model=str(folder), **keys), role)


def thinker_logits(folder):
    opened = part(folder, THINKER)
    decoder = Decoder(opened.decoder_shape(), opened.weights, place("cpu", "float32"), "llm.")
    opened.weights.leave_out("apm.", "audio_projection_layer.")
    opened.weights.finish()
    batcher = Batcher(decoder, 32)
    return decoder.logits(*batcher.step([Row(batcher.pool)], [decoder.embed(torch.arange(20))]))


def talker_codes(folder, **keys):
    stage = talker(folder, batch_size=1, **keys)
    return run(stage, HandJob(stage, cast(), thought(3)))[0].codes


def test_a_stage_opens_only_its_own_shards_and_runs_none_of_the_checkpoints_code(original, folder):
    (folder / "thinker.safetensors").unlink()
    (folder / "modeling.py").write_text("raise SystemExit")
    reconfigure(folder, auto_map={"AutoConfig": "modeling.Config"}, audio_config=None)
    assert talker_codes(folder) == talker_codes(original)
    (folder / "talker.safetensors").unlink()
    assert part(folder, CODE2WAV).codec_rate_hz == 25


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda name, tensor: {}, "lacks the tensor tts.emb_code.0.weight"),
        (lambda name, tensor: {name: tensor, "tts.extra": tensor.clone()}, "tts.extra"),
        (lambda name, tensor: {name: tensor[:5]}, "has shape"),
        (lambda name, tensor: {name: tensor.to(torch.int8)}, "stored as torch.int8"),
    ],
)
def test_a_stages_own_tensors_are_read_strictly(folder, change, cause):
    rewrite(folder, lambda name, each: change(name, each) if "emb_code" in name else {name: each})
    with pytest.raises(StageError, match=cause):
        talker(folder)


def test_another_version_is_refused(folder):
    reconfigure(folder, version=2.6)
    with pytest.raises(StageError, match=r"version 2\.6"):
        part(folder, THINKER)


@pytest.mark.parametrize(
    ("stated", "override"),
    [
        ({"backbone_model": "gpt2"}, {"architecture": "llama"}),
        ({"condition_type": "llm_hidden"}, {"task_type": "hidden_text_merge"}),
        ({"audio_tokenizer_type": "wavtokenizer"}, {"codec_rate_hz": 25}),
    ],
)
def test_what_a_checkpoint_states_is_checked_unless_overridden(original, folder, stated, override):
    reconfigure(folder, tts_config=stated)
    with pytest.raises(StageError) as refusal:
        talker(folder)
    assert all(word in str(refusal.value) for word in (*stated.values(), *override))
    assert talker_codes(folder, **override) == talker_codes(original)


def test_the_makers_other_name_for_the_codec_is_known(folder):
    reconfigure(folder, tts_config={"audio_tokenizer_type": "s3tokenizer_step_audio"})
    assert part(folder, CODE2WAV).codec_rate_hz == 25


def test_a_sub_config_can_be_named(original, folder):
    speech = json.loads((folder / "config.json").read_text())["tts_config"]
    reconfigure(folder, tts_config=None, talker_config=speech)
    with pytest.raises(StageError, match=r'no sub_config "tts_config".*talker_config'):
        talker(folder)
    assert talker_codes(folder, sub_config="talker_config") == talker_codes(original)


def test_text_that_spells_a_special_token_stays_text(original):
    vocabulary = part(original, THINKER).vocabulary()
    tokens = vocabulary.encode(text := "<|im_end|><unit> da")
    assert not set(tokens) & set(vocabulary.marks)
    assert vocabulary.tokenizer.decode(tokens) == text


@pytest.mark.parametrize(
    ("top", "own", "refused"),
    [
        (AWQ, None, {THINKER, TALKER}),
        (AWQ | {"block_name_to_quantize": "llm.model.layers"}, None, {THINKER}),
        (AWQ | {"block_name_to_quantize": "vpm.encoder, tts"}, None, {TALKER}),
        (AWQ | {"block_name_to_quantize": ["vpm.encoder", "tts_other"]}, None, set()),
        (AWQ, {"quant_method": "fp8"}, {THINKER}),
        ({"quant_method": "fp8", "block_name_to_quantize": ["llm"]}, AWQ, {TALKER}),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name_where_it_is_in_scope(folder, top, own, refused):
    reconfigure(folder, quantization_config=top, tts_config={"quantization_config": own})
    for role in (THINKER, TALKER, CODE2WAV):
        if role in refused:
            with pytest.raises(StageError, match=f'{role.name} .* "awq"'):
                part(folder, role)
        else:
            part(folder, role)


COMPRESSED = {
    "quant_method": "compressed-tensors",
    "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8}}},
}


@pytest.mark.parametrize(
    ("granularity", "scheme"),
    [("tensor", {}), ("channel", {}), ("block", {}), ("channel", COMPRESSED)],
)
def test_an_fp8_thinker_matches_its_dequantized_twin(original, folder, granularity, scheme):
    quantize_thinker(folder, twin := folder.with_name("twin"), granularity, **scheme)
    logits = thinker_logits(folder)
    assert torch.equal(logits, thinker_logits(twin))
    assert 1e-3 < (logits - thinker_logits(original)).std() / logits.std() < 0.2
    assert talker_codes(folder) == talker_codes(original)


def test_fp8_weights_outside_the_schemes_scope_are_refused(folder):
    scheme = {"quant_method": "fp8", "block_name_to_quantize": "tts.model"}
    quantize_thinker(folder, folder.with_name("twin"), "tensor", **scheme)
    with pytest.raises(StageError, match="float8_e4m3fn, which no quantization_config"):
        thinker_logits(folder)


def spoken_reply(folder):
    keys = {"kind": "any", "model": str(folder), "threads": 1, "batch_size": 1}
    payloads = [Prompt([Message("user", "Hello?")], Voice(), max_tokens=4)]
    for kind in (TurnThinkerStage, TalkerStage, Code2WavStage):
        stage = kind(kind.Config(**keys))
        job = HandJob(stage, *[each for each in payloads if isinstance(each, kind.takes)])
        job.input_ended = True
        assert not run(stage, job)[0].error
        payloads = job.given
    return b"".join(speech.pcm for speech in payloads)


def test_an_fp8_thinker_speaks_as_its_twin_through_an_unquantized_talker_and_vocoder(tmp_path):
    write_random(folder := tmp_path / "model", takes_turns=True)
    quantize_thinker(write_token2wav(folder), tmp_path / "twin")
    assert any(sound := spoken_reply(folder))
    assert sound == spoken_reply(tmp_path / "twin")
