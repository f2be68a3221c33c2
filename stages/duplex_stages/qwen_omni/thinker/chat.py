"""The checkpoint's chat template writes the prompt, and sound and pictures are then filled in."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from duplex.stage.contract import StageError
from duplex.stage.payloads import AudioPart, ImagePart, Media, Message, Prompt, Tool
from duplex_stages.hub import ModelFiles
from duplex_stages.llm.chat.template import Chat
from duplex_stages.qwen_omni.thinker.media import Medium
from duplex_stages.qwen_speech.tokenizer import load_tokenizer

_PLACEHOLDERS: dict[type, str] = {
    AudioPart: "<|audio_start|><|audio_pad|><|audio_end|>",
    ImagePart: "<|vision_start|><|image_pad|><|vision_end|>",
}


class OmniChat(Chat):
    """An `OmniChat` gives a `MediaToken` for each position that a clip or a picture takes."""

    # Told not to think, a Qwen3 template opens the reply with an empty thought, which the makers'
    # own prompts for this model do not have.
    _options: ClassVar[dict[str, Any]] = {}

    def __init__(self, files: ModelFiles, grid_of: Callable[[Media], tuple[int, ...]]) -> None:
        super().__init__(files, load_tokenizer(files))
        self._grid_of, self._pads = grid_of, set()
        self.placeholders |= _PLACEHOLDERS
        for text in _PLACEHOLDERS.values():
            if len(tokens := self.tokens(text)) != 3:
                raise StageError(f'the tokenizer of "{files.name}" lacks the tokens {text}')
            self._pads.add(tokens[1])

    def plain_tokens(self, text: str) -> list[int]:
        """The tokens of a text in which nothing is a control token."""
        return self.tokens(self._as_plain(text))

    def encode(
        self, messages: Sequence[Message], *, answer: bool, tools: Sequence[Tool] = ()
    ) -> list[int]:
        media, tokens = iter(Prompt([*messages]).media), list[int]()
        for token in super().encode(messages, answer=answer, tools=tools):
            if token in self._pads:
                tokens += Medium(part := next(media), self._grid_of(part)).tokens()
            else:
                tokens.append(token)
        return tokens
