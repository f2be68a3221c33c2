"""The `openai-speech` stage: any server with OpenAI's speech route, asked clause by clause."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Annotated, Any

import httpx
import msgspec
from msgspec import Meta

from duplex.pipeline.payloads import Say, Speech, Voice
from duplex.pipeline.stage import Count, StageError, StreamStage
from stages.cascade.clauses import stream_clauses
from stages.cascade.remote_endpoint import Endpoint, EndpointConfig, PassingError
from stages.cascade.remote_timing import Timing, letters
from stages.cascade.spoken import Language, Pronouncer, SpokenWord, check_lexicon, spoken_text

_LONGEST_SLICE_S = 1
_USUAL_LETTERS_PER_S = 15.0  # English at 150 words a minute
_PACE_MEMORY_LETTERS = 200  # how much of the old pace a new clause is weighed against
_NOT_PCM_TYPES = ("text/", "application/json", "audio/mpeg", "audio/mp3", "audio/aac")
_NOT_PCM_STARTS = (b"RIFF", b"OggS", b"fLaC", b"ID3")
_OPENAI_VOICES = ("alloy", "ash", "coral", "echo", "fable", "nova", "onyx", "sage", "shimmer")


class OpenAISpeechConfig(EndpointConfig, frozen=True, kw_only=True):
    model: str = "tts-1"
    api_key_env: str = "DUPLEX_TTS_API_KEY"
    # The first is the default, and stands in for any name that is not here.
    voices: Annotated[tuple[str, ...], Meta(min_length=1)] = _OPENAI_VOICES
    # Raw PCM does not say its rate. This is OpenAI's.
    rate_hz: Annotated[int, Meta(ge=8000, le=96000)] = 24000
    # More than Piper's: a request takes about as long however little it says, and the first
    # clause must play for as long as the second takes to come.
    first_clause_chars: Count = 24
    # With "auto", English rules apply only to a reply whose words show it to be English.
    language: Language = "auto"
    lexicon: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_lexicon(self.lexicon)

    def voice_names(self) -> Sequence[str]:
        return self.voices


@dataclass
class _Recording:
    """A clause and as much of its audio as has come. With no words, the text has ended."""

    words: list[SpokenWord] = field(default_factory=list)
    samples_per_letter: float = 0.0
    pcm: bytearray = field(default_factory=bytearray)
    waited_ms: int = 0
    complete: bool = False
    error: Exception | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def beyond(self, samples: int) -> int:
        """Wait for more than `samples`, or the end, and return how many there are."""
        while len(self.pcm) // 2 <= samples and not self.complete:
            if self.error:
                raise self.error
            self.changed.clear()
            await self.changed.wait()
        return len(self.pcm) // 2


class OpenAISpeechStage(StreamStage):
    Config = OpenAISpeechConfig
    takes = (Say,)
    gives = (Speech,)
    remote = True

    def __init__(self, config: OpenAISpeechConfig) -> None:
        self._config = config
        self._endpoint = Endpoint(config, "/audio/speech", "synthesiser")
        self._pronouncer = Pronouncer(config.language, config.lexicon)
        # At speed 1, as each voice has lately been heard to speak.
        self._samples_per_letter = dict.fromkeys(
            config.voices, config.rate_hz / _USUAL_LETTERS_PER_S
        )

    async def serve(self, inputs: AsyncIterator[Say], seed: int) -> AsyncGenerator[Speech]:
        clauses = stream_clauses(inputs, self._config.first_clause_chars, self._pronouncer)
        tasks: list[asyncio.Task[None]] = []

        def record_next() -> _Recording:
            recording = _Recording()
            tasks.append(asyncio.create_task(self._record(clauses, recording)))
            return recording

        try:
            upcoming = record_next()
            # One clause ahead, and only once this one sounds, so as not to slow its start.
            while await upcoming.beyond(0):
                recording, upcoming = upcoming, record_next()
                async for speech in self._slices(recording):
                    yield speech
        finally:
            for task in tasks:
                task.cancel()

    async def _record(
        self, clauses: AsyncIterator[tuple[list[SpokenWord], Voice]], recording: _Recording
    ) -> None:
        try:
            if clause := await anext(clauses, None):
                recording.words, voice = clause
                await self._download(recording, voice)
            recording.complete = True
        except Exception as error:
            recording.error = error  # it is raised in its turn, after the audio before it
        recording.changed.set()

    async def _download(self, recording: _Recording, voice: Voice) -> None:
        config, began = self._config, time.monotonic()
        name = voice.name if voice.name in config.voices else config.voices[0]
        recording.samples_per_letter = self._samples_per_letter[name] / voice.speed
        body = {
            "model": config.model,
            "input": spoken_text(recording.words),
            "voice": name,
            "response_format": "pcm",
            **({"speed": voice.speed} if voice.speed != 1 else {}),
            **config.extra_body,
        }
        async with aclosing(self._endpoint.post(self._read, json=body)) as pieces:
            async for piece in pieces:
                if not recording.pcm:
                    recording.waited_ms = round((time.monotonic() - began) * 1000)
                recording.pcm += piece
                recording.changed.set()
        remembered = self._samples_per_letter[name] * _PACE_MEMORY_LETTERS
        self._samples_per_letter[name] = (remembered + len(recording.pcm) / 2 * voice.speed) / (
            _PACE_MEMORY_LETTERS + sum(map(letters, recording.words))
        )

    async def _read(self, response: httpx.Response) -> AsyncGenerator[bytes]:
        who, pieces, head = self._endpoint.name, response.aiter_bytes(), b""
        while len(head) < 4:
            if (piece := await anext(pieces, None)) is None:
                raise PassingError(f"{who} sent no audio")
            head += piece
        content_type = response.headers.get("content-type", "")
        # Played as PCM, anything else is loud noise.
        if content_type.startswith(_NOT_PCM_TYPES) or head.startswith(_NOT_PCM_STARTS):
            raise StageError(f"{who} sent {content_type or 'a file'}, not the raw PCM asked for")
        yield head
        async for piece in pieces:
            yield piece

    async def _slices(self, recording: _Recording) -> AsyncIterator[Speech]:
        rate_hz = self._config.rate_hz
        timing, start = Timing(recording.words, recording.samples_per_letter), 0
        while True:
            received = await recording.beyond(start)
            end = min(received, start + _LONGEST_SLICE_S * rate_hz)
            words = timing.words_in(start, end, received, complete=recording.complete)
            if end == start and not words:
                return
            pcm = bytes(recording.pcm[2 * start : 2 * end])
            yield Speech(pcm, rate_hz, words, 0 if start else recording.waited_ms)
            start = end
