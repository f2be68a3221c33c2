"""Our graph of Silero's weights is compared with the makers' own."""

import numpy as np
import pytest

from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.stage.contract import StageError
from duplex.stage.payloads import Audio
from duplex_stages.ort.session import open_session
from duplex_stages.vad.silero import SileroConfig, SileroStage
from tests.stages.jobs import run
from tests.support import speech, tones

CONFIG = SileroConfig(kind="silero")


def makers_probabilities(pcm):
    model = open_session(SileroStage.pull(CONFIG)[0], "cpu", 1)
    samples = np.pad(from_pcm16(pcm), (64, 0))
    inputs = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    for at in range(0, len(samples) - 575, 512):
        heard, inputs["state"] = model.run(None, inputs | {"input": samples[None, at : at + 576]})
        yield heard[0, 0]


def test_each_stream_of_a_batch_gets_the_probabilities_of_the_makers_graph():
    words, cough = speech.synthesise("Hello there.", 16000), tones.cough(700, 16000)
    streams = [to_pcm16(np.concatenate(parts)) for parts in ((words, cough), (cough, words / 20))]
    outputs = run(SileroStage(CONFIG), *([Audio(pcm)] for pcm in streams))
    for pcm, output in zip(streams, outputs, strict=True):
        ours = np.concatenate([activity.probabilities for activity in output])
        np.testing.assert_allclose(ours, [*makers_probabilities(pcm)], atol=1e-4)


def test_a_file_that_is_not_sileros_model_is_named(tmp_path):
    (tmp_path / "silero_vad_16k_op15.onnx").write_bytes(b"")
    with pytest.raises(StageError, match=r"silero_vad_16k_op15\.onnx .* is damaged"):
        SileroStage(SileroConfig(kind="silero", model=str(tmp_path)))
