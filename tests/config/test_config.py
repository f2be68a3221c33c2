import subprocess
import sys

import pytest

from duplex import ConfigError, load_config
from duplex.config.loading import parse_override
from tests.support.serving import ROOT

EDGES = load_config().pipeline.edges


def test_checking_a_config_imports_no_model_library():
    check = (
        "import sys, duplex; duplex.load_config();"
        "print({'torch', 'onnxruntime', 'ctranslate2', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


def test_a_config_extends_a_file_beside_it_which_extends_a_bundled_one(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "cpu"\n[stages.llm.sampling]\ntop_k = 5')
    (tmp_path / "mine.toml").write_text('extends = "base.toml"\nstages.llm.threads = 1')
    llm = load_config(tmp_path / "mine.toml", {"stages.llm.sampling.top_p": 0.5}).stages["llm"]
    assert (llm.threads, llm.sampling.top_k, llm.sampling.top_p) == (1, 5, 0.5)
    assert llm.sampling.temperature == load_config().stages["llm"].sampling.temperature


def test_a_stage_of_another_kind_inherits_no_keys_and_a_remote_one_ends_speculation():
    remote = {"kind": "openai-chat", "url": "http://127.0.0.1:1/v1", "model": "m"}
    config = load_config("cpu", {f"stages.llm.{key}": value for key, value in remote.items()})
    assert config.stages["llm"].sampling.temperature is None
    assert (load_config().turns.speculate, config.turns.speculate) == (True, False)


@pytest.mark.parametrize(
    ("overrides", "glance_ms"),
    [
        ({}, 160),
        ({"turns.glance_ms": 256}, 256),
        ({"stages.asr.model": "openai/whisper-tiny"}, 256),
        ({"stages.asr.device": "cuda"}, 256),
    ],
)
def test_only_a_recogniser_that_was_measured_with_it_gets_an_early_probe(overrides, glance_ms):
    assert load_config("cpu", overrides).turns.glance_ms == glance_ms


@pytest.mark.parametrize(
    ("free", "speculate", "partials"),
    [({"llm"}, False, False), ({"asr"}, False, True), ({"llm", "asr"}, True, True)],
)
def test_work_that_may_be_thrown_away_goes_to_endpoints_that_are_free(free, speculate, partials):
    stages = {
        f"stages.{name}": {
            "kind": kind,
            "url": "http://127.0.0.1:1",
            "model": "m",
            "free": name in free,
        }
        for name, kind in (("llm", "openai-chat"), ("asr", "openai-transcription"))
    }
    turns = load_config("cpu", stages).turns
    assert (turns.speculate, turns.partials) == (speculate, partials)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tmp_path, encoding):
    text = 'extends = "cpu"\r\n[session]\r\ninstructions = "Café"\r\n'
    (tmp_path / "c.toml").write_bytes(text.encode(encoding))
    assert load_config(tmp_path / "c.toml").session.instructions == "Café"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("sever.port", 1, 'sever: unknown key; did you mean "server"'),
        ("zzz", 1, "zzz: unknown key; choose from agents, http, "),
        ("abilities.sees", True, "abilities: unknown key; choose from agents, "),
        ("stages.llm.thread", 1, 'stages.llm.thread: unknown key; did you mean "threads"'),
        ("stages.llm.sampling.temp", 1, 'sampling.temp: unknown key; did you mean "temperature"'),
        ("stages.vad.dtype", "float32", "stages.vad.dtype: unknown key"),
        ("stages.lm.threads", 1, 'stages.lm: .*did you mean "llm"'),
        ("stages.llm.threads", "two", "stages.llm.threads: expected int, got str"),
        ("stages.llm.threads", 0, "stages.llm.threads: expected int >= 1"),
        ("stages.llm.quantization", "fp6", 'stages.llm.quantization: .*did you mean "fp16"'),
        ("stages.llm.device", "gpu", "stages.llm.device: .*cuda"),
        ("stages.llm.context_tokens", 100, "stages.llm: context_tokens must be at least twice"),
        ("stages.asr.kind", "wisper", 'stages.asr.kind: .*did you mean "whisper"'),
        ("stages.asr.kind", "nowhere:Stage", "stages.asr.kind: cannot import"),
        ("stages.asr.kind", "pathlib:Path", "stages.asr.kind: .*neither"),
        ("stages.llm.nice", 3, "stages.llm.nice: differs from asr's"),
        ("session.speed", float("nan"), "session.speed: expected a finite number"),
        ("session.voice", "en_US-ljspeech", 'session.voice: .*mean "en_US-ljspeech-medium"'),
        ("session.language", "english", 'session.language: "english" is not a language'),
        ("server.host", "", "server.host: expected"),
        ("turns.audio_judge", True, "no edge carries session's Pause"),
        ("server", 3, "server: expected a table"),
        ("pipeline.edges", [*EDGES, "llm -> tss"], 'named "tss"; did you mean "tts"'),
        ("pipeline.edges", [*EDGES, "vad -> tts"], 'nothing.*did you mean "vad -> session"'),
        ("pipeline.edges", EDGES[:-2], "no edge carries llm's .*Text"),
        ("pipeline.edges", EDGES[1:], "no edge carries session's Audio"),
        ("pipeline.edges", ["llm"], "not of the form"),
        ("stages.spare.kind", "silero", "stages.spare: no edge"),
    ],
)
def test_a_mistake_is_named_with_the_nearest_valid_choice(key, value, message):
    with pytest.raises(ConfigError, match=message):
        load_config("cpu", {key: value})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"port = ", r"c\.toml is not valid TOML.*"),
        (b'extends = "c.toml"', "extending itself"),
        (b'extends = "cpuu"', 'did you mean "cpu"'),
        (b"extends = 1", "extends: expected"),
        (b"# caf\xe9", "not UTF-8"),
        (b"", 'pipeline: is missing.*extends = "cpu"'),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "c.toml")


def test_every_key_is_in_the_manual():
    manual = (ROOT / "docs/reference/configuration.md").read_text()
    config = load_config("cpu")
    tables = set(config.__struct_fields__) - {"stages", "agents", "abilities"}
    keys = [key for table in tables for key in getattr(config, table).__struct_fields__]
    assert [key for key in keys if f"`{key}`" not in manual and f".{key}`" not in manual] == []


def test_an_override_is_toml_or_else_text():
    assert parse_override("a.b=2") == ("a.b", 2)
    assert parse_override('a=["x"]') == ("a", ["x"])
    assert parse_override("a=org/model=1") == ("a", "org/model=1")
    with pytest.raises(ConfigError, match="KEY=VALUE"):
        parse_override("a")
