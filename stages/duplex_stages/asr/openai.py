"""The `openai-transcription` stage uses any server with OpenAI's transcription route."""

import asyncio
import math
import re
import statistics
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import httpx
import msgspec
from msgspec import Meta
from msgspec.structs import replace

from duplex.audio.formats import from_pcm16
from duplex.stage.contract import StreamStage
from duplex.stage.payloads import LISTEN_RATE_HZ, Prompt, Transcript, Utterance
from duplex_stages.asr.hints import agree, last_bytes, may_echo, recites
from duplex_stages.asr.invention import is_invented
from duplex_stages.asr.sound_labels import split_labels
from duplex_stages.asr.speech_presence import SpeechPresence
from duplex_stages.asr.spoken_language import LanguagePrior, language_code, language_named
from duplex_stages.endpoint.client import Client
from duplex_stages.endpoint.config import EndpointConfig, Fallback
from duplex_stages.endpoint.errors import EndpointError
from duplex_stages.endpoint.failover import Failover
from duplex_stages.endpoint.http import Endpoint
from duplex_stages.endpoint.wav import wav_file
from duplex_stages.ort.silero import SileroSources

_MIN_SAMPLES = LISTEN_RATE_HZ // 10  # OpenAI refuses less
_MAX_HINT_BYTES = 896  # Groq refuses more
# Compatible servers know the first name. OpenAI is retiring it for the second.
_DEFAULT_MODEL, _DEFAULT_MODELS_SUCCESSOR = "whisper-1", "gpt-transcribe"
_FORMAT = r"(\b|_)format|verbose_json|logprobs"
_MODEL_IS_GONE = r"model.{0,200}(not.found|not exist|deprecated|retired|shut ?down)|invalid model"

# Two of these ask how sure the model is. Whisper takes the first, and later models the second.
_FORMATS = {
    "segments": {"response_format": "verbose_json"},
    "logprobs": {"response_format": "json", "include[]": "logprobs"},
    "plain": {"response_format": "json"},
}


class OpenAITranscriptionConfig(EndpointConfig, frozen=True, kw_only=True):
    """An `OpenAITranscriptionConfig` holds the keys of an `openai-transcription` stage."""

    model: str = _DEFAULT_MODEL
    api_key_env: str = "DUPLEX_STT_API_KEY"
    language: str = "auto"
    # This is used if a server gives no probabilities. It lets one word interrupt a reply, but does
    # not let a full stop hurry the end of a turn, since half a sentence may get one too.
    assumed_confidence: Annotated[float, Meta(ge=0, le=1)] = 0.7
    # Words are dropped if a local detector finds no speech in the audio, or only a cough.
    check_speech: bool = True


class _Segment(msgspec.Struct):
    text: str = ""
    avg_logprob: float | None = None
    no_speech_prob: float | None = None

    @property
    def is_invented(self) -> bool:
        """Given a noise, Whisper still writes something, but says that it doubts it."""
        return (self.no_speech_prob or 0) > 0.6 and (self.avg_logprob or 0) < math.log(0.6)


class _Token(msgspec.Struct):
    logprob: float | None = None


class _Result(msgspec.Struct):
    text: str
    segments: list[_Segment] | None = None
    logprobs: list[_Token] | None = None
    language: Any = None

    @property
    def is_doubted(self) -> bool:
        return min((each.no_speech_prob or 0 for each in self.segments or ()), default=0) > 0.5


class _Answer(NamedTuple):
    result: _Result
    discarded: str = ""


class _Dialect(msgspec.Struct, frozen=True):
    model: str
    response_format: str = "segments"
    language_field: str = "language"
    max_hint_bytes: int | None = None


class _TranscriptionClient(Client[_Dialect, Utterance, _Answer]):
    """A `_TranscriptionClient` sends requests to one endpoint, and learns its dialect."""

    def __init__(self, config: OpenAITranscriptionConfig, fallback: Fallback | None = None) -> None:
        endpoint = Endpoint(config, "/audio/transcriptions", "recogniser", fallback)
        super().__init__(endpoint, _Dialect(endpoint.model))
        self._language = config.language
        self._has_worked = False
        self._has_taken_a_language = False

    async def probe(self, opening: Prompt) -> None:
        # It names a language in any case, to learn the field before a session names one.
        language = "en" if self._language == "auto" else self._language
        silence = Utterance(bytes(2 * LISTEN_RATE_HZ), language)
        async for _ in self.ask(silence, is_probe=True):
            pass

    async def send(
        self, request: Utterance, dialect: _Dialect, *, is_probe: bool
    ) -> AsyncGenerator[_Answer]:
        fields: dict[str, Any] = {"model": dialect.model, **_FORMATS[dialect.response_format]}
        fields |= self.endpoint.extra_body
        if language := _language_to_name(request, self._language):
            fields[dialect.language_field] = language
        hint = request.hint
        if dialect.max_hint_bytes is not None:
            hint = last_bytes(hint, dialect.max_hint_bytes)
        result = await self._post(request, fields | ({"prompt": hint} if hint else {}), is_probe)
        self._has_worked = True
        self._has_taken_a_language |= bool(language)
        answer = _Answer(result)
        if recites(result.text, hint):
            answer = _Answer(_Result(""), result.text)
        elif may_echo(result.text, hint):  # only the sound can tell whether the caller said it
            unhinted = await self._post(request, fields, is_probe)
            if not agree(result.text, unhinted.text):
                answer = _Answer(unhinted, result.text)
        yield answer

    def alternatives(
        self, request: Utterance, dialect: _Dialect, refusal: EndpointError, *, is_probe: bool
    ) -> Iterator[_Dialect]:
        says = refusal.says
        if request.hint and says("prompt"):
            is_long = len(request.hint.encode()) > _MAX_HINT_BYTES
            if is_long and dialect.max_hint_bytes is None:
                yield replace(dialect, max_hint_bytes=_MAX_HINT_BYTES)
            elif not says("long|length|characters|bytes"):
                yield replace(dialect, max_hint_bytes=0)
            else:
                sent = min(len(request.hint.encode()), dialect.max_hint_bytes or _MAX_HINT_BYTES)
                yield replace(dialect, max_hint_bytes=sent // 2 if sent > 100 else 0)
        elif (language := _language_to_name(request, self._language)) and says("language"):
            is_about_value = says(rf"\b{re.escape(language)}\b") and not says(r"['\"`]languages")
            if not (self._has_taken_a_language or is_about_value):
                yield replace(dialect, language_field="languages[]")
        elif says(_MODEL_IS_GONE) and not says(_FORMAT):
            if dialect.model == _DEFAULT_MODEL:
                yield replace(dialect, model=_DEFAULT_MODELS_SUCCESSOR)
        elif says(_FORMAT) or (refusal.status in (400, 422) and not self._has_worked):
            simpler = "logprobs" if dialect.response_format == "segments" else "plain"
            yield replace(dialect, response_format=simpler)

    async def _post(self, utterance: Utterance, fields: dict[str, Any], is_probe: bool) -> _Result:
        files = {"file": ("speech.wav", _wav(utterance.pcm), "audio/wav")}
        answer = self.endpoint.post(self._read, is_probe=is_probe, data=fields, files=files)
        [result] = [each async for each in answer]
        return result

    async def _read(self, response: httpx.Response) -> AsyncGenerator[_Result]:
        try:
            yield msgspec.json.decode(await response.aread(), type=_Result)
        except (msgspec.DecodeError, UnicodeDecodeError):
            message = f"{self.endpoint.name} sent what is not a transcription"
            raise EndpointError(message, self.endpoint.quote(response.text)) from None


class OpenAITranscriptionStage(StreamStage):
    """An `OpenAITranscriptionStage` sends each utterance to the endpoint as a WAV file."""

    Config = OpenAITranscriptionConfig
    takes = (Utterance,)
    gives = (Transcript,)
    remote = True

    @classmethod
    def pull(cls, config: OpenAITranscriptionConfig) -> Sequence[Path]:
        return SileroSources().paths

    def __init__(self, config: OpenAITranscriptionConfig) -> None:
        self._config = config
        self._presence = SpeechPresence()
        fallbacks = [_TranscriptionClient(config, config.fallback)] if config.fallback else []
        self._failover = Failover(config, [_TranscriptionClient(config), *fallbacks])

    async def warm(self, opening: Prompt) -> None:
        await self._failover.warm(opening)

    def expect(self) -> None:
        self._failover.preferred.endpoint.connect_ahead()

    async def serve(
        self, inputs: AsyncIterator[Utterance], seed: int
    ) -> AsyncGenerator[Transcript]:
        utterance = await anext(inputs)
        prior, named = _prior(utterance), _language_to_name(utterance, self._config.language)
        [answer] = [each async for each in self._failover.ask(utterance)]
        transcript = self._transcript(answer, named)
        is_detected = transcript.text and answer.result.language and not named
        if prior.allowed and is_detected and transcript.language not in prior.allowed:
            utterance = replace(utterance, language=prior.expected)
            [answer] = [each async for each in self._failover.ask(utterance)]
            transcript = self._transcript(answer, prior.expected)
        if transcript.text and await self._is_invented(transcript.text, answer.result, utterance):
            transcript = Transcript("", 0, 1, discarded=answer.discarded or answer.result.text)
        yield transcript

    async def _is_invented(self, text: str, result: _Result, utterance: Utterance) -> bool:
        if not self._config.check_speech:
            return False
        samples = from_pcm16(utterance.pcm)
        return await asyncio.to_thread(
            is_invented, text, samples, self._presence, is_doubted=result.is_doubted
        )

    def _transcript(self, answer: _Answer, named: str | None) -> Transcript:
        """Drop the invented segments, and report a `no_speech` of 0.

        The default threshold for it suits whisper-base. With another model, that could ignore a
        real "stop", which is worse than stopping for a cough.
        """
        result = answer.result
        invented = [each.text for each in result.segments or () if each.is_invented]
        segments = [each for each in result.segments or () if not each.is_invented]
        text = " ".join(each.text for each in segments) if invented else result.text
        text, labels = split_labels(text)
        logprobs = [each.logprob for each in result.logprobs or ()]
        logprobs += [each.avg_logprob for each in segments]
        # A server with nothing to put in these fields may put 0, which is never a real average.
        known = [logprob for logprob in logprobs if logprob is not None]
        confidence = self._config.assumed_confidence
        if known and (mean := statistics.fmean(known)) < 0:
            confidence = math.exp(mean)
        language = named or language_named(str(result.language))
        discarded = " ".join(" ".join([answer.discarded, *invented, labels]).split())
        return Transcript(
            text, confidence, language=language if text else None, discarded=discarded
        )


def _prior(utterance: Utterance) -> LanguagePrior:
    last = utterance.last_language and language_code(utterance.last_language)
    return LanguagePrior(tuple(map(language_code, utterance.languages)), last)


def _language_to_name(utterance: Utterance, configured: str) -> str | None:
    """Return the language to send, or None if the turn is long enough for the endpoint to tell."""
    if (language := utterance.language or configured) != "auto":
        return language_code(language)
    prior = _prior(utterance)
    return None if prior.may_change(len(utterance.pcm) // 2) else prior.expected


def _wav(pcm: bytes) -> bytes:
    return wav_file(pcm.ljust(2 * _MIN_SAMPLES, b"\0"))
