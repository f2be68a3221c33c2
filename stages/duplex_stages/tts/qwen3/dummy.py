"""The dummy is a Qwen3-TTS with random weights, tiny or at a published size, and no files."""

import math
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers
from torch import Tensor

from duplex_stages.nn.weights import RandomWeights
from duplex_stages.qwen_speech.tokenizer import byte_pair_tokenizer
from duplex_stages.tts.qwen3.config import MODEL_TYPES, SPEAKERS, Qwen3TalkerConfig

Table = dict[str, Any]
_END_CODE = 2150
_LANGUAGES = {"english": 2050, "german": 2053, "spanish": 2054, "chinese": 2055, "japanese": 2058}
_LANGUAGES |= {"french": 2061, "korean": 2064, "russian": 2069, "italian": 2070, "portuguese": 2071}


def _layers(depth: int, width: int, inner: int, heads: int, head_dim: int) -> Table:
    sizes = {"num_hidden_layers": depth, "hidden_size": width, "intermediate_size": inner}
    return sizes | {"num_attention_heads": heads, "head_dim": head_dim}


def model_config(config: Qwen3TalkerConfig) -> Table:
    is_full, width = config.random_size == "full", 1024 if config.is_small else 2048
    talker = _layers(28, width, 3 * width, 16, 128) if is_full else _layers(2, 32, 48, 4, 8)
    predictor = _layers(5, 1024, 3072, 16, 128) if is_full else _layers(1, 16, 24, 4, 8)
    both = {"num_key_value_heads": talker["num_attention_heads"] // 2, "rope_theta": 1e6}
    both |= {"max_position_embeddings": 32_768, "num_code_groups": 16}
    talker |= both | {
        "vocab_size": 3072,
        "text_vocab_size": 151_936 if is_full else 320,
        "text_hidden_size": 2048 if is_full else 48,
        "codec_pad_id": 2148,
        "codec_bos_id": 2149,
        "codec_eos_token_id": _END_CODE,
        "codec_think_id": 2154,
        "codec_nothink_id": 2155,
        "codec_think_bos_id": 2156,
        "codec_think_eos_id": 2157,
        "codec_language_id": _LANGUAGES | {"sichuan_dialect": 2062, "beijing_dialect": 2074},
        "spk_id": {name: 3000 + at for at, name in enumerate(SPEAKERS)},
        "spk_is_dialect": dict.fromkeys(SPEAKERS, False)
        | {"eric": "sichuan_dialect", "dylan": "beijing_dialect"},
        "code_predictor_config": predictor | both | {"vocab_size": 2048},
    }
    narrow = {"enc_channels": [16, 16, 16, 16, 48], "enc_attention_channels": 8}
    marks = "im_start", "im_end", "tts_pad", "tts_bos", "tts_eos"
    return {f"{mark}_token_id": 315 + at for at, mark in enumerate(marks)} | {
        "model_type": "qwen3_tts",
        "tts_model_type": MODEL_TYPES[config.task],
        "tts_model_size": "0b6" if config.is_small else "1b7",
        "talker_config": talker,
        "speaker_encoder_config": {"enc_dim": talker["hidden_size"]} | ({} if is_full else narrow),
    }


def codec_config(size: str) -> Table:
    is_full = size == "full"
    decoder = _layers(8, 512, 1024, 16, 64) if is_full else _layers(2, 16, 24, 2, 16)
    widths = (512, 1024, 1536) if is_full else (8, 24, 32)
    decoder |= dict(zip(("codebook_dim", "latent_dim", "decoder_dim"), widths, strict=True))
    decoder |= {"codebook_size": 2048, "num_quantizers": 16, "sliding_window": 72}
    encoder = _layers(1, 32, 48, 2, 16) | {"num_filters": 2, "codebook_dim": 8}
    return {
        "model_type": "qwen3_tts_tokenizer_12hz",
        "input_sample_rate": 24_000,
        "output_sample_rate": 24_000,
        "decoder_config": decoder | {"upsampling_ratios": [2, 2], "upsample_rates": [8, 5, 4, 3]},
        "encoder_config": {} if is_full else encoder,
    }


def tokenizer() -> Tokenizer:
    """It has a token for each byte, so that a frame for each token is about the pace of speech."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    return byte_pair_tokenizer({piece: at for at, piece in enumerate(alphabet)}, [])


class DummyWeights(RandomWeights):
    """`DummyWeights` are random, but the speech ends with its text and is no louder than speech."""

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = super().take(name, *shape)
        if name == "talker.model.codec_embedding.weight":
            tensor[:, 0] = 2 * math.sqrt(shape[1])  # a channel that is always high
        elif name == "talker.codec_head.weight":
            tensor[:, 0] = 0
            tensor[_END_CODE, 0] = 40 / math.sqrt(shape[1])
        elif name.endswith(("alpha", "beta")):
            tensor -= 1  # they are logarithms
        elif name.endswith("block.1.conv.weight"):
            tensor *= math.sqrt(shape[2] / 4)  # an output has 2 taps of each input, not all
        elif name.endswith("conv2.conv.weight"):
            tensor /= 4
        elif name == "decoder.decoder.6.conv.weight":
            tensor /= 50
        return tensor
