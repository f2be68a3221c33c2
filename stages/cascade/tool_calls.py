"""Separating what a model says from the calls that it writes, as its text arrives."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from duplex.pipeline.payloads import Tool, ToolCall

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"
_BARE_OPENINGS = tuple(
    f"{bracket}{{{quote}{key}{quote}"
    for bracket in ("", "[")
    for quote in "\"'"
    for key in ("name", "type", "parameters", "arguments")
)
# A closing tag inside a JSON string is part of an argument.
_TAGGED_BODY = re.compile(rf'((?:"(?:[^"\\]|\\.)*+"|[^"])*?){CLOSE_TAG}', re.DOTALL)


class CallSplitter:
    """Reads one reply. A call is JSON between tags, or bare JSON that is the whole reply.

    What opens as a call is never given as text. It is dropped if it is malformed, is cut short or
    names none of `tools`. With no tools, all text passes straight through.
    """

    def __init__(self, tools: Sequence[Tool], *, in_reasoning: bool = False) -> None:
        self._thought: str | None = "" if in_reasoning else None
        self._names = {tool.name for tool in tools}
        self._held = ""
        self._at_start = True
        self._bare = False
        self._tagged = False

    @property
    def open_call(self) -> str | None:
        """What has been written of the call in progress, without its tag."""
        return self._held if self._bare or self._tagged else None

    def feed(self, text: str) -> list[str | ToolCall]:
        """Take the next piece, cut anywhere. Only what may be part of a call is held back."""
        if self._thought is not None:
            thought, closed, text = (self._thought + text).partition("</think>")
            self._thought = None if closed else thought[-8:]
        if not self._names:
            return [text] if text else []
        self._held += text
        if self._at_start:
            opening = "".join(self._held.split())
            if opening.startswith(_BARE_OPENINGS):
                self._bare = True
            elif any(each.startswith(opening) for each in _BARE_OPENINGS):
                return []
            self._at_start = False
        return [] if self._bare else [piece for piece in self._split() if piece]

    def finish(self) -> list[str | ToolCall]:
        """The reply has ended. A whole call counts even if its closing tag never came."""
        held, self._held = self._held, ""
        if self._bare or self._tagged:
            return [*self._calls(held)]
        is_cut_opening = "{" in held or (len(held) > 1 and OPEN_TAG.startswith(held))
        return [held] if held and not is_cut_opening else []

    def _split(self) -> Iterator[str | ToolCall]:
        while True:
            if self._tagged:
                if CLOSE_TAG not in self._held or not (body := _TAGGED_BODY.match(self._held)):
                    return
                yield from self._calls(body[1])
                self._held, self._tagged = self._held[body.end() :], False
            text, tag, self._held = self._held.partition(OPEN_TAG)
            if not tag:
                start = text.rfind("<")
                if start >= 0 and OPEN_TAG.startswith(text[start:]):
                    text, self._held = text[:start], text[start:]
                yield text
                return
            yield text
            self._tagged = True

    def _calls(self, body: str) -> Iterator[ToolCall]:
        for value in _values(body):
            match value:
                case {"name": str(name), **rest} if name in self._names:
                    arguments = rest.get("arguments", rest.get("parameters", None if rest else {}))
                    if text := _as_object(arguments):
                        yield ToolCall(name, text)


def _values(text: str) -> Iterator[Any]:
    """The whole JSON values at the start of `text`, in a list or not."""
    decoder = json.JSONDecoder()
    while text := text.lstrip("[],; \t\r\n"):
        try:
            value, end = decoder.raw_decode(text)
        except (ValueError, RecursionError):
            return
        yield value
        text = text[end:]


def _as_object(arguments: Any) -> str | None:
    """Some models quote their arguments. msgspec refuses NaN and lone surrogates; json does not."""
    try:
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        msgspec.json.decode(arguments, type=dict)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return str(arguments)
