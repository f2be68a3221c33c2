"""transformers writes a Qwen3-Omni with seeded random weights, and prepares its own prompts."""

import json

import torch
import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from duplex.audio.formats import from_pcm16
from duplex.stage.payloads import AudioPart
from duplex.stage.pictures import decode_picture
from duplex_stages.qwen_omni import dummy

PICTURE_TOKENS = 40
# Like the published one, it takes parts, and adds an empty thought if it is told not to think.
TEMPLATE = (
    dummy.TEMPLATE.replace(
        "{%- else %}{{ turn.content }}",
        """{%- elif turn.content is string %}{{ turn.content }}
{%- else %}{% for part in turn.content %}
{%- if part.type == "audio" %}<|audio_start|><|audio_pad|><|audio_end|>
{%- elif part.type == "image" %}<|vision_start|><|image_pad|><|vision_end|>
{%- else %}{{ part.text }}{% endif %}{% endfor %}""",
    )
    + "{% if enable_thinking is false %}<think></think>{% endif %}"
)
_MARKS = {
    "audio_token": "<|audio_pad|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
}


def reference_config(table):
    find = dummy.tokenizer().token_to_id
    ids = {
        "audio_token_id": find("<|audio_pad|>"),
        "image_token_id": find("<|image_pad|>"),
        "audio_start_token_id": find("<|audio_start|>"),
        "vision_start_token_id": find("<|vision_start|>"),
    }
    table["thinker_config"] |= ids
    table["talker_config"] |= ids | {"spatial_merge_size": 2}
    return transformers.Qwen3OmniMoeConfig(**table)


def randomise(model):
    """Routers begin as zeros and scales as almost nothing, which would hide their faults."""
    for name, each in model.named_parameters():
        if name.endswith("bias"):
            each.normal_(0, 0.05)
        elif each.ndim == 1:
            each.normal_(0 if name.endswith(("alpha", "beta")) else 1, 0.15)
        elif "embed_tokens" in name or "embedding" in name:
            each.normal_()
        else:
            each.normal_(0, (each.shape[-1] if "experts" in name else each[0].numel()) ** -0.5)


def write_random(folder):
    """Return the model, having saved it in the published layout: shards, and no tokenizer.json."""
    torch.manual_seed(0)
    model = transformers.Qwen3OmniMoeForConditionalGeneration(
        reference_config(dummy.config("tiny"))
    )
    randomise(model.eval().requires_grad_(False))
    tokenizer = dummy.tokenizer()
    for text, token in tokenizer.get_vocab().items():  # replies are words, and no marks
        if not (len(text) == 3 and text[0] == "Ġ") and text != "<|im_end|>":
            model.thinker.lm_head.weight[token] = 0
    model.thinker.lm_head.weight[tokenizer.get_vocab_size() :] = 0
    model.thinker.lm_head.weight[model.config.im_end_token_id] *= 1.5
    model.talker.codec_head.weight[model.config.talker_config.codec_eos_token_id] *= 1.4
    model.code2wav.decoder[-1].conv.weight *= 0.005  # or most samples would be clamped
    for each in model.talker.parameters():  # as published, so that our fp16 holds them
        each.copy_(each.bfloat16())
    model.save_pretrained(folder, max_shard_size="1MB")
    # Its Talker looks for this in vain when a prompt has both sound and a picture.
    model.talker.config.audio_config = model.thinker.config.audio_config
    tokenizer.model.save(str(folder))
    added = {
        token: {"content": each.content, "special": each.special}
        for token, each in tokenizer.get_added_tokens_decoder().items()
    }
    settings = {"eos_token": "<|im_end|>", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return model


class Processor(transformers.Qwen3OmniMoeProcessor):
    def check_argument_for_proper_class(self, name, argument):
        """It has no processor of video, which would need torchvision."""


def processor_of(folder):
    pixels = {"shortest_edge": 56 * 56, "longest_edge": PICTURE_TOKENS * 32 * 32}
    half = [0.5] * 3
    return Processor(
        Qwen2VLImageProcessorPil(size=pixels, patch_size=16, image_mean=half, image_std=half),
        None,
        transformers.WhisperFeatureExtractor(feature_size=128),
        transformers.Qwen2Tokenizer.from_pretrained(folder, extra_special_tokens=_MARKS),
        TEMPLATE,
    )


def inputs_of(processor, messages):
    audio, images = [], []

    def content(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if isinstance(part, AudioPart):
            audio.append(from_pcm16(part.data))
            return {"type": "audio"}
        images.append(decode_picture(part))
        return {"type": "image"}

    turns = [{"role": each.role, "content": [*map(content, each.parts)]} for each in messages]
    text = processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    return processor(text, audio=audio or None, images=images or None, return_tensors="pt")
