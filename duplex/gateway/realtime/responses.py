"""The ceremony of Realtime's items and responses."""

from collections.abc import Iterator
from typing import Any

from duplex.gateway.realtime.settings import modalities
from duplex.session.events import (
    AudioDelta,
    ItemView,
    ResponseEnded,
    ResponseStarted,
    TextDelta,
)

Fields = dict[str, Any]
ServerEvent = tuple[str, Fields]


def describe_item(item: ItemView, status: str = "completed") -> Fields:
    side = "output" if item.role == "assistant" else "input"
    if item.spoken:
        content = {"type": f"{side}_audio", "transcript": item.text}
    else:
        content = {"type": f"{side}_text", "text": item.text}
    return {
        "id": item.id,
        "object": "realtime.item",
        "type": "message",
        "status": status,
        "role": item.role,
        "content": [] if status == "in_progress" else [content],
    }


class ResponseEvents:
    """One response holds one item, which holds one part."""

    def __init__(self, started: ResponseStarted) -> None:
        self._started = started
        self._output = {"response_id": started.response_id, "output_index": 0}
        self._place = self._output | {"item_id": started.item_id, "content_index": 0}
        self._words = (
            "response.output_audio_transcript" if started.spoken else "response.output_text"
        )

    def start(self) -> Iterator[ServerEvent]:
        item = self._item("", "in_progress")
        yield "response.created", {"response": self._response("in_progress", [])}
        yield "response.output_item.added", self._output | {"item": item}
        yield (
            "conversation.item.added",
            {"previous_item_id": self._started.previous_id, "item": item},
        )
        yield "response.content_part.added", self._part("")

    def audio(self, delta: AudioDelta) -> ServerEvent:
        return "response.output_audio.delta", self._place | {"delta": delta.audio}

    def text(self, delta: TextDelta) -> ServerEvent:
        return f"{self._words}.delta", self._place | {"delta": delta.text}

    def end(self, ended: ResponseEnded) -> Iterator[ServerEvent]:
        spoken = self._started.spoken
        item = self._item(ended.text, "completed" if ended.status == "completed" else "incomplete")
        response = self._response(ended.status, [item])
        if ended.status == "failed":
            error = {"type": "server_error", "code": "server_error", "message": ended.reason}
            response["status_details"] = {"type": "failed", "error": error}
        elif ended.reason:
            response["status_details"] = {"type": ended.status, "reason": ended.reason}
        if spoken:
            yield "response.output_audio.done", self._place
        yield f"{self._words}.done", self._place | {"transcript" if spoken else "text": ended.text}
        yield "response.content_part.done", self._part(ended.text)
        yield (
            "conversation.item.done",
            {"previous_item_id": self._started.previous_id, "item": item},
        )
        yield "response.output_item.done", self._output | {"item": item}
        yield "response.done", {"response": response}

    def _item(self, text: str, status: str) -> Fields:
        started = self._started
        return describe_item(ItemView(started.item_id, "assistant", started.spoken, text), status)

    def _part(self, text: str) -> Fields:
        if self._started.spoken:
            return self._place | {"part": {"type": "audio", "transcript": text}}
        return self._place | {"part": {"type": "text", "text": text}}

    def _response(self, status: str, output: list[Fields]) -> Fields:
        return {
            "id": self._started.response_id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "output": output,
            "output_modalities": modalities(self._started.spoken),
            "metadata": self._started.metadata,
        }
