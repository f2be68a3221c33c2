"""These functions write a conversation as the turns that templates and endpoints take."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from duplex.stage.payloads import Message, Tool, ToolCall
from duplex_stages.llm.chat.tool_calls import CLOSE_TAG, OPEN_TAG

Turn = dict[str, Any]

# With SmolLM2-135M, longer wordings and worked examples brought no more calls than this one.
_OFFER = (
    "You have access to the following tools:\n{tools}\n\n"
    'To use one, reply with <tool_call>[{{"name": "tool_name", "arguments": {{...}}}}]</tool_call>'
)
_RESULT = "{result}\n\nSay this result to me in one plain sentence."


CALL_BEGINS = Message("user", "(The conversation begins.)")
GO_ON = Message("user", "(Go on.)")
# Mistral refuses a user's turn directly after a result, and an assistant's turn that is empty.
RESULT_SEEN = Message("assistant", "Okay.")


def in_strict_order(messages: Sequence[Message]) -> list[Message]:
    """Return at most one system message, then turns that alternate from the user's.

    The last turn is the user's or a tool's result. Nothing is dropped: system messages are joined,
    as are neighbours of one role, and placeholders fill the gaps. As the conversation grows, only
    its last turn changes, unless a new system message lengthens the first.
    """
    turns: list[Message] = []
    previous_role = None
    for message in messages:
        if message.role == "system":
            previous_role = "system"
            continue
        last = turns[-1] if turns else None
        match last and last.role, message.role:
            case None, "assistant":
                turns += CALL_BEGINS, message
            case "tool", "user":
                turns += RESULT_SEEN, message
            case "assistant", "assistant" if previous_role == "system":
                turns += GO_ON, message  # as it was when this reply was asked for
            case ("user", "user") | ("assistant", "assistant"):
                turns[-1] = _joined(turns[-1], message)
            case _:
                turns.append(message)
        previous_role = message.role
    if not turns:
        turns.append(CALL_BEGINS)
    elif turns[-1].role == "assistant":
        turns.append(GO_ON)
    system = "\n\n".join(each.text for each in messages if each.role == "system" and each.text)
    return [Message("system", system), *turns] if system else turns


def _joined(first: Message, second: Message) -> Message:
    return Message.of(first.role, first.parts + second.parts, first.calls + second.calls)


def native_turns(messages: Sequence[Message]) -> list[Turn]:
    """Return the turns for a template that knows tools."""
    turns: list[Turn] = []
    for message in _one_call_at_a_time(messages):
        turns.append({"role": message.role, "content": message.text})
        for call in message.calls:
            turns[-1]["tool_calls"] = [{"type": "function", "function": _function(call)}]
    return turns


def plain_turns(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Turn]:
    """For any other template, put the tools in the instructions and let the user give results."""
    turns: list[Turn] = []
    for message in _one_call_at_a_time(messages):
        if message.role == "tool":
            turns.append({"role": "user", "content": _RESULT.format(result=message.text)})
        else:
            written = (to_json(_function(call)) for call in message.calls)
            calls = "".join(f"{OPEN_TAG}[{each}]{CLOSE_TAG}" for each in written)
            turns.append({"role": message.role, "content": message.text + calls})
    if tools:
        offer = _OFFER.format(tools="\n".join(map(to_json, msgspec.to_builtins(tools))))
        if turns and turns[0]["role"] == "system":
            offer = f"{turns.pop(0)['content']}\n\n{offer}"
        turns.insert(0, {"role": "system", "content": offer})
    return turns


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call directly before its result, as some templates refuse two calls in a turn."""
    waiting: list[ToolCall] = []
    for message in messages:
        if message.role != "tool":
            waiting = list(message.calls[1:])
            yield Message(message.role, message.text, message.calls[:1])
            continue
        yield message
        if waiting:
            yield Message("assistant", "", (waiting.pop(0),))


def _function(call: ToolCall) -> dict[str, Any]:
    return {"name": call.name, "arguments": arguments_of(call)}


def arguments_of(call: ToolCall) -> Any:
    """A call that a client put in the history may hold any text."""
    try:
        return msgspec.json.decode(call.arguments)
    except (msgspec.DecodeError, RecursionError):
        return call.arguments


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Models are trained on plain JSON. Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
