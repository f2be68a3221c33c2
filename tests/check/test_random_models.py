"""The models that `--random` writes can be run by their stages. These are small ones."""

import pytest
from huggingface_hub import constants

from duplex import load_config
from duplex.check.trial import Ran, Trial
from duplex.stage.payloads import Prompt
from duplex_stages.asr.whisper import stand_in as whisper
from duplex_stages.llm.chat import stand_in as chat

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("stage", ["asr", "llm"])
async def test_a_random_model_of_the_cascade_answers_a_sample(stage, tmp_path, monkeypatch):
    config = load_config("cpu").stages[stage]
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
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
