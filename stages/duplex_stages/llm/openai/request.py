"""A chat request can be written in each of the dialects that endpoints are known to want."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from duplex.stage.payloads import Message, Prompt, Tool, ToolCall
from duplex_stages.endpoint.errors import EndpointError
from duplex_stages.llm.chat.turns import in_strict_order
from duplex_stages.llm.openai.content import content_of

# Gemini documents this value for a call that it did not make itself.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_INSISTENCE = (
    "\n\n(Reply only with a call to {names}, as "
    '{{"name": "the tool\'s name", "arguments": {{...}}}}.)'
)
_UNSUPPORTED = "unsupported|not (supported|allowed|permitted)|unknown|unrecogni|deprecated"
_EFFORTS = ("none", "minimal", "low")


class ChatDialect(msgspec.Struct, frozen=True):
    """A `ChatDialect` holds the choices on which chat endpoints differ."""

    limit_field: str = "max_tokens"
    reasoning_effort: str | None = None
    refused_fields: frozenset[str] = frozenset()
    forcing: Literal["required", "named", "instruction"] = "required"
    has_system_role: bool = True
    has_short_ids: bool = False
    needs_signatures: bool = False


def chat_body(
    prompt: Prompt, dialect: ChatDialect, settings: dict[str, Any], max_side: int
) -> dict[str, Any]:
    """Return the request's fields. `settings` has those that do not come from the prompt."""
    messages = in_strict_order(prompt.messages)
    if messages[0].role == "system" and not dialect.has_system_role:
        system, first, *rest = messages
        if first.content:
            messages = [Message.of("user", [system.text, *first.parts]), *rest]
        else:
            messages = [replace(first, text=f"{system.text}\n\n{first.text}"), *rest]
    body: dict[str, Any] = {"messages": [_message(each, dialect, max_side) for each in messages]}
    body |= {"stream": True, **settings}
    if dialect.reasoning_effort:
        body.setdefault("reasoning_effort", dialect.reasoning_effort)
    limit = body.pop("max_tokens", None)
    if limit := prompt.max_tokens or limit:
        key = "max_completion_tokens" if "max_completion_tokens" in body else dialect.limit_field
        body[key] = limit
    if prompt.tools:
        body["tools"] = [_tool(tool) for tool in prompt.tools]
        if prompt.must_call:
            _force(body, prompt.tools, dialect)
    return {key: value for key, value in body.items() if key not in dialect.refused_fields}


def chat_alternatives(
    prompt: Prompt, dialect: ChatDialect, refusal: EndpointError, *, is_probe: bool
) -> Iterator[ChatDialect]:
    """Yield dialects that differ in what `refusal` names. A probe also tries common ones."""

    def without(field: str) -> ChatDialect:
        return replace(dialect, refused_fields=dialect.refused_fields | {field})

    says, has_calls = refusal.says, any(message.calls for message in prompt.messages)
    if says("max_completion_tokens") or (says("max_tokens") and says(_UNSUPPORTED)):
        yield replace(dialect, limit_field="max_completion_tokens")
    if says("reasoning|think|effort"):
        effort = dialect.reasoning_effort
        for other in _EFFORTS[_EFFORTS.index(effort) + 1 if effort else 0 :]:
            if says(rf"\b{other}\b") or (other == "none" and prompt.tools):
                yield replace(dialect, reasoning_effort=other)
        yield replace(dialect, reasoning_effort=None)
    for field in ("stream_options", "cache_salt", "temperature", "top_p", "extra_content"):
        if says(field.replace("_", ".?")) or (field == "stream_options" and says("include_usage")):
            yield without(field)
    if prompt.must_call and dialect.forcing == "instruction":
        yield without("response_format")
    elif prompt.must_call and says("tool.?choice"):
        is_last = dialect.forcing == "named" or len(prompt.tools) > 1
        yield replace(dialect, forcing="instruction" if is_last else "named")
    if has_calls and says("signature|extra_content"):
        yield replace(dialect, needs_signatures=True)
    if has_calls and says(r"(\b|_)ids?\b"):
        yield replace(dialect, has_short_ids=True)
    if says(r"(system|developer)[ _'\"]*(role|message|instruction|prompt)|role\W+system"):
        yield replace(dialect, has_system_role=False)
    if is_probe and refusal.status in (400, 422):
        yield replace(dialect, reasoning_effort=None)
        yield without("stream_options")
        yield replace(dialect, limit_field="max_completion_tokens")


def _force(body: dict[str, Any], tools: tuple[Tool, ...], dialect: ChatDialect) -> None:
    """A named tool is the only one offered, so "required" forces it, and llama.cpp heeds that."""
    if dialect.forcing == "instruction":
        last = body["messages"][-1]
        text = _INSISTENCE.format(names=" or ".join(tool.name for tool in tools))
        last["content"] += (
            text if type(last["content"]) is str else [{"type": "text", "text": text}]
        )
        calls = [
            {
                "type": "object",
                "properties": {"name": {"enum": [tool.name]}, "arguments": _parameters(tool)},
                "required": ["name", "arguments"],
            }
            for tool in tools
        ]
        schema = {"name": "call", "schema": {"anyOf": calls} if calls[1:] else calls[0]}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif dialect.forcing == "named" and len(tools) == 1:
        body["tool_choice"] = {"type": "function", "function": {"name": tools[0].name}}
    else:
        body["tool_choice"] = "required"


def _parameters(tool: Tool) -> dict[str, Any]:
    return tool.parameters or {"type": "object", "properties": {}}


def _tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": _parameters(tool)}
    return {"type": "function", "function": function}


def _message(message: Message, dialect: ChatDialect, max_side: int) -> dict[str, Any]:
    written: dict[str, Any] = {"role": message.role, "content": content_of(message, max_side)}
    if message.role == "tool":
        written["tool_call_id"] = _call_id(message.call_id, dialect)
    if message.calls:
        written["content"] = message.text or None
        written["tool_calls"] = calls = [_call(call, dialect) for call in message.calls]
        if dialect.needs_signatures and "extra_content" not in dialect.refused_fields:
            calls[0].setdefault("extra_content", _NO_SIGNATURE)  # only the first of a turn has one
    return written


def _call(call: ToolCall, dialect: ChatDialect) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    written = {"id": _call_id(call.id, dialect), "type": "function", "function": function}
    if call.extra and "extra_content" not in dialect.refused_fields:
        with contextlib.suppress(msgspec.DecodeError):
            written["extra_content"] = msgspec.json.decode(call.extra)
    return written


def _call_id(given: str, dialect: ChatDialect) -> str:
    """Mistral takes only nine letters and digits, as its own ids are."""
    if not dialect.has_short_ids or re.fullmatch("[A-Za-z0-9]{9}", given):
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:9]
