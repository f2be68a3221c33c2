"""A model's chat template turns a conversation into tokens, which must fit its context."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import date
from typing import Any, ClassVar, NoReturn

import msgspec
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from duplex.stage.contract import ContextError, StageError
from duplex.stage.payloads import AudioPart, ImagePart, Message, Prompt, Tool, ToolCall
from duplex_stages.hub import ModelFiles
from duplex_stages.llm.chat.call_grammar import LEAD
from duplex_stages.llm.chat.marks import THOUGHT_MARKS
from duplex_stages.llm.chat.tool_calls import CLOSE_TAG, OPEN_TAG, is_mark
from duplex_stages.llm.chat.turns import (
    arguments_of,
    in_strict_order,
    native_turns,
    plain_turns,
    to_json,
)
from duplex_stages.prefixes import common_length

# A text with more for each token of the context is too long to be worth tokenising.
_MAX_CHARS_PER_TOKEN = 10
_USUAL_CHARS_PER_TOKEN = 4
# Reading ahead leaves room for the turn to come, so that any cut is made while the caller speaks.
_NEXT_TURN_TOKENS = 256
_FIRST_TURN_TOKENS = 64
_DISORDERLY = (
    Message("system", "RULES"),
    Message("assistant", "GREETING"),
    Message("user", "QUESTION"),
    Message("system", "NOTICE"),
    Message("assistant", "ANSWER"),
)
_TOOL_TAGS = (OPEN_TAG, CLOSE_TAG, "<tool_response>", "</tool_response>", "<tools>", "</tools>")


class CallSyntax(msgspec.Struct, frozen=True):
    """A model begins a call with `opening`, and then writes {"name": ..., "<key>": {...}}."""

    opening: str
    key: str


class Chat:
    """A `Chat` holds a model's tokenizer and chat template, and knows what the template accepts."""

    _options: ClassVar[dict[str, Any]] = {"enable_thinking": False}  # for the template

    def __init__(self, files: ModelFiles, tokenizer: Tokenizer | None = None) -> None:
        if tokenizer is None:
            with files.reading("tokenizer.json") as path:
                tokenizer = Tokenizer.from_file(str(path))
        self.tokenizer = tokenizer
        with files.reading("tokenizer_config.json") as path:
            config = json.loads(path.read_bytes())
        self._names = {key: _content(config.get(key)) for key in ("bos_token", "eos_token")}
        stops = {self.tokenizer.token_to_id(self._names["eos_token"])}
        if files.find("generation_config.json"):
            with files.reading("generation_config.json") as path:
                ends = json.loads(path.read_bytes()).get("eos_token_id")
            stops.update(ends if isinstance(ends, list) else [ends])
        self.stop_tokens = [token for token in stops if token is not None]

        source = config.get("chat_template")
        if not isinstance(source, str):
            source = _template_source(files)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = to_json
        self._template = environment.from_string(
            source, {"raise_exception": _refuse, "strftime_now": lambda f: date.today().strftime(f)}
        )
        by_token = self.tokenizer.get_added_tokens_decoder()
        added = by_token.values()
        self._unspelt = {
            token for token, each in by_token.items() if each.special and not is_mark(each.content)
        }
        controls = [each.content for each in added if each.special or each.content[0] in "<["]
        self._controls = re.compile("|".join(map(re.escape, [*controls, *_TOOL_TAGS])))
        self._preamble: tuple[bytes, list[int]] = b"", []  # the last: most callers share one
        self.placeholders: dict[type, str] = {}
        """By its type, the text that stands where a message has speech or a picture."""
        self._is_strict = not self._takes_any_order()
        opening = self._render([Message("user", "?")], (), answer=True, native=False)
        self.opens_thought = opening.rstrip().lower().endswith(tuple(THOUGHT_MARKS))
        """The template itself begins each reply's reasoning, so the model only ends it."""
        native = self._native_syntax()
        self.knows_tools = native is not None
        self.call_syntax = native or CallSyntax(f"{OPEN_TAG}[", "arguments")
        self.call_opening = self.tokens(self.call_syntax.opening + LEAD)

    def tokens(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def encode(
        self, messages: Sequence[Message], *, answer: bool, tools: Sequence[Tool] = ()
    ) -> list[int]:
        """Tokens for `messages`, followed if `answer` by the opening of the assistant's turn."""
        if self._is_strict or not messages:  # most templates read the first without a check
            messages = in_strict_order(messages)
        return self.tokens(self._render(messages, tools, answer=answer, native=self.knows_tools))

    def detokenizer(self) -> Callable[[int], str]:
        """A function that gives the text of each next token of one reply.

        Special tokens have none, unless they mark reasoning or a call, which must be seen to be
        kept out of the speech.
        """
        stream = DecodeStream(skip_special_tokens=False)

        def spell(token: int) -> str:
            is_silent = token in self._unspelt or token in self.stop_tokens
            return "" if is_silent else stream.step(self.tokenizer, token) or ""

        return spell

    def preamble(self, prompt: Prompt) -> list[int]:
        """The tokens that every conversation with its instructions and tools begins with."""
        instructions = [message for message in prompt.messages[:1] if message.role == "system"]
        tools = prompt.tools
        key = msgspec.msgpack.encode((instructions, tools))
        if key != self._preamble[0]:
            first, second = (
                self.encode([*instructions, Message("user", text)], answer=False, tools=tools)
                for text in "a1"
            )
            self._preamble = key, first[: common_length(first, second)]
        return self._preamble[1]

    def head(self, prompt: Prompt) -> list[int]:
        """The tokens that a prompt begins with, whatever is added to its instructions."""
        text = "".join(each.text for each in prompt.messages[:1] if each.role == "system")
        first, second = (
            self.preamble(Prompt([Message("system", text + more)], tools=prompt.tools))
            for more in ("a", "+1")
        )
        return first[: common_length(first, second)]

    def encode_within(
        self, prompt: Prompt, room: int, history_room: int | None = None
    ) -> list[int]:
        """The prompt's tokens. Raises `ContextError` if they are more than `room`.

        It also does if the turns before the caller's last take more than `history_room`.
        """
        messages, answer = prompt.messages, prompt.max_tokens != 0
        turns = [message for message in messages if message.role != "system"]
        room = _room_for(prompt, room)
        chars = len(msgspec.json.encode(prompt.tools)) + sum(map(_chars, messages))
        if chars > _MAX_CHARS_PER_TOKEN * room:
            raise _too_long(chars // _USUAL_CHARS_PER_TOKEN, room, "about ")
        tokens = self.encode(messages, answer=answer, tools=prompt.tools)
        if len(tokens) > room:
            raise _too_long(len(tokens), room)
        if history_room and len(tokens) > history_room:
            last = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
            earlier = "\n".join(turn.text for turn in turns[:last])
            if (excess := len(self.tokenizer.encode(earlier)) - history_room) > 0:
                message = "the history is over the language model's history_tokens"
                raise ContextError(message, len(tokens), len(tokens) - excess)
        return tokens

    def placeholder_for(self, modality: str) -> str | None:
        """What the template writes for a part of this type, if it knows such parts."""
        content = [{"type": "text", "text": "BEFORE"}, {"type": modality}]
        content.append({"type": "text", "text": "AFTER"})
        try:
            shown = self._template.render(
                messages=[{"role": "user", "content": content}], **self._names
            )
        except (TemplateError, TypeError):
            return None
        found = re.search("BEFORE(.+)AFTER", shown, re.DOTALL)
        return found[1] if found and self._controls.search(found[1]) else None

    def _takes_any_order(self) -> bool:
        """Whether the template takes a greeting, a late system message, and no turn at all."""
        try:
            self._render(_DISORDERLY[:1], (), answer=True, native=False)
            shown = self._render(_DISORDERLY, (), answer=True, native=False)
        except StageError:
            return False
        return all(message.text in shown for message in _DISORDERLY)

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Tool], *, answer: bool, native: bool
    ) -> str:
        messages = [self._as_plain_message(message) for message in messages]
        tools = [Tool(*self._as_plain([t.name, t.description, t.parameters])) for t in tools]
        offered = [{"type": "function", "function": msgspec.to_builtins(tool)} for tool in tools]
        try:
            return self._template.render(
                messages=native_turns(messages) if native else plain_turns(messages, tools),
                tools=offered if native and tools else None,
                add_generation_prompt=answer,
                **self._options,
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

    def _as_plain_message(self, message: Message) -> Message:
        plain = (self._as_plain([call.name, arguments_of(call)]) for call in message.calls)
        calls = tuple(ToolCall(name, to_json(arguments)) for name, arguments in plain)
        pieces = (
            self.placeholders.get(type(part), "")
            if isinstance(part, AudioPart | ImagePart)
            else self._as_plain(part)
            for part in message.parts
        )
        return Message(message.role, "".join(pieces), calls)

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


def _template_source(files: ModelFiles) -> str:
    """Models that hear or see were published with their template inside a JSON file."""
    if not files.find("chat_template.jinja") and files.find("chat_template.json"):
        with files.reading("chat_template.json") as path:
            return str(json.loads(path.read_bytes())["chat_template"])
    return files.get("chat_template.jinja").read_text(encoding="utf-8")


def _chars(message: Message) -> int:
    return len(message.text) + sum(len(call.arguments) for call in message.calls)


def check_length(prompt: Prompt, tokens: int, room: int) -> None:
    """Raise `ContextError` if the prompt is too long, now that its media have been counted."""
    if tokens > (room := _room_for(prompt, room)):
        raise _too_long(tokens, room)


def _room_for(prompt: Prompt, room: int) -> int:
    if prompt.max_tokens != 0:
        return room
    turns = sum(message.role != "system" for message in prompt.messages)
    return room - min(_NEXT_TURN_TOKENS if turns > 1 else _FIRST_TURN_TOKENS, room // 8)


def _too_long(tokens: int, room: int, about: str = "") -> ContextError:
    message = (
        f"the prompt takes {about}{tokens} tokens, and the language model's context_tokens "
        f"leaves room for {room}"
    )
    return ContextError(message, tokens, room)


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token or "")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
