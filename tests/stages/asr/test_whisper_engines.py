"""Whisper's engines are compared with transformers, on a tiny checkpoint with random weights."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from duplex import StageError
from duplex_stages.asr.whisper.config import WhisperConfig
from duplex_stages.asr.whisper.engines.onnx_runtime import OnnxEngine
from duplex_stages.asr.whisper.engines.sources import WhisperSources
from duplex_stages.logits import softmax

SPECIAL = ["endoftext", "startoftranscript", "en", "de", "nospeech", "notimestamps"]
END, START, EN, DE, NO_SPEECH, NO_TIMESTAMPS = range(10, 16)
PROMPT, SUPPRESSED = [3, 4, START, EN, NO_TIMESTAMPS], [1, START]
FEATURES = np.random.default_rng(0).normal(size=(1, 128, 200)).astype(np.float32)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Return the folder of a model in bfloat16, and the same model in float32."""
    torch.manual_seed(0)
    sizes = {"d_model": 48, "num_mel_bins": 128, "max_source_positions": 100, "vocab_size": 16}
    for half, layers, heads in (("encoder", 2, 3), ("decoder", 3, 2)):
        sizes |= {f"{half}_layers": layers, f"{half}_attention_heads": heads, f"{half}_ffn_dim": 64}
    config = transformers.WhisperConfig(**sizes, pad_token_id=0)
    model = transformers.WhisperForConditionalGeneration(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    model.bfloat16().model.save_pretrained(folder := tmp_path_factory.mktemp("whisper"))
    tensors = {f"model.{name}": each for name, each in model.model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    generation = {"suppress_tokens": SUPPRESSED, "lang_to_id": {"<|en|>": EN, "<|de|>": DE}}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / "tokenizer_config.json").write_text("{}")
    tokens = [*"abcdefghij", *(f"<|{name}|>" for name in SPECIAL)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    Tokenizer(models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    return folder, model.float()


def load(folder, **keys):
    config = WhisperConfig(kind="whisper", model=str(folder), threads=1, **keys)
    return OnnxEngine(WhisperSources(config))


def expected_logits(model, tokens):
    inputs = {"decoder_input_ids": torch.tensor([tokens])}
    return model(torch.from_numpy(FEATURES), **inputs).logits[0].numpy()


@pytest.mark.parametrize(("quantization", "tolerance"), [("none", 0.002), ("int8", 0.1)])
def test_the_next_token_and_the_language_are_as_likely_as_in_transformers(
    checkpoint, quantization, tolerance
):
    folder, model = checkpoint
    engine = load(folder, quantization=quantization)
    encoded = engine.encode(FEATURES, fill=True)
    [logits] = engine.next_logits(encoded, [PROMPT])
    expected = softmax(expected_logits(model, PROMPT)[-1])
    np.testing.assert_allclose(softmax(logits), expected, rtol=tolerance)
    english, german = softmax(expected_logits(model, [START])[0, [EN, DE]])
    languages = pytest.approx({"<|en|>": english, "<|de|>": german}, rel=tolerance)
    assert engine.detect_language(encoded) == [languages]


@pytest.mark.parametrize("beams", [1, 4])
def test_a_search_gives_the_score_that_transformers_gives_its_tokens(checkpoint, beams):
    folder, model = checkpoint
    engine = load(folder, quantization="none")
    [result] = engine.generate(engine.encode(FEATURES, fill=False), [PROMPT], 6, beams)
    logits = expected_logits(model, PROMPT + result.tokens)
    assert result.no_speech == pytest.approx(softmax(logits[2])[NO_SPEECH], rel=0.002)
    logits = logits[len(PROMPT) - 1 :]
    logits[:, SUPPRESSED] = logits[0, END] = -np.inf
    written = [*result.tokens, END][:6]
    total = sum(np.log(softmax(logits[index])[token]) for index, token in enumerate(written))
    assert result.score == pytest.approx(total / len(result.tokens), abs=0.002)
    assert beams > 1 or written == logits.argmax(1)[: len(written)].tolist()


def test_weights_that_do_not_fit_the_config_are_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint[0], tmp_path / "model")
    shape = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(shape | {"encoder_layers": 3}))
    with pytest.raises(StageError, match=r"not those of one Whisper model .*layers\.2"):
        load(folder)
