"""A converted voice sounds as the model that Piper trains, whatever its kind."""

import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
import torch
from piper.train.vits.models import SynthesizerTrn

from duplex import StageError
from duplex_stages.ort.builder import building
from duplex_stages.ort.session import open_session
from duplex_stages.tts.piper.graphs import conversion
from duplex_stages.tts.piper.graphs.layers import convolve_winograd
from duplex_stages.tts.piper.graphs.weights import Conv
from duplex_stages.tts.piper.network import converted, open_network
from duplex_stages.tts.piper.stage import PiperConfig, PiperStage

CONFIG = PiperConfig(kind="piper", threads=1)
IDS = [1, 0, 5, 0, 9, 0, 30, 0, 7, 0, 21, 0, 2]


class Exported(torch.nn.Module):
    """This tiny voice has what the default voices lack: several speakers and a "high" vocoder."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        vocoder = "1", (3, 11), ((1, 3, 5), (1, 3, 5)), (4, 2), 16, (8, 4)
        self.vits = SynthesizerTrn(40, 4, 4, 8, 12, 16, 2, 1, 3, 0, *vocoder, 3, 6)
        for weight in self.parameters():  # many start as zeros, which would hide mistakes
            weight.data += 0.15 * torch.randn_like(weight)
        self.vits.dec.remove_weight_norm()
        self.vits.eval().forward = self.forward

    def forward(self, ids, lengths, scales, speaker):
        return self.vits.infer(ids, lengths, speaker, scales[0], scales[1], scales[2])[0]


def inputs(scales, speaker):
    return tuple(map(torch.tensor, ([IDS], [len(IDS)], scales, [speaker])))


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    path = tmp_path_factory.mktemp("voice") / "tiny.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            (model := Exported()).vits,
            inputs((0.6, 1.0, 0.8), 0),
            path,
            input_names=["input", "input_lengths", "scales", "sid"],
            dynamic_axes={"input": {1: "phonemes"}},
            opset_version=15,
            dynamo=False,
        )
    return model, path


def error(ours, expected):
    assert ours.shape == expected.shape
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("for_cpu", "allowed_8_bit_error", "max_error"),
    [
        (True, 0, 1e-4),
        pytest.param(True, 0.03, 0.03, marks=pytest.mark.slow),
        pytest.param(False, 1, 1e-4, marks=pytest.mark.slow),
    ],
)
def test_a_speaker_sounds_in_slices_as_in_training(
    voice, tmp_path, monkeypatch, for_cpu, allowed_8_bit_error, max_error
):
    model, path = voice
    monkeypatch.setattr(conversion, "_MAX_8_BIT_ERROR", allowed_8_bit_error)
    conversion.convert(path, tmp_path, 2, for_cpu=for_cpu)
    assert (tmp_path / "encoder.onnx").exists()
    network = open_network(tmp_path, CONFIG)
    scales = 0.6, 2.5, 3.0  # so much noise that some of it lies beyond the splines' bounds
    latent, frames = network.plan(IDS, scales, np.random.default_rng(0))
    ours = [network.voice(latent, at, at + 7) for at in range(0, len(latent), 7)]

    noise = np.random.default_rng(0).standard_normal(9999, np.float32)
    monkeypatch.setattr(torch, "randn", lambda *shape: torch.tensor(np.resize(noise, shape)))
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.randn(*like.shape))
    with torch.no_grad():
        expected = model(*inputs(scales, 2)).numpy().ravel()
    assert len(ours) > 3
    assert len(set(frames)) > 2
    assert error(np.concatenate(ours), expected) < max_error


@pytest.mark.parametrize(
    ("was", "now"),
    [
        ("Softplus", "Exp"),
        pytest.param("Tanh", "Sin", marks=pytest.mark.slow),
        pytest.param("Sigmoid", "Cos", marks=pytest.mark.slow),
    ],
)
def test_a_voice_that_computes_something_else_sounds_as_its_own_graph(voice, tmp_path, was, now):
    model = onnx.load(voice[1])
    for node in model.graph.node:
        node.op_type = now if node.op_type == was else node.op_type
    onnx.save(model, path := tmp_path / "other.onnx")
    (folder := tmp_path / "converted").mkdir()
    conversion.convert(path, folder, 2, for_cpu=True)
    network, scales = open_network(folder, CONFIG), (0.0, 4.0, 0.0)
    latent, frames = network.plan(IDS, scales, np.random.default_rng(0))
    ours = [network.voice(latent, at, at + 7) for at in range(0, len(latent), 7)]

    given = zip(("input", "input_lengths", "scales", "sid"), inputs(scales, 2), strict=True)
    [expected] = open_session(path, "cpu", 1).run(None, {key: x.numpy() for key, x in given})
    assert frames.sum() == len(latent) > 30
    assert error(np.concatenate(ours), expected.ravel()) < 1e-3


def test_a_graph_that_is_no_voice_is_refused(tmp_path):
    with building(path := tmp_path / "other.onnx") as graph:
        graph.output("y", graph.op("Abs", graph.input("x", np.float32, 1)))
    (folder := tmp_path / "converted").mkdir()
    with pytest.raises(StageError, match="is not a VITS model as Piper exports them"):
        conversion.convert(path, folder, 0, for_cpu=True)


@pytest.mark.parametrize(("taps", "dilation"), [(3, 1), (5, 6), (7, 12), (11, 5)])
def test_winograd_s_method_gives_the_convolution_at_any_length(tmp_path, taps, dilation):
    weight, bias = torch.randn(3, 4, taps), torch.randn(3)
    with building(path := tmp_path / "conv.onnx") as graph:
        x = graph.input("x", np.float32, "steps", 4)
        graph.output("y", convolve_winograd(graph, x, Conv(weight.numpy(), bias.numpy(), dilation)))
    session = open_session(path, "cpu", 1)
    for steps in (1, 47, 96, 97):
        x = torch.randn(4, steps)
        expected = torch.conv1d(x, weight, bias, padding="same", dilation=dilation)
        assert error(session.run(None, {"x": x.numpy().T})[0], expected.numpy().T) < 1e-3


@pytest.mark.slow
def test_each_speaker_has_its_own_graphs_and_damage_to_them_is_repaired(
    voice, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path)
    config = PiperConfig(kind="piper", model=str(voice[1].parent), threads=1)
    first, second = (converted(config, "tiny.onnx", speaker) for speaker in (0, 1))
    whole = (first / "flow.onnx").read_bytes()
    assert whole != (second / "flow.onnx").read_bytes()
    (first / "flow.onnx").write_bytes(whole[:99])
    with pytest.raises(StageError, match="run `duplex pull` to repair it"):
        open_network(first, config)
    assert (converted(config, "tiny.onnx", 0, repair=True) / "flow.onnx").read_bytes() == whole


def test_a_voice_that_has_been_converted_starts_without_onnx():
    PiperStage.pull(CONFIG)
    code = (
        "import sys; from duplex_stages.tts.piper.stage import *;"
        "PiperStage(PiperConfig(kind='piper', threads=1)); sys.exit('onnx' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
