"""Constrained decoding holds a model to a valid tool call, and ends it within its budget."""

import json
import re
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from duplex.stage.contract import StageError
from duplex.stage.payloads import Prompt, Tool, ToolCall
from duplex_stages.llm.chat.call_grammar import LEAD, call_grammar
from duplex_stages.llm.chat.template import Chat
from duplex_stages.logits import Logits

# A budget too small for this much of each value gives no call, rather than one with stumps in it.
_MIN_VALUE_TOKENS = 12
# As many as a 64-bit integer has.
_MAX_DIGITS = 19


class CallGuides:
    """`CallGuides` makes a `CallGuide` for each call, and holds the tokenizer that they share."""

    def __init__(self, chat: Chat, vocabulary_size: int) -> None:
        self._tokenizer = LLTokenizer(chat.tokenizer.to_str(), vocabulary_size, chat.stop_tokens)
        self._key = chat.call_syntax.key
        self.opening = chat.call_opening
        vocabulary = chat.tokenizer.get_vocab().items()
        self.openers = [token for text, token in vocabulary if {*"<[{"} & {*text}]
        """Any call, in any form, begins with one of these tokens."""

    def start(self, prompt: Prompt, budget: int) -> "CallGuide":
        """Guide what follows `opening`. Raises `StageError` if a tool's schema is unusable."""
        lenient = not prompt.must_call
        matcher = self._matcher(prompt.tools, lenient)
        if matcher.is_error():
            for tool in prompt.tools:
                if error := self._matcher([tool], lenient).get_error():
                    raise StageError(
                        f'the parameters of the tool "{tool.name}" are not a JSON Schema that the '
                        f"language model can follow: {_first_line(error)}"
                    )
        return CallGuide(matcher, self._tokenizer, prompt.tools, budget - len(self.opening))

    def _matcher(self, tools: Sequence[Tool], lenient: bool) -> LLMatcher:
        grammar = call_grammar(tools, self._key, lenient=lenient)
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)


class CallGuide:
    """A `CallGuide` chooses the tokens of one call in progress.

    A small model can repeat itself for ever inside a string, a list or a number. So each argument
    has a share of the tokens that are left, and past it is closed as soon as the grammar allows.
    """

    def __init__(
        self, matcher: LLMatcher, tokenizer: LLTokenizer, tools: Sequence[Tool], budget: int
    ) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._required = {tool.name: len(tool.parameters.get("required", ())) for tool in tools}
        self._closers = {mark: tokenizer.greedy_tokenize(mark)[0] for mark in '"}],'}
        self._json = _JsonPosition()
        self._left = budget
        self._arguments = 0
        self._close_at = 0

    @property
    def call(self) -> ToolCall | None:
        """The call, once it is whole."""
        if self._json.depth:
            return None
        text = self._json.text.decode()
        name_end = json.JSONDecoder().raw_decode(text, len(LEAD) - 1)[1]
        return ToolCall(self._json.name, text[text.index("{", name_end) : -1])

    def choose(self, logits: Logits) -> int:
        """The likeliest token that is allowed: arguments gain nothing from variety."""
        allowed = self._matcher.compute_logit_bias()
        if self._left <= self._close_at or self._json.digits >= _MAX_DIGITS:
            for mark in '"' if self._json.in_string else "}],":
                if allowed[self._closers[mark]]:
                    return self._closers[mark]
        return int(np.where(np.frombuffer(allowed, np.uint8), logits, -np.inf).argmax())

    def advance(self, chosen: Sequence[int]) -> list[int]:
        """Return `chosen` and the tokens that must follow. Raises `StageError` at a dead end."""
        self._matcher.consume_tokens(list(chosen))
        forced = self._matcher.compute_ff_tokens()
        self._matcher.consume_tokens(forced)
        if error := self._matcher.get_error():
            raise StageError(f"the tool's parameters cannot be followed: {_first_line(error)}")
        tokens = [*chosen, *forced]
        self._left -= len(tokens)
        self._json.read(self._tokenizer.decode_bytes(tokens))
        if self._json.arguments > self._arguments:
            self._arguments = self._json.arguments
            to_come = max(0, self._required[self._json.name] - self._arguments)
            self._close_at = self._left - max(_MIN_VALUE_TOKENS, self._left // (to_come + 2))
        return tokens


class _JsonPosition:
    """A `_JsonPosition` tracks how far the JSON of a call has come."""

    def __init__(self) -> None:
        self.text = bytearray()
        self.name = ""
        self.depth = 0
        self.arguments = 0
        self.digits = 0
        self.in_string = self._escaped = False
        self.read(LEAD.encode())

    def read(self, piece: bytes) -> None:
        for byte in piece:
            self.text.append(byte)
            self.digits = self.digits + 1 if byte in b"0123456789" and not self.in_string else 0
            if self.in_string:
                self.in_string = self._escaped or byte != ord('"')
                self._escaped = not self._escaped and byte == ord("\\")
            elif byte == ord('"'):
                self.in_string = True
            elif byte in b"{[":
                self.depth += 1
            elif byte in b"}]":
                self.depth -= 1
            elif byte == ord(",") and self.depth == 1:
                self.name = json.loads(self.text[len(LEAD) - 1 : -1])
            elif byte == ord(":") and self.depth == 2:
                self.arguments += 1


def _first_line(error: str) -> str:
    """Without its position, which is in our grammar and not in the client's schema."""
    return re.sub(r"^at \d+\(\d+\): ", "", error.strip().partition("\n")[0])
