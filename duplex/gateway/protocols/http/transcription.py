"""`POST /v1/audio/transcriptions` finds the speech in a file, and transcribes it piece by piece."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import BinaryIO

import structlog
from msgspec.structs import replace
from starlette.responses import Response

from duplex.config.schema import Config, Settings
from duplex.gateway.peers import Peers
from duplex.gateway.protocols.http.detection import by_detector, by_loudness
from duplex.gateway.protocols.http.exchange import EVENT_STREAM, Exchange, event, settings_for
from duplex.gateway.protocols.http.form import Fields, read_form
from duplex.gateway.protocols.http.jobs import Jobs
from duplex.gateway.protocols.http.segmenter import Piece, Segmenter
from duplex.gateway.protocols.http.transcript import FileTranscript, Segment
from duplex.gateway.protocols.http.upload import decode
from duplex.pipeline.priority import Priority
from duplex.session.core import changed_settings
from duplex.session.languages.choice import session_tag, spoken_after
from duplex.stage.language_tags import code_of
from duplex.stage.payloads import LISTEN_RATE_HZ, Transcript, Utterance


async def transcribe(
    config: Config, peers: Peers, exchange: Exchange, jobs: Jobs
) -> Response | None:
    """Return the transcript, unless it was streamed. Raises `RefusedError`.

    The requests of all gateways take turns at the recogniser, so it has one piece at a time.
    """
    async with read_form(exchange, config.http) as (asked, file):
        settings, spoken = _settings(config, asked), None
        segmenter = Segmenter(asked.threshold, asked.pre_roll_ms, asked.pause_ms)
        transcript = FileTranscript()
        async with aclosing(_pieces(config, file, segmenter, jobs)) as pieces:
            async for piece in pieces:
                async with peers.lock("recogniser"):
                    heard = await _recognise(piece, settings, spoken, jobs)
                exchange.audio_s = piece.end_s
                spoken = spoken_after(settings, spoken, heard.text, heard.language)
                if heard.text:
                    delta = transcript.add(Segment(piece.start_s, piece.end_s, heard))
                    if asked.stream:
                        told = event("transcript.text.delta", delta=delta)
                        await exchange.write(EVENT_STREAM, told)
    exchange.audio_s = segmenter.samples / LISTEN_RATE_HZ
    if asked.stream:
        await exchange.write(EVENT_STREAM, event("transcript.text.done", **transcript.summary()))
        return None
    language = code_of(session_tag(settings) or "")
    return transcript.response(asked.response_format, exchange.audio_s, language)


def _settings(config: Config, asked: Fields) -> Settings:
    settings = settings_for(config, asked.model)
    if asked.language or asked.languages:
        named: dict[str, object] = {
            "language": asked.language or "auto",
            "languages": asked.languages or settings.languages,
        }
        settings = changed_settings(settings, named, config.abilities.heard_languages)
    return replace(
        settings,
        transcription_prompt=asked.prompt or settings.transcription_prompt,
        keywords=asked.keywords or settings.keywords,
    )


async def _pieces(
    config: Config, file: BinaryIO, segmenter: Segmenter, jobs: Jobs
) -> AsyncGenerator[Piece]:
    before = b""
    async with aclosing(decode(file, config.http)) as blocks:
        async for block in blocks:
            if config.abilities.detects_speech:
                probabilities = await by_detector(jobs, before, block)
            else:
                probabilities = by_loudness(block)
            for piece in segmenter.push(block, probabilities):
                yield piece
            before = block
    for piece in segmenter.end():
        yield piece


async def _recognise(
    piece: Piece, settings: Settings, spoken: str | None, jobs: Jobs
) -> Transcript:
    utterance = Utterance(
        piece.pcm,
        settings.language,
        hint=settings.transcription_hint(),
        languages=settings.languages,
        last_language=spoken,
        bulk=True,
    )
    whole = Transcript("")
    with jobs.start(utterance, Priority.BULK) as job:
        while isinstance(part := await job.next(), Transcript):
            if part.discarded:
                log = structlog.get_logger(at_s=round(piece.start_s, 1))
                log.info("the recogniser discarded text in a file", chars=len(part.discarded))
            if words := part.text.split():
                whole = replace(part, text=" ".join([*whole.text.split(), *words]))
    return whole
