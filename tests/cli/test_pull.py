"""`duplex pull`, from a stand-in for the hub that holds tiny models with random weights."""

import gzip
import json
import os
import shutil
import subprocess
from pathlib import Path
from unittest.mock import patch

import onnx
import pytest
import tokenizers
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from typer.testing import CliRunner

from duplex import StageError, load_config
from duplex.cli import app
from duplex.cli.pull import check_file
from duplex.config.kinds import find_kind
from duplex_stages.asr.whisper.config import WhisperConfig
from duplex_stages.asr.whisper.engines import sources as whisper_sources
from duplex_stages.codecs.mimi import weights as mimi_weights
from duplex_stages.hub import ModelFiles
from duplex_stages.llm.vllm import stage as vllm_llm
from tests.stages.personaplex.tiny import write_model
from tests.support.serving import SCRIPTED
from tests.support.stand_in_hub import standing_in

VOICE = {
    "num_symbols": 1,
    "num_speakers": 1,
    "audio": {"sample_rate": 22050},
    "espeak": {"voice": "en"},
    "phoneme_id_map": {},
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("duplex.cli.pull.configure_logs", lambda: None)
    with standing_in(tmp_path, monkeypatch) as hub:
        hub.is_mirror = True
        yield hub


def pull(config, keys):
    assignments = [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]
    return CliRunner().invoke(app, ["pull", "--config", config, *assignments])


def pull_voices(*speakers, model="org/voices"):
    voices = [f"en_US-{speaker}-low" for speaker in speakers]
    keys = {"stages.tts.kind": "piper", "stages.tts.model": model, "stages.tts.voices": voices}
    with patch("duplex_stages.tts.piper.graphs.conversion.convert"):  # these graphs are only text
        return pull(SCRIPTED[1], keys)


def publish_voices(hub, *speakers):
    for speaker in speakers:
        folder = hub.folder(f"org/voices/en/en_US/{speaker}/low")
        (folder / f"en_US-{speaker}-low.onnx").write_text(f"the graph of {speaker}")
        (folder / f"en_US-{speaker}-low.onnx.json").write_text(json.dumps(VOICE))


def assert_starts_offline(hub, config, keys):
    """Pull, and then build every stage, the ones on a GPU on the CPU."""
    result = pull(config, keys)
    assert result.exit_code == 0, result.output
    requests = hub.requests
    stages = load_config(config, keys).stages
    for name in stages:
        on_cpu = {f"stages.{name}.device": "cpu"} if hasattr(stages[name], "device") else {}
        stage = load_config(config, keys | on_cpu).stages[name]
        find_kind(stage.kind)(stage)
    assert hub.requests == requests > 0


def test_every_voice_is_pulled_and_a_second_run_needs_no_network(hub):
    publish_voices(hub, "ann", "bob", "cy")
    first = pull_voices("ann", "bob")
    assert f"in {Path(constants.HF_HUB_CACHE).parent}" in first.stdout
    assert "(6 of 6 files new)" in first.stdout
    assert "llm: nothing to pull" in first.stdout
    requests = hub.requests
    assert "(0 of 6 files new)" in pull_voices("ann", "bob").stdout
    assert hub.requests == requests


def test_a_voice_from_a_later_revision_does_not_leave_the_earlier_ones_behind(hub):
    publish_voices(hub, "ann", "bob")
    pull_voices("ann")
    hub.revision = "b" * 40
    pull_voices("ann", "bob")
    requests = hub.requests
    assert pull_voices("ann", "bob").exit_code == 0
    assert hub.requests == requests


@pytest.mark.parametrize(
    ("model", "is_offline", "advice"),
    [
        ("org/gated", False, '"org/gated" is gated: accept its terms'),
        ("org/unknown", False, '"org/unknown" is neither a folder nor a model'),
        ("org/voices", False, '"org/voices" has no voice "en_US-bob-low"'),
        ("org/voices", True, "check the name, the network"),
    ],
)
def test_a_failure_is_one_line_that_names_the_stage(hub, monkeypatch, model, is_offline, advice):
    publish_voices(hub, "ann")
    hub.is_mirror = False
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    result = pull_voices("ann", "bob", model=model)
    [line] = result.stderr.splitlines()
    assert (result.exit_code, line[:18], advice in line) == (1, "duplex: stage tts:", True)


@pytest.mark.parametrize("file", ["en_US-bob-low.onnx", "en_US-bob-low.onnx.json"])
def test_a_voice_that_a_mirror_withholds_is_not_said_to_be_missing(hub, file):
    publish_voices(hub, "ann", "bob")
    (hub.folder("org/voices/en/en_US/bob/low") / file).unlink()
    [line] = pull_voices("ann", "bob").stderr.splitlines()
    assert f'{file} of "org/voices": the hub answered 404' in line
    publish_voices(hub, "bob")
    assert pull_voices("ann", "bob").exit_code == 0


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], bytes.upper])
def test_a_damaged_download_is_named_with_a_remedy_that_works(hub, damage):
    publish_voices(hub, "ann")
    pull_voices("ann")
    [voice] = Path(constants.HF_HUB_CACHE).rglob("*.onnx")
    voice.write_bytes(damage(voice.read_bytes()))
    result = pull_voices("ann")
    assert (result.exit_code, f"{voice.name} is damaged" in result.stderr) == (1, True)
    assert f"delete {voice.resolve()} and pull again" in result.stderr
    voice.resolve().unlink()
    assert pull_voices("ann").exit_code == 0


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("name", ["a.onnx", "a.json", "a.safetensors", "a.pt", "a.tgz"])
def test_a_file_with_no_checksum_is_checked_by_its_format(tmp_path, name, share):
    path, tensors = tmp_path / name, {"weight": torch.rand(99)}
    graph = onnx.helper.make_graph([onnx.helper.make_node("Abs", ["x"], ["y"])], "g", [], [])
    {
        ".onnx": lambda: onnx.save(onnx.helper.make_model(graph), path),
        ".json": lambda: path.write_text(json.dumps(VOICE)),
        ".safetensors": lambda: save_file(tensors, path),
        ".pt": lambda: torch.save(tensors, path),
        ".tgz": lambda: path.write_bytes(gzip.compress(b"voices")),
    }[path.suffix]()
    check_file(path)
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(StageError, match=f"{name} is damaged"):
        check_file(path)


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 3), Path.unlink])
@pytest.mark.parametrize("name", ["model.bin", "vocabulary.json", "checksums.json"])
def test_a_damaged_conversion_of_whisper_is_made_again(hub, monkeypatch, name, damage):
    def convert(command, **_):
        output = Path(command[command.index("--output_dir") + 1])
        for each in ("model.bin", "vocabulary.json"):
            (output / each).write_text('"converted"')
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(whisper_sources.subprocess, "run", convert)
    folder = hub.folder("org/whisper")
    for each in ("config", "generation_config", "tokenizer_config"):
        (folder / f"{each}.json").write_text('{"model_type": "whisper"}')
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "tokenizer.json"))
    save_file({"weight": torch.zeros(1)}, folder / "model.safetensors")
    keys = {
        "stages.asr.kind": "whisper",
        "stages.asr.model": "org/whisper",
        "stages.asr.device": "cuda",
    }
    assert pull(SCRIPTED[1], keys).exit_code == 0
    config = WhisperConfig(kind="whisper", model="org/whisper", device="cuda")
    path = whisper_sources.WhisperSources(config).converted / name
    whole = path.read_bytes()
    damage(path)
    assert (pull(SCRIPTED[1], keys).exit_code, path.read_bytes()) == (0, whole)
    assert "(0 of 11 files new)" in pull(SCRIPTED[1], keys).stdout


def test_personaplex_starts_with_what_was_pulled(hub):
    write_model(folder := hub.folder("nvidia/personaplex-7b-v1"))
    shape = mimi_weights.MimiShape(2, 64, 64, 1, 8, 8)
    source = mimi_weights.RandomWeights(0)
    tensors = {name: source.take(name, *size) for name, size in shape.tensors()}
    save_file(tensors, folder / mimi_weights.KYUTAI_FILE)
    sizes = {"voices": ["OWN"], "dtype": "float32", "context_frames": 8, "max_prompt_frames": 2}
    keys = {f"stages.lm.{key}": value for key, value in sizes.items()}
    for name in ("encoder", "lm", "decoder"):
        keys |= {f"stages.{name}.batch_size": 1, f"stages.{name}.threads": 1}
    assert_starts_offline(hub, "personaplex", keys)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["minicpmo", "minicpmo-turns"])
def test_minicpmo_starts_with_what_was_pulled(hub, config):
    from tests.stages.minicpmo.checkpoints import write_random
    from tests.stages.minicpmo.token2wav_files import write_token2wav

    write_random(folder := hub.folder("openbmb/MiniCPM-o-4_5"))
    write_token2wav(folder)
    keys = {"stages.code2wav.voice_s": 2, "stages.code2wav.solver_steps": 1}
    keys |= {f"stages.{name}.dtype": "float32" for name in ("thinker", "talker")}
    assert_starts_offline(hub, config, keys)


@pytest.fixture(scope="module")
def chat_files():
    """From the real hub's cache, so it has to be made before `hub`."""
    files = ModelFiles(load_config().stages["llm"].model)
    return [files.get(name) for name in ("config.json", "tokenizer.json", "tokenizer_config.json")]


def test_vllm_is_given_a_folder_with_one_form_of_the_weights(chat_files, hub, monkeypatch):
    folder = hub.folder("org/chat")
    for path in chat_files:
        shutil.copy(path, folder)
    for name in ("model.safetensors", "pytorch_model.bin", "preprocessor_config.json"):
        (folder / name).write_text(name)
    given = {}

    class Engine:
        require = staticmethod(lambda: None)

        def __init__(self, options):
            given.update(options)

    monkeypatch.setattr(vllm_llm, "Engine", Engine)
    config = vllm_llm.VllmConfig(kind="vllm", model="org/chat")
    pulled = vllm_llm.VllmStage.pull(config)
    requests = hub.requests
    vllm_llm.VllmStage(config)
    assert hub.requests == requests
    assert {*Path(given["model"]).iterdir()} == {*pulled}
    left_out = {path.name for path in folder.iterdir()} - {path.name for path in pulled}
    assert left_out == {"pytorch_model.bin"}
