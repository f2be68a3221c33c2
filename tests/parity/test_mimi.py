"""Our Mimi against its makers' `moshi` and against transformers.

Seeded random weights prove the arithmetic. The slow tests add real weights and real speech:
kyutai/mimi, or the hub name or folder in DUPLEX_MIMI.
"""

import copy
import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from duplex.stage.contract import StageError
from duplex_stages.codecs.mimi.model import MimiDecoder, MimiEncoder
from duplex_stages.codecs.mimi.weights import KYUTAI_FILE, MimiShape, read_weights
from duplex_stages.hub import ModelFiles
from duplex_stages.nn.layers.linear import place
from duplex_stages.nn.weights import RandomWeights
from tests.stages.personaplex.mimi_probe import noise, revealing_encoder, stream
from tests.support.graphs import CUDA

os.environ["NO_TORCH_COMPILE"] = "1"
from moshi.models import loaders

CPU = place("cpu", "float32", blocked=True)
REAL = os.environ.get("DUPLEX_MIMI", "kyutai/mimi")
PAST_THE_WRAP = 132  # frames; the ring holds 125


def randomise(tensors):
    """Nothing is left at 0 or 1, and centroids lie among the latents."""
    source, generator = RandomWeights(0), torch.Generator().manual_seed(0)
    drawn = {name: source.take(name, *tensor.shape) for name, tensor in tensors.items()}
    for name, tensor in drawn.items():
        if name.endswith("_sum"):
            tensor.normal_(std=0.3, generator=generator)
        elif "scale" in name:
            tensor.uniform_(0.2, 0.6, generator=generator)
    return drawn


def random_reference(folder, *, tiny):
    """Also writes it to `folder` as it is published, with Q, K and V under their older name."""
    config = copy.deepcopy(loaders._mimi_config)
    if tiny:
        config["seanet"] |= {"dimension": 128, "n_filters": 4}
        config["quantizer"] |= {"dimension": 16, "input_dimension": 128, "output_dimension": 128}
        config["quantizer"] |= {"n_q": 9}
        config["transformer"] |= {"d_model": 128, "num_heads": 2, "num_layers": 2}
        config["transformer"] |= {"input_dimension": 128, "output_dimensions": [128]}
        config["transformer"] |= {"dim_feedforward": 96}
    tensors = randomise(published(loaders.get_mimi(None, config)))
    save_file(tensors, folder / KYUTAI_FILE)
    return loaders.get_mimi(folder / KYUTAI_FILE, config)


def published(model):
    return {
        name.replace("in_projs.0.weight", "in_proj_weight").replace("projs.0", "proj"): tensor
        for name, tensor in model.state_dict().items()
    }


@torch.no_grad()
def run_moshi(model, frames):
    """Latents, codes, and the sound of those codes, each [rows, frames, ...]."""
    steps = []
    with model.streaming(len(frames)):
        for frame in frames.unbind(1):
            latents = model.encode_to_latent(frame[:, None], quantize=False)
            codes = model.quantizer.encode(latents)
            steps.append((latents[..., 0], codes[..., 0], model.decode(codes)[:, 0]))
    return [torch.stack(each, dim=1) for each in zip(*steps, strict=True)]


@torch.no_grad()
def run_transformers(model, frames):
    """The same from the whole signal at once, which equals streaming until the ring wraps."""
    seen = []
    model.downsample.register_forward_hook(lambda _, __, latents: seen.append(latents))
    codes = model.encode(frames.flatten(1)[:, None], num_quantizers=8).audio_codes
    return seen[0].mT, codes.mT, model.decode(codes).audio_values.view_as(frames)


def assert_matches(model, frames, latents, codes, sound, placement=CPU):
    weights = read_weights(ModelFiles(str(model)))
    encoded = stream(revealing_encoder(weights, placement, len(frames)), frames)
    decoded = stream(MimiDecoder(weights, placement, len(frames)), codes)
    errors = [(encoded[..., 8:] - latents).abs().max(), (decoded - sound).abs().max()]
    agreement = (encoded[..., :8] == codes).float().mean()
    print(f"latents {errors[0]:.1e}, sound {errors[1]:.1e}, same codes {agreement:.2%}")
    assert errors[0] < 1e-4 * latents.abs().max()
    assert errors[1] < 1e-4 * sound.abs().max()
    assert agreement > 0.99  # a near tie may flip a code, and those after it
    assert min(len(book.unique()) for book in codes.flatten(0, 1).T) >= 15


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mimi")
    return folder, random_reference(folder, tiny=True)


def test_kyutais_layout_matches_moshi_past_the_wrap(tiny):
    folder, reference = tiny
    frames = noise(2, PAST_THE_WRAP)
    assert_matches(folder, frames, *run_moshi(reference, frames))


def test_names_and_shapes_at_full_size_are_moshis():
    with torch.device("meta"):
        tensors = published(loaders.get_mimi(None, device="meta"))
    assert dict(MimiShape().tensors()) == {name: tuple(t.shape) for name, t in tensors.items()}


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"decoder.model.14.conv.conv.bias": None}, "lacks the tensor decoder.model.14"),
        ({"encoder.model.15.weight": torch.ones(1)}, "architecture lacks.*encoder.model.15"),
        ({"encoder.model.3.conv.conv.weight": torch.ones(8, 4, 6)}, r"has shape \(8, 4, 6\)"),
    ],
)
def test_a_checkpoint_that_is_not_exactly_mimi_is_refused(tiny, tmp_path, changes, complaint):
    tensors = load_file(tiny[0] / KYUTAI_FILE) | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, tmp_path / KYUTAI_FILE)
    with pytest.raises(StageError, match=complaint):
        read_weights(ModelFiles(str(tmp_path)))


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"model_type": "llama"}, f"neither {KYUTAI_FILE} nor"),
        ({"model_type": "mimi", "sampling_rate": 16000}, "sampling_rate = 16000, not 24000"),
    ],
)
def test_a_folder_with_another_model_is_refused(tmp_path, config, complaint):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StageError, match=complaint):
        read_weights(ModelFiles(str(tmp_path)))


@pytest.mark.slow
def test_the_transformers_layout_matches_transformers(tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "upsample_groups": 32, "num_filters": 4, "intermediate_size": 48}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"codebook_dim": 16, "vector_quantization_hidden_dimension": 16}
    config = transformers.MimiConfig(num_hidden_layers=2, num_quantizers=9, **sizes)
    transformers.MimiModel(config).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(randomise(load_file(file)), file, {"format": "pt"})
    reference, frames = transformers.MimiModel.from_pretrained(tmp_path), noise(2, 40)
    assert_matches(tmp_path, frames, *run_transformers(reference, frames))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_full_size_matches_moshi_past_the_wrap(tmp_path, device):
    frames = noise(1, PAST_THE_WRAP)
    wanted = run_moshi(random_reference(tmp_path, tiny=False), frames)
    assert_matches(tmp_path, frames, *wanted, place(device, "float32", blocked=True))


def in_frames(samples):
    return torch.from_numpy(np.pad(samples, (0, -len(samples) % 1920))).view(1, -1, 1920)


@pytest.fixture(scope="module")
def clips():
    from tests.support.speech import labelled_clips

    return labelled_clips()[:8]


@pytest.fixture(scope="module")
def speech(clips):
    return in_frames(np.concatenate([samples for samples, _ in clips]))[:, :PAST_THE_WRAP]


@pytest.mark.slow
def test_real_weights_match_moshi_past_the_wrap(speech):
    reference = loaders.get_mimi(None)
    reference.load_state_dict(read_weights(ModelFiles(REAL)).tensors)
    assert_matches(REAL, speech, *run_moshi(reference, speech))


@pytest.mark.slow
def test_real_weights_match_transformers(speech):
    import transformers

    reference, frames = transformers.MimiModel.from_pretrained("kyutai/mimi"), speech[:, :60]
    assert_matches(REAL, frames, *run_transformers(reference, frames))


@pytest.mark.slow
def test_whisper_understands_speech_that_has_been_through_real_weights(clips):
    from tests.support.speech import transcribe, word_error_rate

    weights = read_weights(ModelFiles(REAL))
    encoder, decoder = MimiEncoder(weights, CPU, 1), MimiDecoder(weights, CPU, 1)
    sounds, said = zip(*clips, strict=True)
    passed = [stream(decoder, stream(encoder, in_frames(s))).flatten().numpy() for s in sounds]
    before, after = (word_error_rate(said, map(transcribe, each)) for each in (sounds, passed))
    print(f"word error rate {before:.1%} before, {after:.1%} after")
    assert after < before + 0.1
