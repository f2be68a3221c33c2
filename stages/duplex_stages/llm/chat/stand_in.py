"""`duplex check --random` writes a bundled config's language model, with random weights."""

import json
from pathlib import Path
from typing import NamedTuple

from duplex_stages.stand_in_tokenizer import stand_in_tokenizer

_START, _END = "<|im_start|>", "<|im_end|>"
_TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ChatSize(NamedTuple):
    """A `ChatSize` holds a model's sizes, under their names in config.json."""

    model_type: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    max_position_embeddings: int


PUBLISHED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ChatSize("llama", 576, 1536, 30, 9, 3, 64, 49152, 8192),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ChatSize("llama", 960, 2560, 32, 15, 5, 64, 49152, 8192),
    "Qwen/Qwen3-4B-Instruct-2507": ChatSize("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, 262144),
}


def write_random(size: ChatSize, folder: Path, *, weights: bool) -> None:
    """An engine that makes up weights of its own needs no `weights`."""
    import torch
    import transformers

    tokenizer = stand_in_tokenizer(size.vocab_size, [_START, _END])
    tokenizer.save(str(folder / "tokenizer.json"))
    table = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(table | {"chat_template": _TEMPLATE}))
    config = transformers.AutoConfig.for_model(
        **size._asdict(),
        architectures=[f"{size.model_type.title()}ForCausalLM"],
        dtype="bfloat16",
        eos_token_id=tokenizer.token_to_id(_END),
        tie_word_embeddings=True,
    )
    config.save_pretrained(folder)
    if weights:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
        model.save_pretrained(folder)
