"""The models that `--random` writes can be run by their stages. These are small ones."""

from functools import partial

import numpy as np
import pytest
from huggingface_hub import cached_assets_path, constants

from duplex import load_config
from duplex.audio.formats import audible_span
from duplex.check.trials.trial import Ran, Trial
from duplex.stage.payloads import Prompt
from duplex_stages import derived
from duplex_stages.asr.whisper import stand_in as whisper
from duplex_stages.llm.chat import stand_in as chat

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _own_conversions(tmp_path, monkeypatch):
    own = partial(cached_assets_path, assets_dir=tmp_path / "assets")
    monkeypatch.setattr(derived, "cached_assets_path", own)


@pytest.mark.parametrize("stage", ["asr", "llm"])
async def test_a_random_model_of_the_cascade_answers_a_sample(stage, tmp_path, monkeypatch):
    config = load_config("cpu").stages[stage]
    monkeypatch.setitem(whisper._SIZES, "base", whisper.WhisperSize(64, 1, 1))
    monkeypatch.setitem(
        chat.PUBLISHED, config.model, chat.ChatSize("qwen3", 64, 64, 1, 2, 1, 32, 999, 1024)
    )
    (folder := tmp_path / "model").mkdir()
    random = config.with_random_weights(folder)
    assert random.has_random_weights()
    assert not config.has_random_weights()
    trial = Trial(random, Prompt([], max_tokens=0), [1], stall_s=60)
    [ran] = [each async for each in trial() if isinstance(each, Ran)]
    assert ran.answers[0].text


def test_smart_turn_is_checked_only_if_its_model_is_at_hand(tmp_path):
    config = load_config("cpu-smart-turn", {"stages.judge.model": str(tmp_path)}).stages["judge"]
    assert not config.with_random_weights(tmp_path)
    (tmp_path / config.file).touch()
    assert config.with_random_weights(tmp_path) == config


async def test_with_no_voice_at_hand_a_random_one_makes_sound_at_the_pace_of_speech(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    random = load_config("cpu").stages["tts"].with_random_weights(tmp_path)
    assert random.has_random_weights()
    trial = Trial(random, Prompt([], max_tokens=0), [1], stall_s=60)
    [ran] = [each async for each in trial() if isinstance(each, Ran)]
    sound = np.concatenate(ran.answers[0].numbers["pcm"])
    assert audible_span(sound)
    assert 2 < len(ran.answers[0].text.split()) / (len(sound) / 22_050) < 5
    assert list(tmp_path.rglob("flow.onnx"))  # it is converted as a real one is
