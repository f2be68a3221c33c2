"""The dummy is Qwen3-Omni with random weights, adjusted so that it says words and then stops."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from duplex_stages.hub import ModelFiles
from duplex_stages.nn.weights import RandomWeights
from duplex_stages.qwen_speech.tokenizer import byte_pair_tokenizer

# Like Qwen3's, it fails if there is no first message.
TEMPLATE = """
{%- set first_role = messages[0].role %}
{%- if tools %}<|im_start|>system
<tools>{{ tools | tojson }}</tools><|im_end|>
{% endif %}
{%- for turn in messages %}<|im_start|>{{ "user" if turn.role == "tool" else turn.role }}
{% if turn.role == "tool" %}<tool_response>{{ turn.content }}</tool_response>
{%- else %}{{ turn.content }}
{%- endif %}
{%- for call in turn.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
_WORDS = [f"Ġ{first}{second}" for first in "dlmn" for second in "aeio"]
_CONTROLS = ["im_start", "im_end", "audio_start", "audio_pad", "audio_end", "vision_start"]
_CONTROLS += ["image_pad", "vision_end", "tts_pad", "tts_bos", "tts_eos"]
_END_CODE = 2150
_LOUD = 8.0  # one channel of every embedding is this many times as long as a usual state

# Each size is given for the tiny model, and then as it is published.
_HEADS = {"num_attention_heads": (4, 16), "head_dim": (16, 128), "rope_theta": 1e6}
_DECODER = _HEADS | {"max_position_embeddings": 65536, "hidden_size": (32, 1024)}
_MIXTURE = _DECODER | {"num_experts": (8, 128), "norm_topk_prob": True}
_MIXTURE |= {"rope_scaling": {"mrope_section": ([4, 2, 2], [24, 20, 20])}}
_SIZES = {
    "thinker_config": {
        "text_config": _MIXTURE
        | {"hidden_size": (48, 2048), "num_hidden_layers": (4, 48), "vocab_size": (320, 152064)}
        | {"num_attention_heads": (4, 32), "num_key_value_heads": (2, 4), "intermediate_size": 768}
        | {"num_experts_per_tok": (3, 8), "moe_intermediate_size": (16, 768)},
        "audio_config": {"num_mel_bins": 128, "n_window": 50, "n_window_infer": 800}
        | {"d_model": (32, 1280), "encoder_layers": (2, 32), "encoder_ffn_dim": (48, 5120)}
        | {"encoder_attention_heads": (2, 20), "downsample_hidden_size": (4, 480)}
        | {"output_dim": (48, 2048)},
        "vision_config": {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
        | {"depth": (3, 27), "hidden_size": (32, 1152), "intermediate_size": (48, 4304)}
        | {"num_heads": (2, 16), "out_hidden_size": (48, 2048)}
        | {"deepstack_visual_indexes": ([0, 1], [8, 16, 24])},
    },
    "talker_config": {
        "text_config": _MIXTURE
        | {"num_hidden_layers": (2, 20), "num_key_value_heads": 2, "vocab_size": 3072}
        | {"num_experts_per_tok": (2, 6), "moe_intermediate_size": (16, 384)}
        | {"intermediate_size": (40, 2048), "shared_expert_intermediate_size": (24, 768)},
        "code_predictor_config": _DECODER
        | {"num_hidden_layers": (1, 5), "num_key_value_heads": (2, 8), "vocab_size": 2048}
        | {"intermediate_size": (48, 3072), "num_code_groups": (4, 16)},
        "num_code_groups": (4, 16),
        "thinker_hidden_size": (48, 2048),
        "accept_hidden_layer": (2, 24),
        "speaker_id": {"chelsie": 2301, "ethan": 2302, "aiden": 2303},
    }
    | {"codec_pad_id": 2148, "codec_bos_id": 2149, "codec_eos_token_id": _END_CODE}
    | {"codec_nothink_id": 2155, "codec_think_bos_id": 2156, "codec_think_eos_id": 2157},
    "code2wav_config": {"codebook_size": 2048, "num_quantizers": (4, 16), "sliding_window": 72}
    | {"hidden_size": (32, 1024), "intermediate_size": (48, 3072), "num_hidden_layers": (2, 8)}
    | {"num_attention_heads": (2, 16), "num_key_value_heads": (2, 16), "decoder_dim": (32, 1536)}
    | {"upsampling_ratios": [2, 2], "upsample_rates": [8, 5, 4, 3]},
}


def config(size: Literal["tiny", "full"]) -> dict[str, Any]:
    """What config.json would hold. Even at full size, the ids are those of our `tokenizer`."""

    def sized(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: sized(each) for key, each in value.items()}
        return value[size == "full"] if isinstance(value, tuple) else value

    spellings = {name: f"<|{name}|>" for name in _CONTROLS if name.startswith(("im_", "tts_"))}
    spellings |= {"user": "user", "assistant": "assistant"}
    ids = {f"{name}_token_id": tokenizer().token_to_id(text) for name, text in spellings.items()}
    return {**sized(_SIZES), **ids}


@cache
def tokenizer() -> Tokenizer:
    """Bytes, sixteen words, two roles and the control tokens."""
    words = [*_WORDS, "user", "assistant"]
    merges = [*{(word[:at], word[at]): None for word in words for at in range(1, len(word))}]
    pieces = sorted(ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    made = byte_pair_tokenizer({piece: at for at, piece in enumerate(pieces)}, merges)
    made.add_special_tokens([f"<|{name}|>" for name in _CONTROLS])
    made.add_tokens(["<tool_call>", "</tool_call>"])
    return made


@contextmanager
def chat_files() -> Iterator[ModelFiles]:
    with TemporaryDirectory() as folder:
        tokenizer().save(f"{folder}/tokenizer.json")
        settings = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        yield ModelFiles(folder)


class DummyWeights(RandomWeights):
    """`DummyWeights` are random, but for a constant channel that serves each head as a bias.

    The layers do not see that channel, so tokens go to different experts as they should.
    """

    def take(self, name: str, *shape: int) -> Tensor:
        tensor, root_width = super().take(name, *shape), math.sqrt(shape[-1])
        match name.split("."):
            case ["thinker" | "talker", "model", "embed_tokens" | "codec_embedding", _]:
                tensor *= root_width
                tensor[:, 0] = _LOUD * root_width
            case ["thinker" | "talker", "model", *_, norm, _] if norm.endswith("layernorm"):
                tensor *= _LOUD
                tensor[0] = 0
            case ["thinker" | "talker", "model", "norm", _]:
                tensor *= _LOUD / 4
                tensor[0] = 1 / root_width
            case ["talker", _, "linear_fc1", "weight"]:
                tensor[:, 0] = 0
            case ["thinker", "lm_head", _]:
                tensor[:, 0] = -20
                tensor[[*map(tokenizer().token_to_id, [*_WORDS, "<|im_end|>"])], 0] = 0
            case ["talker", "codec_head", _]:
                tensor[:, 0] = 0
                tensor[_END_CODE] = 0
                tensor[_END_CODE, 0] = 7.5
            case ["code2wav", "decoder", "6", "conv", "weight"]:
                tensor *= 0.005
        return tensor
