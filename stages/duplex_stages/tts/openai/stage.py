"""The `openai-speech` stage calls any server that has OpenAI's speech route."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.audio.resample import Resampler
from duplex.stage.contract import Count, StreamStage
from duplex.stage.payloads import Prompt, Say, Speech, Voice
from duplex_stages.endpoint.config import EndpointConfig, Fallback
from duplex_stages.endpoint.failover import Failover
from duplex_stages.endpoint.http import Endpoint
from duplex_stages.tts.clauses import stream_clauses
from duplex_stages.tts.openai.client import SpeechClient
from duplex_stages.tts.spoken.lexicon import check_lexicon
from duplex_stages.tts.spoken.pronouncer import Language, Pronouncer, SpokenWord, spoken_text
from duplex_stages.word_times import USUAL_LETTERS_PER_S, Timing, letters

_MAX_SLICE_S = 1
_MAX_PRONOUNCERS = 32
_PACE_MEMORY_LETTERS = 200  # how much of the old pace a new clause is weighed against
_OPENAI_VOICES = ("alloy", "ash", "coral", "echo", "fable", "nova", "onyx", "sage", "shimmer")

Voices = Annotated[tuple[str, ...], Meta(min_length=1)]
RateHz = Annotated[int, Meta(ge=8000, le=96000)]


class SpeechFallback(Fallback, frozen=True, kw_only=True):
    """A `SpeechFallback` is a second endpoint, which may have other voices and another rate."""

    voices: Voices | None = None
    rate_hz: RateHz | None = None


class OpenAISpeechConfig(EndpointConfig, frozen=True, kw_only=True):
    """An `OpenAISpeechConfig` holds the keys of an `openai-speech` stage."""

    fallback: SpeechFallback | None = None
    model: str = "tts-1"
    api_key_env: str = "DUPLEX_TTS_API_KEY"
    # The first is the default, and stands in for any name that is not here.
    voices: Voices = _OPENAI_VOICES
    # Set it to ask for raw PCM, which does not say its rate. Otherwise WAV is asked for.
    rate_hz: RateHz | None = None
    # More than Piper's: a request takes about as long however little it says, and the first
    # clause must play for as long as the second takes to come.
    first_clause_chars: Count = 24
    # With "auto", English rules apply only to a reply whose words show it to be English.
    language: Language = "auto"
    # The language of each voice that has one of its own. A session in it gets that voice.
    voice_languages: dict[str, Language] = msgspec.field(default_factory=dict)
    lexicon: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_lexicon(self.lexicon)
        for name in self.voice_languages:
            if name not in self.voices:
                known = ", ".join(self.voices)
                raise ValueError(f'voice_languages names "{name}", but voices has {known}')

    def voice_names(self) -> Sequence[str]:
        return self.voices

    def languages_by_voice(self) -> dict[str, str]:
        tags = {name: self.voice_languages.get(name, self.language) for name in self.voices}
        return {name: "" if tag == "auto" else tag for name, tag in tags.items()}


@dataclass
class _Download:
    """A `_Download` is a clause and its audio so far. If it has no words, the text has ended."""

    words: list[SpokenWord] = field(default_factory=list)
    rate_hz: int = 0
    s_per_letter: float = 0.0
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
    """An `OpenAISpeechStage` requests each clause while the one before it plays."""

    Config = OpenAISpeechConfig
    takes = (Say,)
    gives = (Speech,)
    remote = True

    def __init__(self, config: OpenAISpeechConfig) -> None:
        self._config = config
        endpoint = partial(Endpoint, config, "/audio/speech", "synthesiser")
        clients = [SpeechClient(endpoint(), config.voices, config.rate_hz)]
        if other := config.fallback:
            voices = other.voices or config.voices
            clients.append(SpeechClient(endpoint(other), voices, other.rate_hz))
        self._failover = Failover(config, clients)
        self._languages = config.languages_by_voice()
        self._pronouncer = lru_cache(_MAX_PRONOUNCERS)(partial(Pronouncer, lexicon=config.lexicon))
        # At speed 1, as each voice has lately been heard to speak.
        self._s_per_letter = dict.fromkeys(config.voices, 1 / USUAL_LETTERS_PER_S)

    async def warm(self, opening: Prompt) -> None:
        await self._failover.warm(opening)

    def expect(self) -> None:
        self._failover.preferred.endpoint.connect_ahead()

    async def serve(self, inputs: AsyncIterator[Say], seed: int) -> AsyncGenerator[Speech]:
        clauses = stream_clauses(inputs, self._config.first_clause_chars, self._pronouncer_for)
        tasks: list[asyncio.Task[None]] = []

        def start_download(rate_hz: int) -> _Download:
            download = _Download(rate_hz=rate_hz)
            tasks.append(asyncio.create_task(self._download_next(clauses, download)))
            return download

        try:
            upcoming = start_download(0)  # the reply keeps the rate of its first clause
            # One clause ahead, and only once this one sounds, so as not to slow its start.
            while await upcoming.beyond(0):
                download, upcoming = upcoming, start_download(upcoming.rate_hz)
                async for speech in self._slices(download):
                    yield speech
        finally:
            for task in tasks:
                task.cancel()

    def _pronouncer_for(self, voice: Voice) -> Pronouncer:
        if language := self._languages[voice.choose(self._languages)]:
            return self._pronouncer(language)
        return self._pronouncer("auto", expected=voice.language)

    async def _download_next(
        self, clauses: AsyncIterator[tuple[list[SpokenWord], Voice]], download: _Download
    ) -> None:
        try:
            if clause := await anext(clauses, None):
                download.words, voice = clause
                await self._receive(download, voice)
            download.complete = True
        except Exception as error:
            download.error = error  # it is raised in its turn, after the audio before it
        download.changed.set()

    async def _receive(self, download: _Download, voice: Voice) -> None:
        name, began = voice.choose(self._languages), time.monotonic()
        if name != replace(voice, language=None).choose(self._languages):
            voice = replace(voice, name=name)  # any other name stays, for a fallback that has it
        download.s_per_letter = self._s_per_letter[name] / voice.speed
        clause, resampler = Say(spoken_text(download.words), voice), None
        async with aclosing(self._failover.ask(clause)) as pieces:
            async for pcm, rate_hz in pieces:
                if not download.pcm:
                    download.waited_ms = round((time.monotonic() - began) * 1000)
                download.rate_hz = download.rate_hz or rate_hz
                if rate_hz != download.rate_hz:
                    resampler = resampler or Resampler(rate_hz, download.rate_hz)
                    pcm = to_pcm16(resampler.push(from_pcm16(pcm)))
                download.pcm += pcm
                download.changed.set()
        if download.pcm:
            took_s = len(download.pcm) / 2 / download.rate_hz * voice.speed
            remembered_s = self._s_per_letter[name] * _PACE_MEMORY_LETTERS
            all_letters = _PACE_MEMORY_LETTERS + sum(map(letters, download.words))
            self._s_per_letter[name] = (remembered_s + took_s) / all_letters

    async def _slices(self, download: _Download) -> AsyncIterator[Speech]:
        rate_hz = download.rate_hz
        timing, start = Timing(download.words, download.s_per_letter * rate_hz), 0
        while True:
            received = await download.beyond(start)
            end = min(received, start + _MAX_SLICE_S * rate_hz)
            words = timing.words_in(start, end, received, complete=download.complete)
            if end == start and not words:
                return
            pcm = bytes(download.pcm[2 * start : 2 * end])
            yield Speech(pcm, rate_hz, words, 0 if start else download.waited_ms)
            start = end
