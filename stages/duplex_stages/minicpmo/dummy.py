"""The dummy is a MiniCPM-o whose random weights are adjusted so that it takes turns."""

import math
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from duplex_stages.minicpmo.vocabulary import SPELLINGS, MiniCPMVocabulary
from duplex_stages.nn.weights import RandomWeights

_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
CONFIG: dict[str, Any] = _DECODER | {
    "model_type": "minicpmo",
    "version": "4.5",
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 320,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "audio_pool_step": 5,
    "audio_chunk_length": 1.0,
    "drop_vision_last_layer": False,
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 980,
        "patch_size": 14,
    },
    "audio_config": {
        "model_type": "whisper",
        "num_mel_bins": 80,
        "d_model": 32,
        "encoder_layers": 2,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 128,
        "max_source_positions": 1500,
    },
    "tts_config": _DECODER
    | {
        "model_type": "minicpmtts",
        "backbone_model": "llama",
        "condition_type": "hidden_text_merge",
        "audio_tokenizer_type": "s3tokenizer",
        "projector_type": "mlp",
        "normalize_projected_hidden": True,
        "num_key_value_heads": 4,
        "max_position_embeddings": 4096,
        "llm_dim": 64,
        "num_text_tokens": 320,
        "num_audio_tokens": 6562,
        "audio_bos_token_id": 318,
        "text_eos_token_id": 319,
    },
}
PUBLISHED: dict[str, Any] = CONFIG | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151748,
    "vision_config": CONFIG["vision_config"]
    | {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
    },
    "audio_config": CONFIG["audio_config"]
    | {
        "d_model": 1024,
        "encoder_layers": 24,
        "encoder_attention_heads": 16,
        "encoder_ffn_dim": 4096,
    },
    "tts_config": CONFIG["tts_config"]
    | {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 20,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "llm_dim": 4096,
        "num_text_tokens": 151748,
    },
}
SIZES = {"tiny": CONFIG, "full": PUBLISHED}
_WORDS = [(f"Ġ{first}", second) for first in "dlmn" for second in "aeio"]
_LOUD = 100.0  # beside a channel of this size, what the layers add is a ripple
_NEVER = -20.0


def vocabulary() -> MiniCPMVocabulary:
    """Bytes, sixteen words and the special tokens."""
    merges = [("Ġ", first) for first in "dlmn"] + _WORDS
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPELLINGS.values(), "<|endoftext|>"])
    return MiniCPMVocabulary(tokenizer, barred=[7, 8])


class DummyWeights(RandomWeights):
    """`DummyWeights` are random, but for a few channels by which an input picks what follows."""

    def __init__(self, seed: int, device: str = "cpu") -> None:
        super().__init__(seed, device)
        stand_in = vocabulary()
        marks = stand_in.marks
        words = {stand_in.token("".join(pair)): 0.0 for pair in _WORDS}
        # A channel each: the tokens that set it, and the logits of those that may come next.
        self._habits: list[tuple[list[int], dict[int, float]]] = [
            ([], {marks.listen: 0.7, marks.speak: 0.0}),  # set by audio
            ([], words),  # set by every token that is not named below
            ([*words], words | {marks.chunk_eos: 2.0, marks.turn_eos: 0.4}),
            ([marks.turn_eos], {marks.chunk_tts_eos: 0.0}),
            ([marks.chunk_tts_eos], {marks.im_end: 0.0}),  # only a turn-based reply gets this far
        ]

    def take(self, name: str, *shape: int) -> Tensor:
        return self.bend(name, super().take(name, *shape))

    def bend(self, name: str, tensor: Tensor) -> Tensor:
        """Change a random tensor of any size, in place."""
        root_width = math.sqrt(tensor.shape[-1])
        loud = _LOUD * root_width / 8
        match name:
            case "audio_projection_layer.linear2.bias":
                tensor[0] = loud
            case "llm.model.embed_tokens.weight":
                tensor[:, 1] = loud
                for channel, (tokens, _) in enumerate(self._habits):
                    tensor[tokens, 1] = 0
                    tensor[tokens, channel] = loud
            case "llm.model.norm.weight" | "tts.model.norm.weight":
                tensor.fill_(1)
            case "llm.lm_head.weight":
                tensor /= 4
                for channel, (_, logits) in enumerate(self._habits):
                    tensor[:, channel] = _NEVER / root_width
                    wanted = tensor.new_tensor([*logits.values()])
                    tensor[list(logits), channel] = wanted / root_width
            case "tts.emb_code.0.weight":
                tensor[:, 0] = 2 * root_width
            case "tts.head_code.0.parametrizations.weight.original0":
                tensor.fill_(1)
            case "tts.head_code.0.parametrizations.weight.original1":
                tensor[:, 0] = 0
                lean = min(1, 6.5 / root_width)  # the last code ends the speech
                tensor[-1] *= math.sqrt(1 - lean**2)
                tensor[-1, 0] = lean
        return tensor
