"""The ASGI app has the routes, and its lifespan runs the stages."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from typing import Any, NamedTuple

import structlog
from prometheus_client import CONTENT_TYPE_LATEST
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
from duplex.gateway.auth.client_secrets import ClientSecrets, Presets, PresetStore
from duplex.gateway.auth.refusal_log import RefusalLog
from duplex.gateway.hub import Hub, Services, run_hub
from duplex.gateway.lifecycle import Codec, CodecFactory, Lifecycle
from duplex.gateway.metrics import CallMetrics
from duplex.gateway.peers import Peers
from duplex.gateway.protocols.http.routes import http_routes
from duplex.gateway.protocols.http.work import AudioWork
from duplex.gateway.protocols.live.codec import LiveCodec
from duplex.gateway.protocols.moshi import MoshiCodec
from duplex.gateway.protocols.native.codec import NativeCodec
from duplex.gateway.protocols.realtime.beta import beta_refusal
from duplex.gateway.protocols.realtime.calls import CallRoutes
from duplex.gateway.protocols.realtime.codec import RealtimeCodec
from duplex.gateway.protocols.realtime.minting import mint_secret
from duplex.gateway.protocols.realtime.session import apply_preset
from duplex.gateway.protocols.rest import error_response, rest_route
from duplex.gateway.protocols.sleep import SleepRoutes
from duplex.gateway.protocols.twilio.routes import TwilioRoutes
from duplex.gateway.sleep.watch import SleepWatch
from duplex.gateway.transport.crowd import CrowdLimit
from duplex.gateway.transport.websocket import WebSocketTransport
from duplex.recording.writer import Recorder, recorders
from duplex.reports.observer import call_reporters
from duplex.server.agents import Agents
from duplex.server.holds import Holds
from duplex.server.observer import Observe, SessionLog
from duplex.server.sessions import Sessions
from duplex.server.sleep import WIND_UP_S, asleep
from duplex.session.events import RefusedError
from duplex.stage.extras import install_advice
from duplex.tools.functions import Functions

CODECS: dict[str, type[Codec]] = {
    "/v1/realtime": RealtimeCodec,
    "/v1/duplex": NativeCodec,
    "/v1/live/sessions": LiveCodec,
    "/api/chat": MoshiCodec,
}
"""Each WebSocket route has the codec of its protocol here."""

_NO_LIFESPAN = (
    "the app's lifespan is not running, so it has no stages; a service that mounts it must pass "
    "lifespan=app.router.lifespan_context, or enter that in its own lifespan"
)


class Commons(NamedTuple):
    """The routes of all a server's gateways share these, from before its stages have started."""

    holds: Holds
    presets: Presets
    refusals: RefusalLog

    @classmethod
    def create(cls, presets: Presets | None = None) -> "Commons":
        return cls(Holds(), presets or PresetStore(), RefusalLog())


class _Running(NamedTuple):
    """These parts exist only while the app's lifespan runs."""

    services: Services
    sessions: Sessions
    lifecycle: Lifecycle
    audio_work: AudioWork
    watch: SleepWatch


class _Exporters(NamedTuple):
    """Each gateway has its own of these observers, which write to a disk or to the network."""

    recorders: list[Recorder]
    tracers: list[Observe]


class Gateway:
    """A `Gateway` makes the app, and knows whether it can take calls."""

    def __init__(
        self,
        config: Config,
        commons: Commons | None = None,
        tools: Functions | None = None,
        peers: Peers | None = None,
        no_sleep_routes: str | None = None,
    ) -> None:
        """`no_sleep_routes` says why requests to sleep and to wake are refused, if they are."""
        self._functions = tools or {}
        self._config = config
        self.commons = holds, presets, refusals = commons or Commons.create()
        self._peers = peers or Peers(holds)
        self._secrets = ClientSecrets(config.server.api_key, presets)
        self._access = Access(config.server, self._secrets, refusals)
        self._twilio = TwilioRoutes(
            config, refusals, presets, lambda: self.trouble, self.call, holds
        )
        self._webrtc = CallRoutes(config, self._access, self._peers, self._lifecycle)
        self._sleep = SleepRoutes(config, self._access, self._watch, no_sleep_routes)
        self._services: Services | None = None
        self._in_lifespan = False
        self._running: _Running | None = None

    def app(self) -> Starlette:
        mint = partial(mint_secret, self._config, self._access, self._secrets)
        routes = [
            Route("/health", self.health),
            Route("/metrics", self.metrics),
            rest_route("POST", "/v1/realtime/client_secrets", self._access, mint),
            Route("/v1/realtime/sessions", _beta_sessions, methods=["POST"]),
            Route("/v1/realtime/transcription_sessions", _beta_sessions, methods=["POST"]),
            *self._webrtc.routes(),
            *(WebSocketRoute(path, partial(self.call, kind)) for path, kind in CODECS.items()),
            *self._twilio.routes(),
            *self._sleep.routes(),
            *http_routes(self._config, self._access, self._audio_work),
            WebSocketRoute("/{path:path}", _no_such_route),
            Route("/v1/{path:path}", _unknown_url),
            Route("/{path:path}", _unknown_url, methods=["POST", "PUT", "PATCH", "DELETE"]),
            Mount("/", StaticFiles(directory=asset_folder("web"), html=True)),
        ]
        crowd_limit = Middleware(
            CrowdLimit, self._config.server.max_sessions, self._access.refusals, self._peers
        )
        return Starlette(routes=routes, middleware=[crowd_limit], lifespan=self.lifespan)

    @property
    def trouble(self) -> str | None:
        """Why new callers had better go elsewhere, or None."""
        if not self._running:
            return "the stages are starting"
        return self._running.services.admission.status().trouble

    @property
    def load(self) -> float:
        """The share of its places that are taken, or 1 if it has no time for another call."""
        return self._running.services.admission.load() if self._running else 0

    @property
    def calls(self) -> int:
        return len(self._running.lifecycle.calls) if self._running else 0

    @asynccontextmanager
    async def lifespan(self, _: Any) -> AsyncIterator[None]:
        if (self._config.server.gateways or 1) > 1:
            cause = "only `duplex serve` starts gateways, and this app is one"
            structlog.get_logger().warning("server.gateways is ignored", cause=cause)
        async with self.run():
            yield

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Be a whole server: run the hub, and carry all of its calls."""
        async with (
            self._starting() as exporters,
            run_hub(self._config, self._functions, self.commons.holds) as hub,
            self._carrying(hub.services, exporters),
        ):
            # Not at once, since a call that is being admitted may be what has changed it.
            call_soon = asyncio.get_running_loop().call_soon
            hub.services.sleep.on_change.append(partial(call_soon, self.follow_sleep))
            yield

    @asynccontextmanager
    async def run_hub_for(self, gateways: int) -> AsyncIterator[Hub]:
        """Run the hub for other gateways. This one only says that the stages are starting."""
        async with (
            self._starting(),
            run_hub(self._config, self._functions, self.commons.holds, gateways + 1) as hub,
        ):
            yield hub

    @asynccontextmanager
    async def join(self, services: Services) -> AsyncIterator[None]:
        """Carry calls for a hub that runs in another process."""
        async with self._starting() as exporters, self._carrying(services, exporters):
            yield

    @asynccontextmanager
    async def _starting(self) -> AsyncIterator[_Exporters]:
        """This comes first, so that a wrong folder is found before any model is loaded."""

        def count_stopped_recording() -> None:
            if self._services:
                self._services.metrics.count_stopped_recording()

        self._in_lifespan = True
        try:
            async with (
                recorders(self._config, count_stopped_recording) as recorded,
                _tracing(self._config.server.trace_url) as traced,
            ):
                yield _Exporters(recorded, traced)
        finally:
            self._in_lifespan = False
            self._access.refusals.flush()

    @asynccontextmanager
    async def _carrying(self, services: Services, exporters: _Exporters) -> AsyncIterator[None]:
        self._services = client, admission, metrics, audio_counts, drafts, sleep, tools = services
        config, counted = self._config, CallMetrics(metrics)
        observe: list[Observe] = [SessionLog, lambda *_: counted, *exporters.recorders]
        observe += [*call_reporters(config, drafts, client.seat.gateway), *exporters.tracers]
        back_pressure = [recorder.make_room for recorder in exporters.recorders]
        sessions = Sessions(config, client, admission, observe, metrics.count_lags, back_pressure)
        agents, watch = Agents(config, tools.__getitem__), SleepWatch(sleep)
        lifecycle = Lifecycle(
            config, self._access, sessions, apply_preset, agents, self._peers, watch
        )
        audio_work = AudioWork(config, client, self._peers, audio_counts, watch)
        with closing(sessions):
            self._running = _Running(services, sessions, lifecycle, audio_work, watch)
            try:
                yield
            finally:
                self._running = None
                watch.close()
                lifecycle.close()
                await audio_work.close()
                await self._webrtc.close()
                with suppress(TimeoutError):
                    await asyncio.wait_for(sessions.drain(), WIND_UP_S)

    def follow_sleep(self) -> None:
        """Let waiting callers go on, or end the calls that have outlasted a drain for sleep."""
        if running := self._running:
            running.watch.note_change()
            if running.services.sleep.must_end_calls():
                running.lifecycle.cut(asleep())
                running.audio_work.cut()

    async def drain(self) -> None:
        """Take no new calls, and return when the others have ended or `server.drain_s` is up."""
        if running := self._running:
            log, drain_s = structlog.get_logger(), self._config.server.drain_s
            log.info("draining", sessions=len(running.sessions), deadline_s=drain_s)
            running.audio_work.refuse_more()
            running.watch.close()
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
        sessions, trouble, state = self._running.services.admission.status()
        sleep = {} if state == "awake" else {"sleep": state}
        if trouble:
            return _unavailable(trouble, **sleep)
        places = self._config.server.max_sessions
        return JSONResponse({"status": "ok", "sessions": sessions, "max_sessions": places, **sleep})

    async def metrics(self, request: Request) -> Response:
        if self._config.server.api_key and not self._config.server.open_metrics:
            try:
                self._access.check_key(request)
            except RefusedError as refusal:
                self._access.refusals.note(request, refusal)
                return error_response(refusal)
        if not self._running:
            return self._not_running()
        return Response(self._running.services.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def call(self, kind: CodecFactory, socket: WebSocket) -> None:
        if running := self._running:
            await running.lifecycle.serve(kind, socket, await WebSocketTransport.accept(socket))
            return
        if self._in_lifespan:
            self._access.refusals.note(socket, RefusedError("server_starting", ""))
        await socket.send_denial_response(self._not_running())

    def _audio_work(self) -> AudioWork | None:
        return self._running.audio_work if self._running else None

    def _watch(self) -> SleepWatch | None:
        return self._running.watch if self._running else None

    def _lifecycle(self) -> Lifecycle | None:
        return self._running.lifecycle if self._running else None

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
        cause = f"needs OpenTelemetry: {install_advice('otel')}"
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


def _unavailable(reason: str, **more: str) -> JSONResponse:
    return JSONResponse({"status": "unavailable", "reason": reason, **more}, 503)


def create_app(config: Config, *, tools: Functions | None = None) -> Starlette:
    """Return the server as an ASGI app. Its lifespan starts and ends the stage processes.

    A mounted app's lifespan does not run by itself: give `app.router.lifespan_context` to the
    service that mounts it. `tools` has a function for each agent's tool that has no `url`.
    """
    return Gateway(config, tools=tools).app()
