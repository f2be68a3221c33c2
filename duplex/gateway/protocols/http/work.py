"""Requests for speech and transcription are admitted, run, counted and ended here."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Literal

import structlog
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from duplex.config.routes import SESSION, route
from duplex.config.schema import Config
from duplex.gateway.peers import Peers
from duplex.gateway.protocols.http.exchange import Exchange
from duplex.gateway.protocols.http.jobs import Jobs
from duplex.gateway.protocols.http.speech import speak
from duplex.gateway.protocols.http.transcription import transcribe
from duplex.gateway.sleep.watch import SleepWatch
from duplex.gateway.transport.crowd import lift_time_limit
from duplex.pipeline.host.client import PipelineClient
from duplex.server.holds import Holds
from duplex.server.sleep import asleep
from duplex.session.events import RefusedError

Kind = Literal["speech", "transcriptions"]

_NEEDS: dict[Kind, tuple[str, str]] = {
    "speech": ("Say", "speaks a given text"),
    "transcriptions": ("Utterance", "transcribes"),
}
_HELD = "audio request"
_RESULTS = "completed", "refused", "busy", "failed", "abandoned"
_RESULT_OF_CODE = {
    "rate_limit_exceeded": "busy",
    "server_draining": "busy",
    "server_asleep": "busy",
    "server_error": "failed",
}


def kinds_served(config: Config) -> set[Kind]:
    entries = route(config)[SESSION]
    return {kind for kind, (payload, _) in _NEEDS.items() if payload in entries}


class AudioCounts(Collector):
    """`AudioCounts` gives the metrics of all gateways' requests. A server has one."""

    def __init__(self, holds: Holds) -> None:
        self._holds = holds
        self._results = Counter[tuple[str, str]]()
        self._audio_s = defaultdict[str, float](float)

    def count(self, kind: Kind, result: str, audio_s: float) -> None:
        self._results[kind, result] += 1
        self._audio_s[kind] += audio_s

    def running(self) -> int:
        return self._holds.count(_HELD)

    def collect(self) -> Iterator[Metric]:
        ended = CounterMetricFamily(
            "duplex_audio_requests", "Requests that have ended", labels=["route", "result"]
        )
        audio = CounterMetricFamily(
            "duplex_audio_request_seconds", "Audio that they spoke or heard", labels=["route"]
        )
        for kind in _NEEDS:
            audio.add_metric([kind], self._audio_s[kind])
            for result in _RESULTS:
                ended.add_metric([kind, result], self._results[kind, result])
        yield from (ended, audio)
        yield GaugeMetricFamily("duplex_audio_requests_open", "Those running", self.running())


class AudioWork:
    """`AudioWork` holds the requests that are running. They take no places from calls."""

    def __init__(
        self,
        config: Config,
        client: PipelineClient,
        peers: Peers,
        counts: AudioCounts,
        watch: SleepWatch,
    ) -> None:
        self._watch = watch
        self._counts = counts
        self._peers = peers
        self._config = config
        self._client = client
        self._served = kinds_served(config)
        self._answers: dict[Kind, Callable[[Exchange, Jobs], Awaitable[Response | None]]] = {
            "speech": partial(speak, config),
            "transcriptions": partial(transcribe, config, peers),
        }
        self._running: set[asyncio.Task[Response | None]] = set()
        self._is_draining = False

    async def serve(self, kind: Kind, exchange: Exchange) -> None:
        began, result, cause = time.monotonic(), "failed", None
        try:
            self._admit(kind)
            lift_time_limit(exchange.request.scope)
            await exchange.end(await self._run(kind, exchange))
            result = "completed"
        except ClientDisconnect:
            result = "abandoned"
        except RefusedError as refusal:
            result = _RESULT_OF_CODE.get(refusal.code, "refused")
            if result != "failed":
                raise
            cause = str(refusal)
            await exchange.fail(refusal)
        finally:
            self._counts.count(kind, result, exchange.audio_s)
            if result not in ("refused", "busy"):  # the log of refusals has those
                log = structlog.get_logger(route=kind, result=result, audio_s=exchange.audio_s)
                tell = partial(log.warning, cause=cause) if cause else log.info
                tell("audio request ended", took_s=round(time.monotonic() - began, 3))

    def refuse_more(self) -> None:
        self._is_draining = True

    async def drain(self) -> None:
        """Wait until the requests that are running have ended."""
        while self._running:
            await asyncio.wait(self._running)

    async def close(self) -> None:
        """Fail the requests that are still running."""
        self.refuse_more()
        self.cut()
        await self.drain()

    def cut(self) -> None:
        for task in self._running:
            task.cancel()

    def _admit(self, kind: Kind) -> None:
        if kind not in self._served:
            cause = f"this server's pipeline has no stage that {_NEEDS[kind][1]}"
            raise RefusedError("stage_not_found", cause)
        if self._is_draining:
            raise RefusedError("server_draining", "the server is shutting down; try again")
        if self._watch.sleep.is_closed():
            raise asleep()
        if not self._peers.take(_HELD, limit := self._config.http.max_requests):
            cause = f"{limit} audio requests are running (http.max_requests); try again later"
            raise RefusedError("rate_limit_exceeded", cause)

    async def _run(self, kind: Kind, exchange: Exchange) -> Response | None:
        """Work until the answer is made, the client leaves or the server stops."""
        work = asyncio.create_task(self._answer(kind, exchange))
        self._running.add(work)
        work.add_done_callback(self._release)
        leaving = asyncio.create_task(exchange.until_client_leaves())
        leaving.add_done_callback(lambda _: work.cancel())
        try:
            return await work
        except asyncio.CancelledError:
            if leaving.done():
                raise ClientDisconnect from None
            if not self._is_draining and self._watch.sleep.is_closed():
                raise asleep() from None
            raise RefusedError("server_error", "the server has shut down; try again") from None
        finally:
            leaving.cancel()

    def _release(self, work: asyncio.Task[Response | None]) -> None:
        self._running.discard(work)
        self._peers.give_back(_HELD)

    async def _answer(self, kind: Kind, exchange: Exchange) -> Response | None:
        if not self._watch.sleep.welcome():
            await self._watch.until_awake()
        with closing(Jobs(self._client, self._config)) as jobs:
            try:
                return await self._answers[kind](exchange, jobs)
            except OSError as error:  # such as a disk with no room for the upload
                raise RefusedError("server_error", f"the server failed: {error.strerror}") from None
