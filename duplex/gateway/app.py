"""The ASGI app has the routes, and its lifespan runs the stages."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from typing import Any, NamedTuple

import structlog
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.websockets import WebSocket

from duplex.assets import asset_folder
from duplex.config.errors import ConfigError
from duplex.config.schema import Config
from duplex.gateway.auth.access import Access
from duplex.gateway.auth.client_secrets import ClientSecrets, Presets
from duplex.gateway.lifecycle import Codec, CodecFactory, Lifecycle
from duplex.gateway.metrics import Metrics
from duplex.gateway.peers import Peers
from duplex.gateway.protocols.http.routes import http_routes
from duplex.gateway.protocols.http.work import AudioWork
from duplex.gateway.protocols.live.codec import LiveCodec
from duplex.gateway.protocols.moshi import MoshiCodec
from duplex.gateway.protocols.native.codec import NativeCodec
from duplex.gateway.protocols.realtime.beta import beta_refusal
from duplex.gateway.protocols.realtime.codec import RealtimeCodec
from duplex.gateway.protocols.realtime.minting import error_response, mint_secret
from duplex.gateway.protocols.realtime.session import apply_preset
from duplex.gateway.protocols.twilio.routes import TwilioRoutes
from duplex.gateway.transport.crowd import CrowdLimit
from duplex.gateway.transport.websocket import WebSocketTransport
from duplex.pipeline.host.pipeline import Pipeline, run_pipeline
from duplex.recording.writer import recorders
from duplex.reports.delivery import reporting
from duplex.server.agents import Agents
from duplex.server.observer import Observe, SessionLog
from duplex.server.sessions import Sessions
from duplex.session.events import RefusedError
from duplex.session.languages.stock_phrases import cached_greetings, cached_phrases
from duplex.tools.functions import Functions
from duplex.tools.stage import open_tools

CODECS: dict[str, type[Codec]] = {
    "/v1/realtime": RealtimeCodec,
    "/v1/duplex": NativeCodec,
    "/v1/live/sessions": LiveCodec,
    "/api/chat": MoshiCodec,
}
"""Each WebSocket route has the codec of its protocol here."""

# Calls that a shutdown cuts have this long for their last words, tools and report fields.
_WIND_UP_S = 3

_NO_LIFESPAN = (
    "the app's lifespan is not running, so it has no stages; a service that mounts it must pass "
    "lifespan=app.router.lifespan_context, or enter that in its own lifespan"
)


class _Running(NamedTuple):
    """These parts exist only while the app's lifespan runs."""

    pipeline: Pipeline
    sessions: Sessions
    lifecycle: Lifecycle
    metrics: Metrics
    audio_work: AudioWork


class Gateway:
    """A `Gateway` makes the app, and knows whether it can take calls."""

    def __init__(
        self, config: Config, presets: Presets | None = None, tools: Functions | None = None
    ) -> None:
        self._functions = tools or {}
        self._config = config
        self._peers = Peers()
        self._secrets = ClientSecrets(config.server.api_key, presets)
        self._access = Access(config.server, self._secrets)
        self._twilio = TwilioRoutes(
            config, self._access.refusals, presets, lambda: self.trouble, self.call
        )
        self._in_lifespan = False
        self._running: _Running | None = None

    def app(self) -> Starlette:
        mint = partial(mint_secret, self._config, self._access, self._secrets)
        routes = [
            Route("/health", self.health),
            Route("/metrics", self.metrics),
            Route("/v1/realtime/client_secrets", mint, methods=["POST"]),
            Route("/v1/realtime/sessions", _beta_sessions, methods=["POST"]),
            Route("/v1/realtime/transcription_sessions", _beta_sessions, methods=["POST"]),
            *(WebSocketRoute(path, partial(self.call, kind)) for path, kind in CODECS.items()),
            *self._twilio.routes(),
            *http_routes(self._config, self._access, self._audio_work),
            WebSocketRoute("/{path:path}", _no_such_route),
            Route("/v1/{path:path}", _unknown_url),
            Route("/{path:path}", _unknown_url, methods=["POST", "PUT", "PATCH", "DELETE"]),
            Mount("/", StaticFiles(directory=asset_folder("web"), html=True)),
        ]
        crowd_limit = Middleware(
            CrowdLimit, self._config.server.max_sessions, self._access.refusals
        )
        return Starlette(routes=routes, middleware=[crowd_limit], lifespan=self.lifespan)

    @property
    def trouble(self) -> str | None:
        """Why new callers had better go elsewhere, or None."""
        if not self._running:
            return "the stages are starting"
        if self._running.sessions.is_draining:
            return "the server is shutting down"
        return self._running.pipeline.trouble

    @property
    def load(self) -> float:
        """The share of its places that are taken, or 1 if it has no time for another call."""
        server = self._config.server
        if not (self._running and (sessions := self._running.sessions)):
            return 0
        is_short_of_time = sessions.headroom() < server.min_headroom
        return 1 if is_short_of_time else min(1, len(sessions) / sessions.places())

    @asynccontextmanager
    async def lifespan(self, _: Any) -> AsyncIterator[None]:
        self._in_lifespan = True
        try:
            metrics = Metrics()
            phrases = [*cached_phrases(self._config), *cached_greetings(self._config)]
            async with (
                recorders(self._config, metrics.recordings_stopped.inc) as recorded,
                _tracing(self._config.server.trace_url) as traced,
                reporting(self._config) as reported,
                open_tools(self._config, self._functions) as tools,
                run_pipeline(self._config, phrases, [tools]) as pipeline,
            ):
                observe: list[Observe] = [SessionLog, lambda *_: metrics, *recorded]
                observe += [*reported, *traced]
                back_pressure = [recorder.make_room for recorder in recorded]
                sessions = Sessions(
                    self._config, pipeline, observe, metrics.loop_lag.observe, back_pressure
                )
                audio_work = AudioWork(self._config, pipeline.client, self._peers)
                metrics.watch(pipeline, sessions, audio_work, *reported)
                agents = Agents(self._config, tools.definitions)
                await agents.prepare(pipeline.client)
                lifecycle = Lifecycle(self._config, self._access, sessions, apply_preset, agents)
                with closing(sessions):
                    self._running = _Running(pipeline, sessions, lifecycle, metrics, audio_work)
                    try:
                        yield
                    finally:
                        self._running = None
                        lifecycle.close()
                        await audio_work.close()
                        with suppress(TimeoutError):
                            await asyncio.wait_for(sessions.drain(), _WIND_UP_S)
        finally:
            self._in_lifespan = False
            self._access.refusals.flush()

    async def drain(self) -> None:
        """Take no new calls, and return when the others have ended or `server.drain_s` is up."""
        if running := self._running:
            log, drain_s = structlog.get_logger(), self._config.server.drain_s
            log.info("draining", sessions=len(running.sessions), deadline_s=drain_s)
            running.audio_work.refuse_more()
            with suppress(TimeoutError):
                async with asyncio.timeout(drain_s):
                    await running.sessions.drain()
                    await running.audio_work.drain()
            await running.audio_work.close()
            log.info("drained", sessions_cut=len(running.sessions))
            await self._twilio.close(running.lifecycle)

    async def health(self, _: Request) -> JSONResponse:
        if not self._running:
            return self._not_running()
        if trouble := self.trouble:
            return _unavailable(trouble)
        sessions, places = len(self._running.sessions), self._config.server.max_sessions
        return JSONResponse({"status": "ok", "sessions": sessions, "max_sessions": places})

    async def metrics(self, request: Request) -> Response:
        if self._config.server.api_key and not self._config.server.open_metrics:
            try:
                self._access.check_key(request)
            except RefusedError as refusal:
                self._access.refusals.note(request, refusal)
                return error_response(refusal)
        return self._running.metrics.response() if self._running else self._not_running()

    async def call(self, kind: CodecFactory, socket: WebSocket) -> None:
        if running := self._running:
            await running.lifecycle.serve(kind, socket, await WebSocketTransport.accept(socket))
            return
        if self._in_lifespan:
            self._access.refusals.note(socket, RefusedError("server_starting", ""))
        await socket.send_denial_response(self._not_running())

    def _audio_work(self) -> AudioWork | None:
        return self._running.audio_work if self._running else None

    def _not_running(self) -> JSONResponse:
        if self._in_lifespan:
            return _unavailable("the stages are starting")
        # Also logged, since few WebSocket clients show the body of a refusal.
        structlog.get_logger().error("not started", cause=_NO_LIFESPAN)
        return JSONResponse({"status": "not_started", "reason": _NO_LIFESPAN}, 503)


@asynccontextmanager
async def _tracing(url: str | None) -> AsyncIterator[list[Observe]]:
    """Give the observer that `server.trace_url` asks for, if any. Raises `ConfigError`."""
    if url is None:
        yield []
        return
    try:
        from duplex.server.tracing import exporting
    except ImportError as error:
        cause = "needs OpenTelemetry: pip install 'duplex-server[otel]'"
        raise ConfigError(f"server.trace_url: {cause} ({error})") from None
    async with exporting(url) as observe:
        yield [observe]


async def _beta_sessions(_: Request) -> Response:
    return error_response(beta_refusal())


async def _unknown_url(request: Request) -> Response:
    asked = f"{request.method} {request.scope['path'][:200]}"
    return error_response(RefusedError("unknown_url", f"this server has no route for {asked}"))


async def _no_such_route(socket: WebSocket) -> None:
    body = {"error": "no such route", "routes": list(CODECS)}
    await socket.send_denial_response(JSONResponse(body, 404))


def _unavailable(reason: str) -> JSONResponse:
    return JSONResponse({"status": "unavailable", "reason": reason}, 503)


def create_app(config: Config, *, tools: Functions | None = None) -> Starlette:
    """Return the server as an ASGI app. Its lifespan starts and ends the stage processes.

    A mounted app's lifespan does not run by itself: give `app.router.lifespan_context` to the
    service that mounts it. `tools` has a function for each agent's tool that has no `url`.
    """
    return Gateway(config, tools=tools).app()
