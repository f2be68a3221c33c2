"""Realtime's conversation items are translated to and from ours."""

import base64
import re
from collections.abc import Iterator, Sequence
from typing import Any

from duplex.config.schema import MAX_TEXT_CHARS
from duplex.gateway.protocols.realtime import requests
from duplex.session.events import AddItem, ImageFile, ItemView, RefusedError
from duplex.session.history.parts import around_speech, within_text

_DATA_URI = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def read_item(item: requests.Item, after: str | None = None) -> AddItem:
    """Raises `RefusedError`."""
    match item:
        case requests.FunctionCall(name, arguments, call_id):
            return AddItem("tool_call", arguments, item.id, after, call_id, name)
        case requests.FunctionCallOutput(call_id, output):
            # An error would silence some clients, and no model is shown this much in any case.
            return AddItem("tool_result", output[:MAX_TEXT_CHARS], item.id, after, call_id)
    text = "\n".join(filter(None, (part.text or part.transcript for part in item.content)))
    audio = b"".join(part.audio for part in item.content if part.audio and not part.transcript)
    if audio and text:
        raise RefusedError("unsupported_parameter", "send text and audio as separate items")
    images = tuple(_read_images(item.content))
    return AddItem(item.role, text, item.id, after, audio=audio or None, images=images)


def _read_images(content: list[requests.Content]) -> Iterator[ImageFile]:
    at = 0
    for part in content:
        if part.type == "input_image":
            yield ImageFile(_file_in(part.image_url or ""), part.detail or "auto", at)
        if words := part.text or part.transcript:
            at += bool(at) + len(words)  # with the line break that joins them
        elif part.audio:
            at = 1


def _file_in(url: str) -> bytes:
    """The stated media type is passed over, since the file itself says what it is."""
    if not (head := _DATA_URI.match(url)):
        cause = "image_url must be a data URI such as data:image/jpeg;base64,... and not a link"
        raise RefusedError("invalid_image", cause)
    try:
        # This reads both of base64's alphabets, with or without padding.
        return base64.b64decode(url[head.end() :].replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        raise RefusedError("invalid_image", "the data in image_url is not base64") from None


def describe_item(item: ItemView) -> dict[str, Any]:
    head = {"id": item.id, "object": "realtime.item", "status": item.status}
    match item.role:
        case "tool_call":
            call = {"call_id": item.call_id, "name": item.name, "arguments": item.text}
            return head | {"type": "function_call"} | call
        case "tool_result":
            result = {"call_id": item.call_id, "output": item.text}
            return head | {"type": "function_call_output"} | result
    side = "output" if item.role == "assistant" else "input"
    pictures = [(at, {"type": "input_image"}) for at in item.images]
    parts: Sequence[object]
    if item.spoken:
        parts = around_speech({"type": f"{side}_audio", "transcript": item.text}, pictures)
    else:
        pieces: Sequence[object] = [*within_text(item.text or "", pictures)] or [item.text]
        written = f"{side}_text"
        parts = [p if isinstance(p, dict) else {"type": written, "text": p} for p in pieces]
    return head | {"type": "message", "role": item.role, "content": parts}
