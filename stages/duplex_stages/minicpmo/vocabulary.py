"""MiniCPM-o's vocabulary has special tokens that steer a conversation."""

import json
from collections.abc import Sequence
from typing import NamedTuple, Self

from tokenizers import Tokenizer

from duplex.stage.contract import StageError
from duplex_stages.hub import ModelFiles


class Marks(NamedTuple):
    """`Marks` holds the ids of the special tokens."""

    im_start: int
    im_end: int
    unit: int
    unit_end: int
    audio_start: int
    audio_end: int
    tts_bos: int
    tts_eos: int
    listen: int
    speak: int
    turn_eos: int
    chunk_eos: int
    chunk_tts_eos: int
    tts_pad: int
    image_start: int
    image_end: int
    slice_start: int
    slice_end: int


SPELLINGS = {name: f"<|{name}|>" for name in Marks._fields} | {
    "unit": "<unit>",
    "unit_end": "</unit>",
    "image_start": "<image>",
    "image_end": "</image>",
    "slice_start": "<slice>",
    "slice_end": "</slice>",
}


class MiniCPMVocabulary:
    """A `MiniCPMVocabulary` holds the tokenizer, its special tokens and the barred ones."""

    def __init__(self, tokenizer: Tokenizer, barred: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.barred = barred
        """What the model may not say in a duplex call: the checkpoint's `bad_token_ids`."""
        self.marks = Marks(**{name: self.token(text) for name, text in SPELLINGS.items()})
        tokenizer.encode_special_tokens = True

    @classmethod
    def load(cls, files: ModelFiles) -> Self:
        with files.reading("tokenizer.json") as path:
            tokenizer = Tokenizer.from_file(str(path))
        with files.reading("tokenizer_config.json") as path:
            return cls(tokenizer, json.loads(path.read_bytes()).get("bad_token_ids", []))

    def token(self, piece: str) -> int:
        if (token := self.tokenizer.token_to_id(piece)) is None:
            raise StageError(f"the tokenizer lacks {piece}: is it MiniCPM-o 4.5's?")
        return token

    def encode(self, text: str) -> list[int]:
        """Text stays text: whoever spells a special token gets its letters."""
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)
