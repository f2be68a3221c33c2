"""The makers' qwen-tts writes checkpoints and speaks from them, in a process of its own.

It needs transformers 4, which `make .venv/.references` puts in a folder of its own. This file is
run there as a script, imports nothing of ours, and takes a function's name and arguments as JSON.
"""

import json
import os
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from unittest import mock

FOLDER = Path(sys.prefix, "qwen-tts")
IS_INSTALLED = (FOLDER / "qwen_tts").is_dir()
MARKS = {
    "im_start": "<|im_start|>",
    "im_end": "<|im_end|>",
    "tts_pad": "<tts_pad>",
    "tts_bos": "<tts_text_bos>",
    "tts_eos": "<tts_text_eod>",
}
GREEDY = {"do_sample": False, "subtalker_dosample": False}


def call(*calls):
    """Make each call, a function's name and its arguments, in one child. Return their results."""
    ran = subprocess.run(
        [sys.executable, "-P", __file__],
        input=json.dumps(calls, default=str),
        env=os.environ | {"PYTHONPATH": str(FOLDER), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr[-4000:]
    return json.loads(ran.stdout.splitlines()[-1])


def import_makers():
    """What it lacks serves for reading files and for an older codec, but for the mel's filters."""
    from transformers import AutoModel, AutoProcessor, MimiModel, audio_utils  # noqa: F401

    def mel(sr, n_fft, n_mels, fmin, fmax):
        bins = n_fft // 2 + 1
        return audio_utils.mel_filter_bank(bins, n_mels, fmin, fmax, sr, "slaney", "slaney").T

    absent = "librosa", "sox", "torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi"
    sys.modules.update({name: mock.MagicMock() for name in absent})
    sys.modules["librosa.filters"] = mock.MagicMock(mel=mel)
    import qwen_tts  # noqa: F401


def build(model_config, codec_config):
    from qwen_tts.core import Qwen3TTSTokenizerV2Config, Qwen3TTSTokenizerV2Model
    from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration

    rope = {"interleaved": True, "rope_type": "default", "type": "default"}
    pairs = model_config["talker_config"]["head_dim"] // 2
    rope["mrope_section"] = [pairs - 2 * (side := pairs * 5 // 16), side, side]
    model_config["talker_config"]["rope_scaling"] = rope
    for table in codec_config["decoder_config"], codec_config["encoder_config"]:
        if heads := table.get("num_attention_heads"):
            table["num_key_value_heads"] = heads
    if width := codec_config["encoder_config"].get("hidden_size"):
        dim = codec_config["encoder_config"]["codebook_dim"]
        codec_config["encoder_config"] |= {
            "upsample_groups": width,
            "vector_quantization_hidden_dimension": dim,
        }
    model = Qwen3TTSForConditionalGeneration(Qwen3TTSConfig(**model_config))
    return model, Qwen3TTSTokenizerV2Model(Qwen3TTSTokenizerV2Config(**codec_config))


def layout(model_config, codec_config):
    """The names and shapes of both files' tensors."""
    import torch

    with torch.device("meta"):
        parts = build(model_config, codec_config)
    return [{name: [*each.shape] for name, each in part.state_dict().items()} for part in parts]


def randomise(module, seed):
    """As they are built, codebooks are zero and scales are tiny, which would hide mistakes."""
    import torch

    torch.manual_seed(seed)
    for name, tensor in module.state_dict().items():
        noise = torch.randn(tensor.shape)
        if name.endswith(("bias", "alpha", "beta")):
            tensor.copy_(noise / (100 if name.startswith("encoder.") else 10))
        elif tensor.dim() == 1:
            tensor.copy_(noise.abs() / 4 + 0.75)
        elif name.endswith("embed_sum"):
            tensor.copy_(torch.nn.functional.normalize(noise) / 10)
        elif "embedding" in name:
            tensor.copy_(noise / 2)
        else:
            gain = 0.01 if name == "decoder.decoder.6.conv.weight" else 1
            tensor.copy_(gain * noise / tensor[0].numel() ** 0.5)


def write(folder, model_config, codec_config, texts, dtype="float32"):
    """Save a model in the published layout, with a vocabulary that is learned from `texts`."""
    import torch
    from tokenizers import ByteLevelBPETokenizer
    from transformers import EncodecFeatureExtractor, Qwen2TokenizerFast, modeling_utils

    (folder := Path(folder)).mkdir(exist_ok=True)
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator([*texts, *["assistant"] * 99], 500, 1, show_progress=False)
    tokenizer = Qwen2TokenizerFast(*learner.save_model(str(folder)))
    tokenizer.add_special_tokens({"additional_special_tokens": [*MARKS.values()]})
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.json").unlink()
    ids = {f"{key}_token_id": tokenizer.convert_tokens_to_ids(MARKS[key]) for key in MARKS}
    model_config["talker_config"]["text_vocab_size"] = len(tokenizer)
    with modeling_utils.no_init_weights():
        model, codec = build(model_config | ids, codec_config)
    for seed, (part, home) in enumerate(
        {model: folder, codec: folder / "speech_tokenizer"}.items()
    ):
        randomise(part, seed)
        kind = type(part.config)
        with mock.patch.object(kind, "to_diff_dict", kind.to_dict):  # it fails on its own defaults
            part.to(getattr(torch, dtype)).save_pretrained(home)
    EncodecFeatureExtractor(sampling_rate=24_000).save_pretrained(folder / "speech_tokenizer")
    # As in the published files. The class writes keys here that it then refuses to read.
    config = json.loads((folder / "config.json").read_text())
    config["speaker_encoder_config"] = model_config["speaker_encoder_config"]
    (folder / "config.json").write_text(json.dumps(config))


def load(folder, dtype="float32"):
    import torch
    from qwen_tts import Qwen3TTSModel

    makers = Qwen3TTSModel.from_pretrained(folder, dtype=getattr(torch, dtype))
    # It asks for a repair that is meant for Mistral's tokenizers, and would replace Qwen's pattern.
    makers.processor = type(makers.processor).from_pretrained(folder)
    return makers


def speak(folder, method, arguments, frames, saved):
    """Call one of the package's three methods, and save its greedy codes and its waveform."""
    import numpy as np

    makers, drawn = load(folder), []
    if clip := arguments.pop("clip", None):
        samples, text = np.load(clip), arguments.pop("ref_text", None)
        heard = np.pad(samples, (0, arguments.pop("pause_samples", 0)))
        [voice] = makers.create_voice_clone_prompt(
            (heard, 24_000), text, x_vector_only_mode=not text
        )
        voice.ref_spk_embedding = makers.model.extract_speaker_embedding(samples, 24_000)
        arguments["voice_clone_prompt"] = [voice]
    generate = makers.model.generate
    makers.model.generate = lambda **keys: drawn.append(generate(**keys)) or drawn[0]
    [sound], _ = getattr(makers, method)(**arguments, **GREEDY, max_new_tokens=frames + 1)
    np.savez(saved, codes=drawn[0][0][0].numpy(), sound=sound)


def time_frames(folder, dtype, threads, text, rows, frames):
    """For each count of rows in a batch, the seconds of each frame in the Talker, and in the codec.

    The Talker's leave out the prompt. The codec decodes all the frames at once, as is its way.
    """
    import torch

    torch.set_num_threads(threads)
    makers, marks, results = load(folder, dtype), [], {}
    makers.model.talker.codec_head.register_forward_hook(lambda *_: marks.append(time.monotonic()))
    for count in rows:
        marks.clear()
        codes, _ = makers.model.generate(
            makers._tokenize_texts([makers._build_assistant_text(text)] * count),
            languages=["english"] * count,
            speakers=["ryan"] * count,
            max_new_tokens=frames + 1,
        )
        assert {len(each) for each in codes} == {frames}
        began = time.monotonic()
        makers.model.speech_tokenizer.decode([{"audio_codes": each} for each in codes])
        talker_s = [after - before for before, after in pairwise(marks)]
        results[count] = talker_s, [(time.monotonic() - began) / frames]
    return results


if __name__ == "__main__":
    import_makers()
    print(json.dumps([globals()[name](*arguments) for name, *arguments in json.load(sys.stdin)]))
