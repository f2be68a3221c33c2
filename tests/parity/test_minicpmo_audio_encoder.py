"""The streaming mel and the audio encoder against transformers' Whisper, run on whole signals."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import avg_pool1d, gelu
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from duplex.audio.formats import from_pcm16, to_pcm16
from duplex_stages.hub import ModelFiles
from duplex_stages.minicpmo.thinker.encoder import AudioEncoder, AudioEncoderShape
from duplex_stages.minicpmo.thinker.entries import MelStream, heard
from duplex_stages.nn.layers.linear import place
from duplex_stages.nn.weights import Checkpoint
from tests.stages.minicpmo.checkpoints import REAL, projector, write_random

EXTRACTOR = transformers.WhisperFeatureExtractor()
UNITS = 33


def signal(seconds, seed=0):
    """Warbling tones, loud at first and then faint, so that the floor matters and moves."""
    chance, t = np.random.default_rng(seed), np.arange(round(16000 * seconds)) / 16000
    tones = sum(
        np.sin(hz * 2 * np.pi * t + 40 * np.sin(5 * t)) for hz in chance.uniform(99, 4e3, 4)
    )
    samples = tones * np.where(t < 7.5, 0.2, 0.01) + chance.normal(0, 3e-5, len(t))
    return from_pcm16(to_pcm16(samples.astype(np.float32)))


def unit_frames(samples):
    """Each unit's frames, cut from a transform of the makers' whole buffer: [bins, frames]."""
    stream, start = torch.from_numpy(np.pad(samples, (560, 0))), 0
    filters = torch.from_numpy(EXTRACTOR.mel_filters).float().T
    for unit in range(len(samples) // 16000):
        end = 16480 + 16000 * unit
        start += 160_000 * (end - start >= 480_000)
        buffer = stream[start:end]
        if len(buffer) >= 80_000:
            whole = EXTRACTOR(buffer.numpy(), sampling_rate=16000, padding=False, truncation=False)
            frames = torch.as_tensor(np.asarray(whole.input_features[0]))
        else:
            spectrum = torch.stft(
                buffer, 400, 160, window=torch.hann_window(400), return_complex=True
            )
            frames = ((filters @ spectrum.abs() ** 2).clamp(min=1e-10).log10() + 4) / 4
        first = 100 * unit - start // 160
        yield frames[:, max(0, first - 2) : first + 102]


class Reference(torch.nn.Module):
    def __init__(self, audio_config, width):
        super().__init__()
        self.table = {key: value for key, value in audio_config.items() if key != "model_type"}
        config = transformers.WhisperConfig(**self.table, attn_implementation="eager")
        self.apm, self.width = WhisperEncoder(config), width
        self.audio_projection_layer = projector(config.d_model, width)
        self.eval().requires_grad_(False)

    @classmethod
    def load(cls, model):
        files = ModelFiles(model)
        config = json.loads(files.get("config.json").read_text())
        reference = cls(config["audio_config"], config["hidden_size"])
        weights = Checkpoint(files, prefixes=("apm.", "audio_projection_layer."))
        for name, tensor in reference.state_dict().items():
            tensor.copy_(weights.take(name, *tensor.shape))
        return reference

    def take(self, name, *shape):
        return self.get_parameter(name).view(shape)

    def ours(self):
        shape = AudioEncoderShape(
            *(self.table[key] for key in AudioEncoderShape.__struct_fields__[:4])
        )
        return AudioEncoder(shape, self.width, self, place("cpu", "float32"))

    def convolve(self, frames):
        return gelu(self.apm.conv2(gelu(self.apm.conv1(frames)))).T

    def attend(self, x):
        second = torch.arange(len(x)) // 50
        mask = torch.zeros(len(x), len(x)).masked_fill(second > second[:, None], -torch.inf)
        x = (x + self.apm.embed_positions.weight[: len(x)])[None]
        for layer in self.apm.layers:
            x = layer(x, mask[None, None])
        project = self.audio_projection_layer
        return avg_pool1d(project.linear2(project.linear1(self.apm.layer_norm(x[0])).relu()).T, 5).T

    def whole(self, samples):
        padded = EXTRACTOR(samples, sampling_rate=16000, return_attention_mask=True)
        frames = padded.input_features[0][:, : padded.attention_mask.sum()]
        return self.attend(self.convolve(torch.from_numpy(frames)))

    def streamed(self, samples):
        """[units, 10, width]. The makers throw their cache away after every 29 units."""
        units = [self.convolve(frames)[-51:-1] for frames in unit_frames(samples)]
        spans = [self.attend(torch.cat(units[at : at + 29])) for at in range(0, len(units), 29)]
        return torch.cat(spans).unflatten(0, (-1, 10))


@pytest.fixture(scope="module", params=["minicpmo", "openai/whisper-base"])
def reference(request, tmp_path_factory):
    if request.param == "minicpmo":
        if not REAL:
            write_random(folder := tmp_path_factory.mktemp("minicpmo"))
        return Reference.load(REAL or str(folder))
    torch.manual_seed(0)
    files = ModelFiles(request.param)
    reference = Reference(json.loads(files.get("config.json").read_text()), 96)
    weights = Checkpoint(files, prefixes=("model.encoder.",))
    for name, tensor in reference.apm.state_dict().items():
        tensor.copy_(weights.take(f"model.encoder.{name}", *tensor.shape))
    return reference


def assert_close(ours, theirs):
    assert theirs.std() > 0.05
    torch.testing.assert_close(ours, theirs, atol=2e-3 * float(theirs.std()), rtol=1e-3)


def test_the_streaming_mel_is_that_of_the_whole_buffer_as_its_floor_changes():
    samples, stream = signal(42), MelStream(80)
    for unit, theirs in enumerate(unit_frames(samples)):
        ours = stream.push(samples[16000 * unit :][:16000]).T
        if unit >= 29:  # where the makers cut their buffer, a click can raise their floor a little
            assert ours.min() > theirs.min() - 0.05
            ours = np.maximum(ours, float(theirs.min()))
        np.testing.assert_allclose(ours, theirs, atol=5e-3)


def test_calls_heard_together_match_whisper_past_the_end_of_its_positions(reference):
    encoder = reference.ours()
    signals, joins_at = [signal(UNITS), signal(6, seed=1)], [0, UNITS - 6]
    caches, ours = [encoder.new_cache(), encoder.new_cache()], [[], []]
    for unit in range(UNITS):
        live = [call for call in range(2) if unit >= joins_at[call]]
        seconds = [signals[call].reshape(-1, 16000)[unit - joins_at[call]] for call in live]
        for call, second in zip(
            live, encoder.hear([caches[c] for c in live], seconds), strict=True
        ):
            ours[call].append(second)
    for embeddings, samples in zip(ours, signals, strict=True):
        assert_close(torch.stack(embeddings), reference.streamed(samples))


@pytest.mark.parametrize("seconds", [0.1, 2.385, 6.016])
def test_a_whole_clip_matches_whisper_under_the_block_causal_mask(reference, seconds):
    entries = heard(to_pcm16(samples := signal(seconds)), 16000)
    theirs = reference.whole(samples)
    assert len(entries) == len(theirs)
    assert_close(reference.ours().encode(entries[0].source), theirs)
