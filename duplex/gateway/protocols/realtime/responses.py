"""Realtime reports each response with a fixed sequence of events."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from duplex.gateway.protocols.realtime.items import describe_item
from duplex.gateway.protocols.realtime.settings import modalities
from duplex.session.events import AudioDelta, OutputAdded, ResponseEnded, ResponseStarted, TextDelta

Fields = dict[str, Any]
ServerEvent = tuple[str, Fields]


class ResponseEvents:
    """`ResponseEvents` reports one response: at most one message of one part, and any calls."""

    def __init__(self, started: ResponseStarted, conversation_id: str) -> None:
        self._started = started
        self._conversation_id = None if started.out_of_band else conversation_id
        self._message: OutputAdded | None = None
        self._output: list[Fields] = []
        self._place: Fields = {}  # of the message's part
        self._words = (
            "response.output_audio_transcript" if started.spoken else "response.output_text"
        )

    def start(self) -> ServerEvent:
        return "response.created", {"response": self._response("in_progress")}

    def add(self, added: OutputAdded) -> Iterator[ServerEvent]:
        index = len(self._output)
        self._output.append({})
        place = {"response_id": self._started.response_id, "output_index": index}
        if added.item.role == "tool_call":
            yield from self._call(added, place | {"item_id": added.item.id})
            return
        self._message = added
        self._place = place | {"item_id": added.item.id, "content_index": 0}
        yield from self._mark("added", index, added, describe_item(added.item) | {"content": []})
        yield "response.content_part.added", self._part("")

    def audio(self, delta: AudioDelta) -> ServerEvent:
        fields = self._place | {"delta": delta.audio}
        return "response.output_audio.delta", fields | {"filler": True} if delta.filler else fields

    def text(self, delta: TextDelta) -> ServerEvent:
        return f"{self._words}.delta", self._place | {"delta": delta.text}

    def end(self, ended: ResponseEnded) -> Iterator[ServerEvent]:
        if self._message:
            yield from self._end_message(self._message, ended)
        response = self._response(ended.status) | {"usage": _usage(ended)}
        if ended.status == "failed":
            error = {"type": "server_error", "code": "server_error", "message": ended.reason}
            response["status_details"] = {"type": "failed", "error": error}
        elif ended.reason:
            response["status_details"] = {"type": ended.status, "reason": ended.reason}
        yield "response.done", {"response": response}

    def _end_message(self, added: OutputAdded, ended: ResponseEnded) -> Iterator[ServerEvent]:
        spoken = self._started.spoken
        if spoken:
            yield "response.output_audio.done", self._place
        yield f"{self._words}.done", self._place | {"transcript" if spoken else "text": ended.text}
        yield "response.content_part.done", self._part(ended.text)
        status = "completed" if ended.status == "completed" else "incomplete"
        item = replace(added.item, text=ended.text, status=status)
        yield from self._mark("done", self._place["output_index"], added, describe_item(item))

    def _call(self, added: OutputAdded, place: Fields) -> Iterator[ServerEvent]:
        """Some clients run a call as soon as any event shows it completed."""
        call, item, index = added.item, describe_item(added.item), place["output_index"]
        begun = item | {"status": "in_progress", "arguments": ""}
        yield from self._mark("added", index, added, begun)
        place = place | {"call_id": call.call_id}
        yield "response.function_call_arguments.delta", place | {"delta": call.text}
        whole = {"name": call.name, "arguments": call.text}
        yield "response.function_call_arguments.done", place | whole
        yield from self._mark("done", index, added, item)

    def _mark(self, step: str, index: int, added: OutputAdded, item: Fields) -> list[ServerEvent]:
        """The response's event about an item, and inside it the conversation's."""
        place = {"response_id": self._started.response_id, "output_index": index}
        pair = [(f"response.output_item.{step}", place | {"item": item})]
        if self._conversation_id:
            fields: Fields = {"previous_item_id": added.previous_id, "item": item}
            pair.append((f"conversation.item.{step}", fields))
        if step == "done":
            self._output[index] = item
            pair.reverse()
        return pair

    def _part(self, text: str) -> Fields:
        if self._started.spoken:
            return self._place | {"part": {"type": "audio", "transcript": text}}
        return self._place | {"part": {"type": "text", "text": text}}

    def _response(self, status: str) -> Fields:
        return {
            "id": self._started.response_id,
            "object": "realtime.response",
            "conversation_id": self._conversation_id,
            "status": status,
            "status_details": None,
            "output": self._output,
            "output_modalities": modalities(self._started.spoken),
            "metadata": self._started.metadata,
        }


def _usage(ended: ResponseEnded) -> Fields:
    """Tokens count as text unless the stage has told them apart."""

    def as_text(tokens: int) -> Fields:
        return {"text_tokens": tokens, "audio_tokens": 0}

    cached = ended.cached_tokens
    of_cache = {"cached_tokens": cached, "cached_tokens_details": as_text(cached)}
    media = {"audio_tokens": ended.audio_tokens, "image_tokens": ended.image_tokens}
    read = {"text_tokens": max(0, ended.input_tokens - sum(media.values()))} | media
    return {
        "total_tokens": ended.input_tokens + ended.output_tokens,
        "input_tokens": ended.input_tokens,
        "output_tokens": ended.output_tokens,
        "input_token_details": read | of_cache,
        "output_token_details": as_text(ended.output_tokens),
    }
