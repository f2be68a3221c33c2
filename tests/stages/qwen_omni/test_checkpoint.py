"""The dummy, saved with a file for each stage. tests/parity has one that transformers saved."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from duplex import StageError
from duplex.stage.payloads import Message, Prompt, Voice
from duplex_stages.qwen_omni import dummy
from duplex_stages.qwen_omni.code2wav import Code2WavStage
from duplex_stages.qwen_omni.payloads import TalkerPrompt
from duplex_stages.qwen_omni.talker.stage import TalkerStage
from duplex_stages.qwen_omni.thinker.stage import ThinkerStage
from tests.stages.qwen_omni import rig

KINDS = {"thinker": ThinkerStage, "talker": TalkerStage, "code2wav": Code2WavStage}
FOUR_BITS = {"weights": {"type": "int", "num_bits": 4}}


def save(folder, tensors):
    homes = {name: f"{name.partition('.')[0]}.safetensors" for name in tensors}
    for home in {*homes.values()}:
        save_file(
            {name: each for name, each in tensors.items() if homes[name] == home}, folder / home
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def tensors_of(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def configure(folder, *path, **keys):
    table = config = json.loads((folder / "config.json").read_text())
    for key in path:
        table = table[key]
    table |= keys
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, tensors, take = tmp_path_factory.mktemp("omni"), {}, dummy.DummyWeights.take

    def noting(weights, name, *shape):
        return tensors.setdefault(name, take(weights, name, *shape)).clone()

    with patch.object(dummy.DummyWeights, "take", noting):
        rig.load_all()
    save(folder, tensors)
    config = dummy.config("tiny") | {"model_type": "qwen3_omni_moe"}
    (folder / "config.json").write_text(json.dumps(config))
    with dummy.chat_files() as files:
        shutil.copytree(files.folder, folder, dirs_exist_ok=True)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.mark.parametrize("name", KINDS)
def test_a_stage_needs_only_its_own_shard_and_table(folder, name):
    for other in KINDS.keys() - {name}:
        (folder / f"{other}.safetensors").unlink()
        configure(folder, **{f"{other}_config": {"accept_hidden_layer": 2, "speaker_id": {"a": 0}}})
    keys = {"voices": ("a",)} if name == "thinker" else {}
    rig.load(KINDS[name], folder, **keys)
    pulled = KINDS[name].pull(KINDS[name].Config(kind="", model=str(folder)))
    assert [path.stem for path in pulled if path.suffix == ".safetensors"] == [name]


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        ({"quant_method": "auto-round"}, "auto-round"),
        ({"quant_method": "modelopt"}, "modelopt"),
        (
            {"quant_method": "compressed-tensors", "format": "pack-quantized"}
            | {"config_groups": {"group_0": FOUR_BITS}},
            "compressed-tensors, pack-quantized",
        ),
    ],
)
def test_a_scheme_that_we_cannot_read_is_refused_by_name_in_its_own_stage(folder, scheme, named):
    scope = {"block_name_to_quantize": "thinker.model.layers"}
    configure(folder, quantization_config=scheme | scope)
    with pytest.raises(StageError, match=f'the Thinker of .* is quantized with "{named}"'):
        rig.load(ThinkerStage, folder)
    rig.load(TalkerStage, folder)
    configure(folder, "talker_config", "text_config", quantization_config=scheme)
    with pytest.raises(StageError, match=f'the Talker of .* is quantized with "{named}"'):
        rig.load(TalkerStage, folder)


def test_experts_in_fp8_are_widened_with_their_scales(folder):
    def heard():
        prompt = Prompt([Message.of("user", [rig.clip(1)])], Voice(), max_tokens=1)
        return rig.answer([rig.load(ThinkerStage, folder)], prompt).of(TalkerPrompt)[0].rows

    tensors = tensors_of(folder)
    narrow = {
        name: (each * 64).to(torch.float8_e4m3fn)
        for name, each in tensors.items()
        if name.startswith("thinker.") and ".experts." in name
    }
    save(folder, tensors | {name: each.float() / 64 for name, each in narrow.items()})
    expected = heard()
    scales = {f"{name}_scale_inv": torch.full((1, 1), 1 / 64) for name in narrow}
    save(folder, tensors | narrow | scales)
    configure(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert heard() == expected


@pytest.mark.parametrize(
    ("name", "path", "keys", "message"),
    [
        ("talker", [], {"model_type": "qwen2_5_omni"}, '"qwen2_5_omni", and is not Qwen3-Omni'),
        ("thinker", [], {"enable_audio_output": False}, "has no Talker"),
        ("code2wav", [], {"code2wav_config": None}, "has no code2wav_config"),
        ("thinker", ["talker_config"], {"accept_hidden_layer": 4}, "accept_hidden_layer is 4"),
        ("thinker", ["talker_config"], {"speaker_id": {"tina": 1}}, "but the model has tina"),
        ("talker", ["talker_config", "text_config"], {"hidden_act": "relu"}, "hidden_act"),
        ("talker", ["talker_config", "text_config"], {"num_experts": 4}, "has shape"),
        ("thinker", ["thinker_config", "audio_config"], {"encoder_layers": 1}, "lacks: .*layers.1"),
    ],
)
def test_a_checkpoint_that_we_would_misread_is_refused(folder, name, path, keys, message):
    configure(folder, *path, **keys)
    with pytest.raises(StageError, match=message):
        rig.load(KINDS[name], folder)


def test_a_thinker_that_may_not_see_leaves_the_vision_tower_unread(folder):
    save(folder, tensors_of(folder) | {"thinker.visual.pos_embed.weight": torch.zeros(1)})
    rig.load(ThinkerStage, folder, sees=False)
    with pytest.raises(StageError, match=r"visual\.pos_embed.* has shape"):
        rig.load(ThinkerStage, folder)
