"""`/api/chat` serves Moshi's and PersonaPlex's clients. Its messages hold Opus or text."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from enum import IntEnum

import msgspec

from duplex.audio.formats import AudioFormat, to_pcm16
from duplex.audio.ogg import OpusError, OpusReader, OpusWriter
from duplex.audio.opus import ENCODING_THREAD, MAX_ENCODING_S, RATE_HZ
from duplex.gateway.protocols.playout import Caption
from duplex.gateway.protocols.turnless import TurnlessCodec
from duplex.gateway.transport.interface import Frame
from duplex.session import events
from duplex.session.core import Open, changed_settings
from duplex.session.events import Command, Event, RefusedError
from duplex.stage.payloads import Sampling

_FORMAT = AudioFormat("pcm16", RATE_HZ)
_MAX_MESSAGE_BYTES = 256 << 10
# Opus can be made to cost far more to decode than to send.
_MAX_AHEAD_S = 60
# By their names in the query. Of the seeds, the last that is given holds.
_SAMPLING = {
    "text_temperature": "text_temperature",
    "text_topk": "text_top_k",
    "audio_temperature": "audio_temperature",
    "audio_topk": "audio_top_k",
    "audio_seed": "seed",
    "text_seed": "seed",
    "seed": "seed",
}
_UNSET = {"seed": "-1", "text_top_k": "0", "audio_top_k": "0"}


class Kind(IntEnum):
    """The first byte of a message gives its kind."""

    HANDSHAKE = 0
    AUDIO = 1
    TEXT = 2
    ERROR = 5


class MoshiCodec(TurnlessCodec):
    """A `MoshiCodec` takes its settings from the URL, and carries Ogg Opus both ways."""

    async def negotiate(self) -> Open:
        self._reader, self._writer = OpusReader(), OpusWriter()
        self._encoding: Future[bytes] | None = None
        self._captions: list[str] = []  # they follow the frame that is being encoded
        self._heard_until = time.monotonic()
        query = self._client.query_params
        voice = query.get("voice_prompt", "").removesuffix(".pt")
        defaults = self._defaults(self._authenticate(), query.get("model"), voice)
        changes = {
            "instructions": query.get("text_prompt", "").strip() or defaults.instructions,
            "sampling": chosen_sampling(defaults.sampling, query),
            "input_format": _FORMAT,
            "output_format": _FORMAT,
        }
        return self._open(changed_settings(defaults, msgspec.to_builtins(changes)))

    def on_attach(self) -> None:
        """What came while the stages woke is read all at once, though it was sent in real time."""
        self._max_behind_s = _MAX_AHEAD_S + time.monotonic() - self._heard_until

    def decode(self, frame: Frame) -> Iterator[Command]:
        """Kinds other than audio are dropped, as the protocol asks."""
        try:
            if isinstance(frame, bytes) and frame[0] == Kind.AUDIO:
                yield from self._hear(frame[1:])
            elif isinstance(frame, str) and frame:
                raise RefusedError("invalid_message", "every message must be binary")
        except RefusedError as refusal:
            self.refuse(refusal)
        except OpusError as error:
            self.refuse(RefusedError("invalid_audio", str(error)))

    def _hear(self, ogg: bytes) -> Iterator[Command]:
        if len(ogg) > _MAX_MESSAGE_BYTES:
            raise OpusError(f"a message may have {_MAX_MESSAGE_BYTES} bytes of audio")
        for samples in self._reader.read(ogg):
            now = time.monotonic()
            began_at = max(self._heard_until, now - self._max_behind_s)
            self._heard_until = began_at + len(samples) / RATE_HZ
            if self._heard_until > now + _MAX_AHEAD_S:
                raise OpusError(f"the audio is over {_MAX_AHEAD_S} s ahead of real time")
            yield events.AppendAudio(to_pcm16(samples))

    def tell(self, event: Event) -> None:
        match event:
            case events.Opened():
                self._write(Kind.HANDSHAKE, b"")
            case events.Rejected(code, message):
                self._write(Kind.ERROR, f"{code}: {message}".encode())

    def on_ended(self, event: events.Ended) -> None:
        self._flush()
        super().on_ended(event)

    def _play(self, output: bytes | Caption) -> None:
        if isinstance(output, bytes):
            self._flush()
            loop = asyncio.get_running_loop()
            self._encoding = ENCODING_THREAD.submit(self._writer.write, output)
            self._encoding.add_done_callback(lambda _: loop.call_soon_threadsafe(self._on_encoded))
        elif self._encoding:
            self._captions.append(output.text)
        else:
            self._write(Kind.TEXT, output.text.encode())

    def _on_encoded(self) -> None:
        """A failure is left for the next frame's `_flush`, which ends the call."""
        if self._encoding and self._encoding.done() and not self._encoding.exception():
            self._flush()

    def _flush(self) -> None:
        """Send the frame that is with the thread, and its captions. This may have to wait."""
        encoding, self._encoding = self._encoding, None
        if encoding and (ogg := encoding.result(MAX_ENCODING_S)):
            self._write(Kind.AUDIO, ogg)
        while self._captions:
            self._write(Kind.TEXT, self._captions.pop(0).encode())

    def _write(self, kind: Kind, payload: bytes) -> None:
        self.transport.send(bytes([kind]) + payload)


def chosen_sampling(defaults: Sampling, query: Mapping[str, str]) -> Sampling:
    """Raises `RefusedError`."""
    chosen = msgspec.structs.asdict(defaults)
    for name, field in _SAMPLING.items():
        if (given := query.get(name, "").strip()) not in ("", _UNSET.get(field)):
            try:
                chosen[field] = getattr(
                    msgspec.convert({field: given}, Sampling, strict=False), field
                )
            except msgspec.ValidationError as error:
                problem = str(error).partition(" - at")[0]
                raise RefusedError("invalid_value", f"{name}={given[:40]!r}: {problem}") from None
    return Sampling(**chosen)
