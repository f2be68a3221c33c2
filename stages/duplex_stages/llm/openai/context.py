"""These checks find that a prompt is too long for an endpoint, beforehand or from a refusal."""

import asyncio
import math
import string
from typing import Any, Literal

import msgspec

from duplex.stage.contract import ContextError
from duplex.stage.payloads import LISTEN_RATE_HZ, AudioPart, Media, Message, Prompt
from duplex_stages.endpoint.errors import EndpointError
from duplex_stages.endpoint.http import Endpoint

_TOO_LONG = (
    r"context[ _-]?(length|size|window|limit|overflow)|max[a-z]*[ _](model|seq[a-z]*)[ _]len|n_ctx"
    r'|\b(prompt|input|request|message|conversation)s?[ _][^."]{0,60}too.(long|large)'
    r"|too many (input |prompt )?tokens|token (count|limit)[^.]{0,60}exceed|reduce the length"
    r"|exceed[^.]{0,60}(context|token limit|(number of|input|prompt|max[a-z]*) (input )?tokens)"
    r'|\b(input|prompt) [^."]{0,60}(longer than|exceed)|inputs. tokens|range of input length'
)
_RATE_LIMIT = "rate.?limit|per min|quota"
_NUMBER = r"(\d{1,3}(?:,\d{3}){1,2}|\d{3,9})\b"
_ROOMS = (
    rf'n_ctx"?\W+{_NUMBER}',
    rf"{_NUMBER} (?:tokens? )?maximum",
    rf"(?:context[ _](?:length|size|window)|allowed|limit|maximum)[a-z ]{{0,24}}\W{{0,3}}{_NUMBER}",
)
_SIZES = (
    rf'n_prompt_tokens"?\W+{_NUMBER}',
    rf"(?:resulted in|requested|too long:|contains|has|token count|input)\W{{1,3}}{_NUMBER}",
)
_MESSAGE = "the prompt is too long for the language model's context"
_TEMPLATE_TOKENS = 6  # around each message
_REPLY_TOKENS = 256
_AUDIO_TOKENS_PER_S, _PICTURE_TOKENS = 25, 256  # models differ severalfold
# An estimate may be this much too high, and a server that refuses for itself is the better judge.
_ESTIMATE_MARGIN = 1.4


class Server(msgspec.Struct, frozen=True):
    """A `Server` holds what a chat server says about itself."""

    software: Literal["vllm", "llama.cpp", "ollama"] | None = None
    context_tokens: int | None = None


async def identify(endpoint: Endpoint) -> Server:
    """Ask the routes at which vLLM, llama.cpp and Ollama give their context's real size."""
    paths = "/models", "/props", "/api/ps"
    listed, properties, loaded = await asyncio.gather(*map(endpoint.look_up, paths))
    match properties:
        case {"default_generation_settings": {"n_ctx": int(tokens)}}:
            return Server("llama.cpp", tokens or None)
    for model in _entries(listed, "data"):
        if model.get("owned_by") == "vllm" and model.get("id") == endpoint.model:
            return Server("vllm", _count(model.get("max_model_len")))
    owners = [model.get("owned_by") for model in _entries(listed, "data")]
    if "vllm" in owners:
        return Server("vllm")
    names = endpoint.model.lower(), f"{endpoint.model.lower()}:latest"
    for model in _entries(loaded, "models"):
        if str(model.get("name") or model.get("model")).lower() in names and "data" not in loaded:
            return Server("ollama", _count(model.get("context_length")) or 4096)  # its default
    return Server("ollama" if "library" in owners else None)


def check_tokens(prompt: Prompt, server: Server) -> None:
    """Raise `ContextError` if by estimate the prompt leaves no room for a reply."""
    if not server.context_tokens:
        return
    size = sum(_tokens(_written(each)) + _TEMPLATE_TOKENS for each in prompt.messages)
    size += _tokens(msgspec.json.encode(prompt.tools).decode())
    size += sum(map(_media_tokens, prompt.media))
    room = server.context_tokens - min(_REPLY_TOKENS, server.context_tokens // 4)
    is_strict = server.software == "ollama" or _droppable_chars(prompt)  # Ollama never refuses
    if size > room * (1 if is_strict else _ESTIMATE_MARGIN):
        raise ContextError(f"{_MESSAGE}: it takes about {size} tokens, and {room} fit", size, room)


def check_chars(prompt: Prompt, max_history_chars: int | None) -> None:
    """Raise `ContextError` if the part of the prompt that may be dropped is over the limit."""
    if max_history_chars and (excess := _droppable_chars(prompt) - max_history_chars) > 0:
        size = sum(len(_written(each)) for each in prompt.messages)
        raise ContextError("the history is longer than context_chars", size, size - excess)


def overflow_in(refusal: EndpointError) -> ContextError | None:
    """Return the error to raise if `refusal` says that the prompt is too long."""
    says_so = refusal.says(_TOO_LONG) and not refusal.says(_RATE_LIMIT)
    if refusal.status != 413 and not (refusal.is_about_request and says_so):
        return None
    size, room = _number(refusal, _SIZES), _number(refusal, _ROOMS)
    if 0 < room < size:
        return ContextError(_MESSAGE, size, room - min(_REPLY_TOKENS, room // 4))
    return ContextError(_MESSAGE, 4, 3)


def _number(refusal: EndpointError, patterns: tuple[str, ...]) -> int:
    return next((int(hit[1].replace(",", "")) for hit in map(refusal.says, patterns) if hit), 0)


def _tokens(text: str) -> int:
    """A token is about four bytes of prose, but often a single digit or two marks."""
    digits = sum(map(text.count, string.digits))
    marks = sum(map(text.count, string.punctuation))
    return math.ceil((len(text.encode()) + 3 * digits + marks) / 4)


def _media_tokens(part: Media) -> int:
    if isinstance(part, AudioPart):
        return len(part.data) * _AUDIO_TOKENS_PER_S // (2 * LISTEN_RATE_HZ)
    return _PICTURE_TOKENS


def _written(message: Message) -> str:
    return message.text + "".join(call.name + call.arguments for call in message.calls)


def _droppable_chars(prompt: Prompt) -> int:
    asked = max((at for at, each in enumerate(prompt.messages) if each.role == "user"), default=0)
    return sum(len(_written(each)) for each in prompt.messages[:asked] if each.role != "system")


def _entries(table: Any, key: str) -> list[dict[str, Any]]:
    entries = table.get(key) if isinstance(table, dict) else None
    return [each for each in entries if isinstance(each, dict)] if type(entries) is list else []


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) and value > 0 else None
