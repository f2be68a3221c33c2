"""From a conversation to a model's tokens: its chat template, and what fits its context."""

import json
import re
from collections.abc import Sequence
from datetime import date
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from duplex.pipeline.payloads import Message
from duplex.pipeline.stage import StageError
from stages.cascade.history import latest_turns, pinned_count
from stages.hub import ModelFiles

_TEMPLATE_TOKENS_PER_MESSAGE = 6
_MOST_CHARS_PER_TOKEN = 8
_MOST_SIZES = 65536


class Chat:
    def __init__(self, files: ModelFiles) -> None:
        with files.reading("tokenizer.json") as path:
            self.tokenizer = Tokenizer.from_file(str(path))
        with files.reading("tokenizer_config.json") as path:
            config = json.loads(path.read_bytes())
        self._names = {key: _content(config.get(key)) for key in ("bos_token", "eos_token")}
        self.stop_tokens = {self.tokenizer.token_to_id(self._names["eos_token"])}
        if files.find("generation_config.json"):
            with files.reading("generation_config.json") as path:
                ends = json.loads(path.read_bytes()).get("eos_token_id")
            self.stop_tokens.update(ends if isinstance(ends, list) else [ends])

        source = config.get("chat_template")
        if not isinstance(source, str):
            source = files.get("chat_template.jinja").read_text(encoding="utf-8")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._template = environment.from_string(
            source, {"raise_exception": _refuse, "strftime_now": lambda f: date.today().strftime(f)}
        )
        added = self.tokenizer.get_added_tokens_decoder().values()
        special = "|".join(re.escape(token.content) for token in added if token.special)
        self._special = re.compile(special or "(?!)")
        self._sizes: dict[int, int] = {}

    def encode(self, messages: Sequence[Message], *, answer: bool) -> list[int]:
        """Tokens for `messages`, followed if `answer` by the opening of the assistant's turn."""
        turns = [{"role": m.role, "content": self._as_plain_text(m.text)} for m in messages]
        try:
            text = self._template.render(
                messages=turns, add_generation_prompt=answer, enable_thinking=False, **self._names
            )
        except TemplateError as error:
            raise StageError(f"the model's chat template refuses this history: {error}") from error
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False).ids
        return tokens

    def fit(self, messages: Sequence[Message], budget: int) -> list[Message]:
        """The instructions and the latest turns, in about `budget` tokens."""
        pinned = pinned_count(messages)
        budget -= sum(self._size(message.text) for message in messages[:pinned])
        messages = [*messages[:pinned], *(self._tail(each, budget) for each in messages[pinned:])]
        return latest_turns(messages, budget, self._size)

    def _tail(self, message: Message, budget: int) -> Message:
        """A message too long to fit by itself loses its oldest words, as the history does."""
        if self._size(text := message.text[-_MOST_CHARS_PER_TOKEN * budget :]) > budget > 0:
            kept = self.tokenizer.encode(text).offsets[-max(1, budget // 2) :]
            text = text[kept[0][0] :]
        return Message(message.role, text)

    def _size(self, text: str) -> int:
        """Remembered by hash, so that no caller's words are kept."""
        if (size := self._sizes.pop(hash(text), None)) is None:
            size = len(self.tokenizer.encode(text)) + _TEMPLATE_TOKENS_PER_MESSAGE
        self._sizes[hash(text)] = size
        if len(self._sizes) > _MOST_SIZES:
            del self._sizes[next(iter(self._sizes))]
        return size

    def _as_plain_text(self, text: str) -> str:
        """Break up control tokens, so that a caller cannot close a turn or speak as the system."""
        return self._special.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token or "")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
