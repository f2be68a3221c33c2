"""The engine for GPUs is run on the CPU with the real models, and compared with ONNX Runtime."""

import numpy as np
import pytest

from duplex import StageError
from duplex_stages.asr.whisper.clips import Clip
from duplex_stages.asr.whisper.config import WhisperConfig
from duplex_stages.asr.whisper.engines.sources import WhisperSources
from duplex_stages.asr.whisper.model import Whisper
from duplex_stages.asr.whisper.recogniser import Recogniser
from tests.support import speech

pytestmark = pytest.mark.slow


def config(**keys):
    return WhisperConfig(kind="whisper", threads=1, **keys)


@pytest.mark.parametrize("model", ["openai/whisper-base.en", "openai/whisper-base"])
def test_ctranslate2_hears_a_batch_as_onnx_runtime_does(model, monkeypatch):
    keys = config(model=model, min_window_s=30)
    reference = Whisper(WhisperSources(keys))
    monkeypatch.setattr(WhisperConfig, "runs_on_onnx", False)
    whisper = Whisper(WhisperSources(keys))
    assert type(whisper._engine).__name__ == "CTranslate2Engine"
    clips = [Clip(speech.synthesise(text, 16000), hint="Hello.") for text in speech.SENTENCES[:2]]
    clips = [clip._replace(samples=np.pad(clip.samples, 4800)) for clip in clips]
    decodings = whisper.decode(clips)
    assert speech.word_error_rate(speech.SENTENCES[:2], [each.text for each in decodings]) < 0.1
    clip, heard, [expected] = clips[1], decodings[1], reference.decode(clips[1:])
    assert (heard.language, heard.ran_on) == ("en", False)
    assert heard.confidence == pytest.approx(expected.confidence, abs=0.05)
    assert heard.no_speech == pytest.approx(expected.no_speech, abs=0.05)
    assert whisper.label_and_word_probabilities(clip, heard) == pytest.approx(
        reference.label_and_word_probabilities(clip, expected), abs=0.1
    )
    searched = whisper.decode_again(clip, heard, 8, beams=4)
    assert speech.word_error_rate([heard.text], [searched.text]) < 0.1
    letters = Clip(np.concatenate([np.pad(speech.synthesise(c, 16000), 3200) for c in "KTU"]), "en")
    after, expected = (each.decode_after(letters, "K. T.") for each in (whisper, reference))
    assert after.text == expected.text
    assert after.confidence == pytest.approx(expected.confidence, abs=0.1)
    [probed] = whisper.decode([clip._replace(probe=True)])
    assert 0 < len(probed.text.split()) <= 4


def test_a_gpu_that_is_absent_is_named():
    with pytest.raises(StageError, match="cuda:99"):
        Recogniser(config(device="cuda:99"))
