"""What was tuned for one model does not reach another."""

import pytest

from duplex import ConfigError, load_config
from duplex.cli import config_options
from duplex.config.replicas import replicate
from duplex_stages.asr.whisper.config import WhisperConfig
from duplex_stages.options import ChatSampling

DEFAULT = load_config().stages


def with_flags(llm=None, stt=None, assignments=()):
    flags = config_options.model_keys(llm, None, stt, None, None, None)
    return config_options.load("cpu", list(assignments), flags).stages


def test_the_default_models_are_tuned_also_when_they_are_named():
    assert with_flags(DEFAULT["llm"].model, DEFAULT["asr"].model) == DEFAULT
    assert (DEFAULT["llm"].sampling.temperature, DEFAULT["llm"].sampling.max_tokens) == (0.2, 160)
    assert [each.window_s(2) for each in DEFAULT["asr"].for_each_model()] == [2.5, 2.5]


def test_other_models_inherit_no_tuning_however_they_are_chosen(tmp_path):
    keys = ['stages.llm.model="org/chat"', 'stages.asr.model="org/ears"']
    (tmp_path / "c.toml").write_text("\n".join(['extends = "cpu"', *keys]))
    from_file = load_config(tmp_path / "c.toml").stages
    for stages in (with_flags("org/chat", "org/ears"), with_flags(assignments=keys), from_file):
        assert stages["llm"].sampling == ChatSampling()
        assert (stages["asr"].multilingual_model, stages["asr"].window_s(2)) == ("", 30)


@pytest.mark.parametrize(("model", "max_tokens"), [(None, 160), ("org/chat", 256)])
def test_what_the_user_sets_wins(model, max_tokens):
    own = ["stages.llm.sampling.temperature=1", "stages.asr.language=de"]
    stages = with_flags(model, model, [*own, "stages.asr.min_window_s=12"])
    assert (stages["llm"].sampling.temperature, stages["llm"].sampling.max_tokens) == (
        1,
        max_tokens,
    )
    assert (stages["asr"].language, stages["asr"].window_s(2)) == ("de", 12)


def test_each_replica_is_tuned_for_its_own_model():
    config = load_config("cpu", {"stages.asr.replicas": [{}, {"model": "org/ears"}]})
    replicas = replicate(config.stages)["asr"].values()
    assert [each.multilingual_model for each in replicas] == ["openai/whisper-base", ""]


def test_a_whisper_stage_that_sets_nothing_has_the_short_window():
    assert WhisperConfig(kind="whisper").window_s(2) == 2.5


def test_the_gpu_config_has_none_of_the_cpus_limits():
    asr, tts = map(load_config("gpu").stages.get, ("asr", "tts"))
    assert (asr.language, asr.window_s(2), tts.max_streams) == ("auto", 30, None)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (3, "for_model: expected one table for each model"),
        ({"threads": 1}, "for_model: expected one table for each model"),
        ({"other": {"thread": 1}}, '"other".thread: unknown key; did you mean "threads"'),
        ({"other": {"zzz": 1}}, r"choose from (?!.*\b(kind|model|replicas)\b)"),
        ({"other": {"model": "m"}}, '"other".model: cannot depend on the model'),
    ],
)
def test_a_mistake_in_a_models_table_is_named(tables, message):
    with pytest.raises(ConfigError, match=message):
        load_config("cpu", {"stages.llm.for_model": tables})
