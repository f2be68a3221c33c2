"""From a conversation to a model's tokens: its chat template, and what fits its context."""

import json
import re
from collections.abc import Sequence
from datetime import date
from typing import Any, NoReturn

import msgspec
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from duplex.pipeline.payloads import Message, Tool, ToolCall
from duplex.pipeline.stage import StageError
from stages.cascade.history import latest_turns, pinned_count
from stages.cascade.tool_calls import CLOSE_TAG, OPEN_TAG
from stages.cascade.tool_turns import arguments_of, native_tools, native_turns, plain_turns
from stages.hub import ModelFiles
from stages.lru import LruCache
from stages.nn.shelf import common_length

_TEMPLATE_TOKENS_PER_MESSAGE = 6
_MOST_CHARS_PER_TOKEN = 8
_MOST_SIZES = 65536
_LEAST_BUDGET = 32
_TOOL_TAGS = (OPEN_TAG, CLOSE_TAG, "<tool_response>", "</tool_response>", "<tools>", "</tools>")


class CallSyntax(msgspec.Struct, frozen=True):
    """How a model begins a call: `opening`, then {"name": ..., "<key>": {...}}."""

    opening: str
    key: str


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
        environment.filters["tojson"] = _to_json
        self._template = environment.from_string(
            source, {"raise_exception": _refuse, "strftime_now": lambda f: date.today().strftime(f)}
        )
        added = self.tokenizer.get_added_tokens_decoder().values()
        controls = [each.content for each in added if each.special or each.content[0] in "<["]
        self._controls = re.compile("|".join(map(re.escape, [*controls, *_TOOL_TAGS])))
        self._sizes = LruCache[int](_MOST_SIZES)
        self._preamble: tuple[bytes, list[int]] = b"", []  # the last: most callers share one
        native = self._native_syntax()
        self.knows_tools = native is not None
        self.call_syntax = native or CallSyntax(f"{OPEN_TAG}[", "arguments")

    def encode(
        self, messages: Sequence[Message], *, answer: bool, tools: Sequence[Tool] = ()
    ) -> list[int]:
        """Tokens for `messages`, followed if `answer` by the opening of the assistant's turn."""
        text = self._render(messages, tools, answer=answer, native=self.knows_tools)
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False).ids
        return tokens

    def preamble(self, instructions: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        """The tokens that every conversation with these instructions and tools begins with."""
        key = msgspec.msgpack.encode((instructions, tools))
        if key != self._preamble[0]:
            first, second = (
                self.encode([*instructions, Message("user", text)], answer=False, tools=tools)
                for text in "a1"
            )
            self._preamble = key, first[: common_length(first, second)]
        return self._preamble[1]

    def fit(
        self,
        messages: Sequence[Message],
        budget: int,
        tools: Sequence[Tool] = (),
        history_budget: int | None = None,
    ) -> list[Message]:
        """The instructions and the latest turns, which with `tools` take about `budget` tokens.

        `history_budget` drops old turns sooner than that, but shortens no message.
        """
        pinned = pinned_count(messages)
        budget -= sum(self._size(message.text) for message in messages[:pinned])
        if tools:
            offer = self._render([Message("user", "")], tools, answer=True, native=self.knows_tools)
            budget -= self._size(offer)
        budget = max(budget, _LEAST_BUDGET)
        shortened, results = [*messages[:pinned]], 1
        for message in messages[pinned:]:
            results = len(message.calls) or results
            if message.role == "tool":
                text = self._head(message.text, budget // (2 * results))
            else:
                text = self._tail(message.text, budget)
            shortened.append(msgspec.structs.replace(message, text=text))
        return latest_turns(shortened, min(budget, history_budget or budget), self._size)

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Tool], *, answer: bool, native: bool
    ) -> str:
        messages = [self._as_plain_message(message) for message in messages]
        tools = [Tool(*self._as_plain([t.name, t.description, t.parameters])) for t in tools]
        try:
            return self._template.render(
                messages=native_turns(messages) if native else plain_turns(messages, tools),
                tools=native_tools(tools) if native and tools else None,
                add_generation_prompt=answer,
                enable_thinking=False,
                **self._names,
            )
        except (TemplateError, TypeError) as error:
            raise StageError(f"the model's chat template refuses this history: {error}") from error

    def _native_syntax(self) -> CallSyntax | None:
        """None unless the template shows tools and results, and writes calls that we can read."""
        tool, call = Tool("probe", "PURPOSE", {"type": "object"}), ToolCall("probe", '{"a": 1}')
        history = [Message("user", "?"), Message("assistant", "", (call,)), Message("tool", "GOT")]
        try:
            asked = self._render(history[:1], [tool], answer=False, native=True)
            whole = self._render(history, [tool], answer=False, native=True)
        except StageError:
            return None
        written = whole[len(asked) :]
        body = r'\{"name": "probe", "(arguments|parameters)": \{"a": 1}}'
        found = re.search(rf"({OPEN_TAG}[\s\[]*)?{body}", written)
        if not (found and tool.description in asked and history[-1].text in written):
            return None
        return CallSyntax(*found.groups(default=""))

    def _tail(self, text: str, budget: int) -> str:
        """A message too long to fit by itself loses its oldest words, as the history does."""
        if self._size(text := text[-_MOST_CHARS_PER_TOKEN * budget :]) > budget:
            return text[self.tokenizer.encode(text).offsets[-(budget // 2) :][0][0] :]
        return text

    def _head(self, text: str, budget: int) -> str:
        """A result too long for its share loses its end, as the best of a list comes first."""
        budget = max(budget, _LEAST_BUDGET // 2)
        if self._size(text := text[: _MOST_CHARS_PER_TOKEN * budget]) > budget:
            return text[: self.tokenizer.encode(text).offsets[:budget][-1][1]]
        return text

    def _size(self, text: str) -> int:
        """Remembered by hash, so that no caller's words are kept."""
        if (size := self._sizes.find(hash(text))) is None:
            size = len(self.tokenizer.encode(text)) + _TEMPLATE_TOKENS_PER_MESSAGE
            self._sizes.keep(hash(text), size)
        return size

    def _as_plain_message(self, message: Message) -> Message:
        calls = tuple(
            ToolCall(self._as_plain(call.name), _to_json(self._as_plain(arguments_of(call))))
            for call in message.calls
        )
        return Message(message.role, self._as_plain(message.text), calls)

    def _as_plain(self, value: Any) -> Any:
        """Break up control tokens, so that a caller cannot close a turn or speak as the system."""
        match value:
            case str():
                return self._controls.sub(lambda hit: f"{hit[0][0]}\u200b{hit[0][1:]}", value)
            case list():
                return [self._as_plain(each) for each in value]
            case dict():
                return {self._as_plain(key): self._as_plain(each) for key, each in value.items()}
        return value


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Models are trained on plain JSON. Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token or "")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
