"""A call on the native or the Realtime route, told in the session's own events."""

import base64
import contextlib
import json

from websockets.asyncio.client import connect

import duplex
from duplex import events
from tests.support.caller import TRANSCRIBED, Caller


class NativeLine:
    can_resume = True

    def __init__(self, call):
        self._call = call
        self.append, self.type = call.send_audio, call.send_text

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, address, instructions):
        async with duplex.connect(address, instructions=instructions) as call:
            yield cls(call)

    @property
    def transport(self):
        """None between a drop and its resume."""
        return self._call._socket and self._call._socket.transport

    @property
    def is_restored(self):
        return self._call._welcome.restored

    @property
    def lacks_snapshot(self):
        return not self._call._restore_point.snapshot

    def events(self):
        return self._call

    async def cancel(self):
        await self._call.send(events.CancelResponse())


class RealtimeLine(Caller):
    can_resume = is_restored = lacks_snapshot = False

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, address, instructions):
        async with connect(f"ws://{address}/v1/realtime", compression=None, proxy=None) as socket:
            line = cls(socket)
            audio = {"input": {"transcription": {"model": "whisper-1"}}}
            session = {"type": "realtime", "instructions": instructions, "audio": audio}
            await line.send("session.update", session=session)
            yield line

    def __init__(self, socket):
        self.socket, self.transport = socket, socket.transport
        self.port = socket.local_address[1]

    async def events(self):
        while True:
            fields = json.loads(await self.socket.recv())
            if event := _translate(fields):
                event.epoch = fields.get("epoch", 0)
                yield event

    async def cancel(self):
        await self.send("response.cancel")


def _translate(fields):
    match fields:
        case {"type": "response.created", "response": {"id": response_id}}:
            return events.ResponseStarted(response_id, response_id, True, None)
        case {"type": "response.output_item.added", "response_id": response_id}:
            return events.OutputAdded(response_id, None, None)
        case {"type": "response.output_audio.delta", "response_id": response_id, "delta": delta}:
            return events.AudioDelta(response_id, base64.b64decode(delta), fields.get("filler"))
        case {"type": "response.output_audio_transcript.delta", "response_id": response_id}:
            return events.TextDelta(response_id, fields["delta"])
        case {"type": "response.done", "response": response}:
            error = (response["status_details"] or {}).get("error", {})
            text = "".join(item["content"][0]["transcript"] for item in response["output"])
            return events.ResponseEnded(
                response["id"], response["status"], error.get("message"), text
            )
        case {"type": "conversation.item.added", "item": {"content": [{"text": text}]} as item}:
            return events.ItemAdded(events.ItemView(item["id"], "user", False, text), None)
        case {"type": kind, "item_id": item_id, "transcript": text} if kind == TRANSCRIBED:
            return events.Transcribed(item_id, text, 0)
        case {"type": "conversation.item.input_audio_transcription.failed", "error": error}:
            return events.TranscriptionFailed(fields["item_id"], error["message"])
        case {"type": "error", "error": error}:
            return events.Rejected(error["code"], error["message"])
    return None
