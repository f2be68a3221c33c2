"""A question is spoken to the whole server, and a recogniser listens to the answer."""

import asyncio
import difflib
import re
import secrets
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from duplex.audio.formats import audible_span, from_pcm16, to_pcm16
from duplex.audio.resample import resample
from duplex.check.child import ChildError, Children
from duplex.check.findings import PIPELINE, Finding, Status
from duplex.check.trials import samples
from duplex.check.trials.rows import run_rows
from duplex.client import file_call
from duplex.config.kinds import find_kind
from duplex.config.loading import load_config
from duplex.config.replicas import flatten, replicate
from duplex.config.routes import SESSION, route
from duplex.config.schema import Config, ServerConfig, Settings
from duplex.gateway import server
from duplex.stage.checking import Sample
from duplex.stage.contract import StageConfig
from duplex.stage.language_tags import code_of
from duplex.stage.payloads import LISTEN_RATE_HZ, Transcript, Utterance

START, CALL, SPEECH = CHECKS = "start", "call", "speech"
_MIN_MATCH = 0.6  # of the letters. Numbers and names are often spelt in another way.

_found = partial(Finding, PIPELINE)


async def converse(config: Config, children: Children, folder: Path) -> AsyncIterator[Finding]:
    """Yield a finding for each check, up to the first that the others cannot do without."""
    stages, able = flatten(replicate(config.stages)), config.abilities
    is_noise = any(stage.has_random_weights() for stage in stages.values())
    recogniser = _recogniser(config)
    is_deaf = bool(recogniser and recogniser.has_random_weights() and not (able.lead or able.hears))
    check, exchange = START, None
    try:
        async for result in children.run(partial(_call, _private(config, folder), not is_deaf)):
            if isinstance(result, file_call.Exchange):
                exchange = result
            else:
                yield _found(START, Status.PASSED, "a server starts with all the stages together")
                check = CALL
    except ChildError as error:
        yield _found(check, Status.FAILED, str(error), error.log)
        return
    if not exchange:
        yield _found(CALL, Status.SKIPPED, "a recogniser with random weights hears no question")
        return
    yield _found(CALL, *_judge_call(exchange, config, is_noise=is_noise))
    if is_noise:
        yield _found(SPEECH, Status.SKIPPED, "random weights make noise, and not speech")
    elif exchange.pcm:
        yield await _judge_speech(exchange, config, children)


def _private(config: Config, folder: Path) -> Config:
    """The config on loopback, with nothing that would reach the deployment's files or services."""
    own = ServerConfig(
        port=0,
        gateways=1,
        max_sessions=config.server.max_sessions,
        min_headroom=0,
        api_key=secrets.token_urlsafe(),
        seed=0,
        outbox=str(folder),
    )
    given = config.session
    session = Settings(
        instructions=given.instructions,
        voice=given.voice,
        language=given.language,
        languages=given.languages,
        sampling=given.sampling,
        interruptible=given.interruptible,
        holding_phrase="",
        apology="",
    )
    return replace(config, server=own, session=session, agents={})


async def _call(config: Config, asks: bool) -> AsyncIterator[str | file_call.Exchange]:
    urls = asyncio.Queue[str]()
    serving = asyncio.create_task(server.serve(config, urls.put_nowait))
    serving.add_done_callback(lambda _: urls.put_nowait(""))
    try:
        if not (url := await urls.get()):
            await serving  # which raises the cause
        yield url
        if asks:
            sound = samples.question(0, file_call.RATE_HZ).samples
            yield await file_call.call(url, config.server.api_key, sound)
    finally:
        serving.cancel()  # which ends the stages, and frees their memory for the recogniser
        await asyncio.wait([serving])


def _judge_call(
    exchange: file_call.Exchange, config: Config, *, is_noise: bool
) -> tuple[Status, str]:
    sound, heard = from_pcm16(exchange.pcm), " ".join(exchange.heard)
    asked, language = samples.question(0, LISTEN_RATE_HZ).text, config.session.named_language
    if not audible_span(sound):
        return Status.FAILED, f'the answer, "{exchange.answer}", had no sound'
    if exchange.dropped_ms:
        return Status.FAILED, f"the model was too slow to hear {exchange.dropped_ms} ms of the call"
    is_english = code_of(language or "en") == "en"
    if heard and is_english and not is_noise and _match(asked, heard) < _MIN_MATCH:
        return Status.FAILED, f'"{asked}" was heard as "{heard}"'
    detail = f'"{heard or asked}" got {len(sound) / file_call.RATE_HZ:.1f} s of sound'
    if exchange.latency_s is not None:
        detail += f" after {exchange.latency_s * 1000:.0f} ms"
    return Status.PASSED, detail if is_noise else f'{detail}: "{exchange.answer.strip()}"'


async def _judge_speech(
    exchange: file_call.Exchange, config: Config, children: Children
) -> Finding:
    recogniser = _recogniser(config) or load_config("cpu").stages["asr"]
    sound = resample(from_pcm16(exchange.pcm), file_call.RATE_HZ, LISTEN_RATE_HZ)
    utterance = Utterance(to_pcm16(sound), config.session.named_language)
    try:
        listening = partial(_listen, recogniser, utterance, config.http.stall_timeout_s)
        [heard] = [text async for text in children.run(listening)]
    except ChildError as error:
        return _found(SPEECH, Status.SKIPPED, f"no recogniser could listen: {error}", error.log)
    match = _match(exchange.answer, heard)
    detail = f'a recogniser heard "{heard}", which is {match:.0%} like the text'
    return _found(SPEECH, Status.PASSED if match >= _MIN_MATCH else Status.FAILED, detail)


async def _listen(config: StageConfig, utterance: Utterance, stall_s: float) -> AsyncIterator[str]:
    stage = find_kind(config.kind)(config)
    [outputs], _ = await run_rows(stage, {0: Sample([utterance], 1)}, stall_s)
    yield " ".join(each.text for each in outputs if isinstance(each, Transcript)).strip()


def _recogniser(config: Config) -> StageConfig | None:
    name = route(config)[SESSION].get("Utterance")
    return next(iter(replicate(config.stages)[name].values())) if name else None


def _match(written: str, heard: str) -> float:
    """Letters are compared, since some scripts put no spaces between words."""
    one, other = (re.sub(r"\W", "", text.casefold()) for text in (written, heard))
    return difflib.SequenceMatcher(None, one, other, autojunk=False).ratio() if one else 0
