"""A Qwen2.5-Omni Thinker with random weights, a tokenizer of bytes and a template of our own."""

import json

import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MARKS = {
    "audio_token": "<|AUDIO|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
    "image_token": "<|IMAGE|>",
    "video_token": "<|VIDEO|>",
    "vision_bos_token": "<|vision_bos|>",
    "vision_eos_token": "<|vision_eos|>",
}
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>"
    "{% elif part.type == 'image' %}<|vision_bos|><|IMAGE|><|vision_eos|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(folder):
    """Write the checkpoint. Return transformers' model and processor, which are the reference."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({each: at for at, each in enumerate(letters)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_special_tokens(["<|im_start|>", "<|im_end|>", *MARKS.values()])
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=bytewise,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        extra_special_tokens=MARKS,
    )
    processor = hf.Qwen2_5OmniProcessor(
        hf.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 448 * 448}),
        hf.Qwen2VLVideoProcessor(),
        hf.WhisperFeatureExtractor(feature_size=128),
        tokenizer,
        TEMPLATE,
    )
    processor.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()  # the published model has the older kind of file
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))

    ids = {name: bytewise.token_to_id(mark) for name, mark in MARKS.items()}
    wide = {"initializer_range": 0.2}  # or the reply would hardly depend on the prompt
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
    thinker = {
        "audio_config": wide
        | {"encoder_layers": 1, "encoder_attention_heads": 2, "d_model": 64}
        | {"encoder_ffn_dim": 64, "output_dim": 128},
        "vision_config": wide
        | {"depth": 1, "hidden_size": 64, "num_heads": 2, "intermediate_size": 64}
        | {"out_hidden_size": 128, "fullatt_block_indexes": [0]},
        "text_config": wide
        | {"vocab_size": bytewise.get_vocab_size(), "hidden_size": 128, "intermediate_size": 128}
        | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
        | {"rope_parameters": rope, "tie_word_embeddings": False},
        "audio_token_index": ids["audio_token"],
        "image_token_index": ids["image_token"],
        "video_token_index": ids["video_token"],
        "audio_start_token_id": ids["audio_bos_token"],
        "audio_end_token_id": ids["audio_eos_token"],
        "vision_start_token_id": ids["vision_bos_token"],
        "vision_end_token_id": ids["vision_eos_token"],
    }
    config = hf.Qwen2_5OmniConfig(thinker_config=thinker | wide, enable_audio_output=False)
    config.architectures = ["Qwen2_5OmniModel"]
    config.save_pretrained(folder)
    torch.manual_seed(0)
    model = hf.Qwen2_5OmniThinkerForConditionalGeneration(config.thinker_config).eval()
    with torch.no_grad():  # it writes only letters, so that its text shows each of its tokens
        is_letter = [each.isascii() and each.isalpha() for each in letters]
        model.lm_head.weight[[at for at, yes in enumerate(is_letter) if not yes]] = 0
        model.lm_head.weight[len(letters) :] = 0
    weights = {f"thinker.{name}": value for name, value in model.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    return model, processor
