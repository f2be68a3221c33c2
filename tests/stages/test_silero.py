"""Our graph of Silero's weights is compared with the makers' own."""

import numpy as np
import pytest

from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.stage.contract import StageError
from duplex.stage.payloads import Audio
from duplex_stages.ort.session import open_session
from duplex_stages.vad.silero import SileroConfig, SileroStage, SileroState
from tests.stages.jobs import run
from tests.support import dictation, sounds, speech, tones

CONFIG = SileroConfig(kind="silero")


def makers_probabilities(pcm):
    """The makers' graph has its cell state faded after every eighth frame, as ours has."""
    model = open_session(SileroStage.pull(CONFIG)[0], "cpu", 1)
    samples = np.pad(from_pcm16(pcm), (64, 0))
    inputs = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    for at in range(0, len(samples) - 575, 512):
        heard, inputs["state"] = model.run(None, inputs | {"input": samples[None, at : at + 576]})
        yield heard[0, 0]
        if at // 512 % 8 == 7:
            inputs["state"][1] *= 0.6


def test_each_stream_of_a_batch_gets_the_probabilities_of_the_makers_graph():
    words, cough = speech.synthesise("Hello there.", 16000), tones.cough(700, 16000)
    streams = [to_pcm16(np.concatenate(parts)) for parts in ((words, cough), (cough, words / 20))]
    outputs = run(SileroStage(CONFIG), *([Audio(pcm)] for pcm in streams))
    for pcm, output in zip(streams, outputs, strict=True):
        ours = np.concatenate([activity.probabilities for activity in output])
        np.testing.assert_allclose(ours, [*makers_probabilities(pcm)], atol=1e-4)


@pytest.mark.parametrize("pause_ms", [150, 600])
@pytest.mark.parametrize("name", dictation.NAMES)
def test_a_digit_is_still_heard_at_its_fifteenth_time_in_a_row(name, pause_ms):
    word = np.concatenate([tones.silence(pause_ms, 16000), dictation.digit(name)])
    [output] = run(SileroStage(CONFIG), [Audio(to_pcm16(np.tile(word, 15)))])
    heard = np.concatenate([activity.probabilities for activity in output])
    assert min(each.max() for each in np.array_split(heard, 15)) > 0.5


@pytest.mark.parametrize("pitch_hz", [50, 60, 100, 120])
@pytest.mark.parametrize("level", [0.3, 0.03])
def test_a_steady_hum_is_not_speech_once_the_words_are_over(pitch_hz, level):
    words = speech.synthesise("Are you open on Sunday?", 16000)
    samples = level * sounds.hum(pitch_hz, 8)
    samples[32000 : 32000 + len(words)] += words / words.std()
    [output] = run(SileroStage(CONFIG), [Audio(to_pcm16(0.06 * samples))])
    heard = np.concatenate([activity.probabilities for activity in output])
    assert heard[(32000 + len(words)) // 512 + 16 :].max() < 0.35 < 0.9 < heard.max()


def test_streams_that_fade_at_different_frames_can_share_a_batch():
    vad, pcm = SileroStage(CONFIG), to_pcm16(speech.synthesise("Hello there, how are you?", 16000))
    ahead, behind = SileroState(), SileroState()
    ahead.pcm += pcm
    behind.pcm += pcm
    [first] = vad.listen([ahead], 3)
    later, earlier = vad.listen([ahead, behind], 16)
    np.testing.assert_allclose(first + later[:-3], earlier, atol=1e-4)


def test_a_file_that_is_not_sileros_model_is_named(tmp_path):
    (tmp_path / "silero_vad_16k_op15.onnx").write_bytes(b"")
    with pytest.raises(StageError, match=r"silero_vad_16k_op15\.onnx .* is damaged"):
        SileroStage(SileroConfig(kind="silero", model=str(tmp_path)))
