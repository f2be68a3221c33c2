"""Random MiniCPM-o checkpoints in the published layout, made of transformers' classes."""

import itertools
import json
import math
import os
import shutil

import soundfile
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionTransformer
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from duplex_stages.minicpmo import dummy

REAL = os.environ.get("DUPLEX_MINICPMO")
"""A folder or a name on the hub. If it is set, the parity tests use these weights."""
_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)


def projector(inputs, width):
    return nn.ModuleDict({"linear1": nn.Linear(inputs, width), "linear2": nn.Linear(width, width)})


def reference_thinker(config):
    sizes = {key: config[key] for key in (*_SIZES, "head_dim", "vocab_size", "rope_theta")}
    audio = {key: value for key, value in config["audio_config"].items() if key != "model_type"}
    return {
        "llm": transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes)),
        "apm": WhisperEncoder(transformers.WhisperConfig(**audio)),
        "audio_projection_layer": projector(audio["d_model"], config["hidden_size"]),
    }


def reference_vision(config):
    """Idefics2 has the same SigLIP. No library has the resampler, so this holds only its parts."""
    sizes, width = dict(config["vision_config"]), config["hidden_size"]
    sizes.pop("model_type", None)
    sizes["num_hidden_layers"] -= config["drop_vision_last_layer"]
    resampler = nn.ModuleDict(
        {
            "kv_proj": nn.Linear(sizes["hidden_size"], width, bias=False),
            "attn": nn.MultiheadAttention(width, max(1, width // 128)),
            **{name: nn.LayerNorm(width, 1e-6) for name in ("ln_q", "ln_kv", "ln_post")},
        }
    )
    resampler.query = nn.Parameter(torch.empty(64, width))
    resampler.proj = nn.Parameter(torch.empty(width, width))
    siglip = Idefics2VisionTransformer(transformers.Idefics2VisionConfig(**sizes))
    return {"vpm": siglip, "resampler": resampler}


def reference_talker(speech, vocab_size=32):
    width, codes = speech["hidden_size"], speech["num_audio_tokens"]
    llama = transformers.LlamaConfig(**{key: speech[key] for key in _SIZES}, vocab_size=vocab_size)
    head = nn.utils.parametrizations.weight_norm(nn.Linear(width, codes, bias=False))
    return nn.ModuleDict(
        {
            "model": transformers.LlamaModel(llama),
            "emb_text": nn.Embedding(speech["num_text_tokens"], width),
            "emb_code": nn.ModuleList([nn.Embedding(codes, width)]),
            "head_code": nn.ModuleList([head]),
            "projector_semantic": projector(speech["llm_dim"], width),
            "projector_spk": projector(speech["llm_dim"], width),
        }
    )


def write_random(folder, *, takes_turns=False, dtype=torch.float32, **changes):
    """Write all but the vocoder's files, at the dummy's size unless `changes` to its config say.

    With `takes_turns` the weights are bent as the dummy's are. Returns the config.
    """
    config = _changed(dummy.CONFIG, changes)
    with torch.device("meta"):
        parts = reference_thinker(config) | {"tts": reference_talker(config["tts_config"])}
        model = nn.ModuleDict(parts | reference_vision(config))
    generator, bend = torch.Generator().manual_seed(0), dummy.DummyWeights(0).bend
    shards = {"thinker.safetensors": {}, "talker.safetensors": {}}
    for name, empty in model.state_dict().items():
        tensor = torch.randn(empty.shape, generator=generator)
        if tensor.ndim > 1:
            tensor /= math.sqrt(tensor[0].numel())
        else:
            tensor = 0.1 * tensor + name.endswith("weight")
        shard = shards[f"{'talker' if name.startswith('tts.') else 'thinker'}.safetensors"]
        shard[name] = (bend(name, tensor) if takes_turns else tensor).to(dtype)
    folder.mkdir(parents=True, exist_ok=True)
    _save(folder, shards)
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = dummy.vocabulary()
    vocabulary.tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bad_token_ids": vocabulary.barred}))
    return config


def write_default_clip(folder, samples=(0.0,) * 1600):
    (folder / "assets").mkdir(exist_ok=True)
    soundfile.write(folder / "assets/HT_ref_audio.wav", samples, 16000)


def rewrite(folder, change):
    """Put the tensors that `change(name, tensor)` returns, by name, in place of each."""
    shards = {}
    for path in folder.glob("*.safetensors"):
        changed = [change(name, each.clone()) for name, each in load_file(path).items()]
        shards[path.name] = {name: each for group in changed for name, each in group.items()}
    _save(folder, shards)


def _save(folder, shards):
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    homes = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def quantize_thinker(folder, twin, granularity="block", **scheme):
    """Make the Thinker's projections FP8, and in the copy `twin` what those stand for."""
    shutil.copytree(folder, twin)

    def split(weight):
        rows, columns = weight.shape
        high, wide = {"tensor": (rows, columns), "channel": (1, columns)}.get(granularity, (24, 40))
        codes, meant = weight.to(torch.float8_e4m3fn), weight.clone()
        scales = torch.empty(math.ceil(rows / high), math.ceil(columns / wide))
        for row, column in itertools.product(*map(range, scales.shape)):
            tile = slice(row * high, (row + 1) * high), slice(column * wide, (column + 1) * wide)
            scales[row, column] = scale = weight[tile].abs().max() / 448
            codes[tile] = (weight[tile] / scale).to(codes.dtype)
            meant[tile] = codes[tile].float() * scale
        return codes, scales.squeeze() if granularity == "tensor" else scales, meant

    def is_quantized(name):
        return name.startswith("llm.") and name.endswith("_proj.weight")

    def quantized(name, tensor):
        if not is_quantized(name):
            return {name: tensor}
        codes, scales, _ = split(tensor)
        if granularity == "block":
            return {name: codes, f"{name}_scale_inv": scales}
        input_scale = name.replace("weight", "input_scale")
        return {name: codes, f"{name}_scale": scales, input_scale: torch.tensor(1.0)}

    rewrite(folder, quantized)
    rewrite(twin, lambda name, tensor: {name: split(tensor)[2] if is_quantized(name) else tensor})
    block = {"weight_block_size": [24, 40]} if granularity == "block" else {}
    usual = {"quant_method": "fp8", "block_name_to_quantize": "llm.model.layers", **block}
    reconfigure(folder, quantization_config=scheme or usual)


def reconfigure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(_changed(json.loads(path.read_text()), changes)))


def _changed(config, changes):
    return config | {
        key: config.get(key, {}) | value if isinstance(value, dict) else value
        for key, value in changes.items()
    }
