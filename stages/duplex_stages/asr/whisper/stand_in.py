"""`duplex check --random` writes a Whisper of a published size, with random weights."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from duplex_stages.stand_in_tokenizer import stand_in_tokenizer

_HEAD_SIZE, _TIMESTAMPS = 64, 1501
_END, _START = "<|endoftext|>", "<|startoftranscript|>"
_TASKS = "translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"


class WhisperSize(NamedTuple):
    """A `WhisperSize` holds all in which the published models differ."""

    width: int
    encoder_layers: int
    decoder_layers: int
    mel_bins: int = 80
    languages: int = 99


_SIZES = {
    "tiny": WhisperSize(384, 4, 4),
    "base": WhisperSize(512, 6, 6),
    "small": WhisperSize(768, 12, 12),
    "medium": WhisperSize(1024, 24, 24),
    "large-v2": WhisperSize(1280, 32, 32),
    "large-v3": WhisperSize(1280, 32, 32, 128, 100),
    "large-v3-turbo": WhisperSize(1280, 32, 4, 128, 100),
}


def published_size(model: str) -> WhisperSize | None:
    named = re.fullmatch(r"openai/whisper-(.+?)(\.en)?", model)
    return _SIZES.get(named[1]) if named else None


def write_random(size: WhisperSize, folder: Path, *, multilingual: bool) -> None:
    import torch
    import transformers
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    languages = [f"<|{code}|>" for code in LANGUAGES][: size.languages]
    special = [_END, _START, *languages, *(f"<|{task}|>" for task in _TASKS)]
    special += [f"<|{step * 0.02:.2f}|>" for step in range(_TIMESTAMPS)]
    tokenizer = stand_in_tokenizer(50_256 + multilingual + len(special), special)
    end, heads = tokenizer.token_to_id(_END), size.width // _HEAD_SIZE
    shape = {
        "vocab_size": tokenizer.get_vocab_size(),
        "num_mel_bins": size.mel_bins,
        "d_model": size.width,
        "encoder_layers": size.encoder_layers,
        "decoder_layers": size.decoder_layers,
        "decoder_start_token_id": tokenizer.token_to_id(_START),
    } | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end)
    for half in ("encoder", "decoder"):
        shape |= {f"{half}_attention_heads": heads, f"{half}_ffn_dim": 4 * size.width}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("whisper", **shape)
    model = transformers.AutoModelForSpeechSeq2Seq.from_config(config)  # type: ignore[no-untyped-call]
    model.half().save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    generation: dict[str, object] = {"suppress_tokens": [], "begin_suppress_tokens": [end]}
    if multilingual:
        generation["lang_to_id"] = {each: tokenizer.token_to_id(each) for each in languages}
    (folder / "generation_config.json").write_text(json.dumps(generation))
