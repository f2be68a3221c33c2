"""From a conversation to a model's tokens: its chat template, and what fits its context."""

import json
import re
from collections.abc import Sequence
from datetime import date
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from duplex.pipeline.payloads import Message
from duplex.pipeline.stage import StageError
from stages.hub import ModelFiles

_TEMPLATE_TOKENS_PER_MESSAGE = 6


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
        self._size = lru_cache(maxsize=4096)(self._count)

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
        """The leading instructions and the latest turns, in about `budget` tokens.

        Dropping a turn invalidates the KV of all that follows, so turns go in large steps, and by
        preference when a reply has just ended: the rest is then read again while the caller speaks.
        The cuts depend only on the messages up to them, so they stay put as the history grows.
        """
        pinned = 1 if messages and messages[0].role == "system" else 0
        budget -= sum(self._size(message.text) for message in messages[:pinned])
        first, used = pinned, 0
        for last in range(pinned, len(messages)):
            used += self._size(messages[last].text)
            if used > (budget * 7 // 8 if messages[last].role == "assistant" else budget):
                while first < last and (used > budget // 2 or messages[first].role != "user"):
                    used -= self._size(messages[first].text)
                    first += 1
        return [*messages[:pinned], *messages[first:]]

    def _count(self, text: str) -> int:
        return len(self.tokenizer.encode(text)) + _TEMPLATE_TOKENS_PER_MESSAGE

    def _as_plain_text(self, text: str) -> str:
        """Break up control tokens, so that a caller cannot close a turn or speak as the system."""
        return self._special.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token or "")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
