"""The frame loop and the codec are fit for CUDA graphs."""

from unittest import mock

import numpy as np
import pytest

from duplex.stage.payloads import Say, Voice
from duplex_stages.qwen_speech.payloads import Primer
from tests.stages.qwen3_tts import speaking
from tests.stages.qwen3_tts.speaking import Job, advance, voiced
from tests.support.graphs import CUDA, graphs_on_cpu


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_graphs_give_what_eager_steps_give(device):
    def speak(device):
        keys = {"device": device, "batch_size": 2, "quantization": "none"}
        talker, codec = speaking.talker(context_tokens=256, **keys), speaking.codec(**keys)
        advance(talker, *(jobs := [Job(talker, Say(text, Voice())) for text in ("No.", "Fine.")]))
        inputs = [[Primer(jobs[0].codes), *job.outputs] for job in jobs]
        sounds = [voiced(codec, inputs[0]), *(Job(codec, *payloads) for payloads in inputs)]
        advance(codec, *sounds)
        return [job.codes for job in jobs], np.concatenate([job.sound for job in sounds])

    with graphs_on_cpu() if device == "cpu" else mock.MagicMock() as captured:
        codes, sound = speak(device)
    eager_codes, eager_sound = speak("cpu")
    assert codes == eager_codes
    np.testing.assert_allclose(sound, eager_sound, atol=1e-4 if device == "cpu" else 1e-2)
    if device == "cpu":  # of the backbone, the frame and the codec, for one row and for two
        assert sum(graph.replays > 0 for graph in captured) == 6
