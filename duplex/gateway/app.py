"""The ASGI app."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any, NamedTuple

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.websockets import WebSocket

from duplex.assets import asset_folder
from duplex.gateway.native import NativeCalls
from duplex.gateway.realtime.route import serve_realtime
from duplex.pipeline.config import Config
from duplex.pipeline.pipeline import Pipeline, run_pipeline
from duplex.session.roster import Roster

_STARTING = "the stages are starting"


class _Running(NamedTuple):
    pipeline: Pipeline
    roster: Roster
    native_calls: NativeCalls


class _Gateway:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._running: _Running | None = None

    @asynccontextmanager
    async def lifespan(self, _: Any) -> AsyncIterator[None]:
        async with run_pipeline(self._config) as pipeline:
            roster = Roster(self._config, pipeline.switchboard)
            with closing(NativeCalls(self._config, roster)) as native_calls:
                self._running = _Running(pipeline, roster, native_calls)
                try:
                    yield
                finally:
                    self._running = None

    async def health(self, _: Request) -> JSONResponse:
        if not self._running:
            return _unavailable(_STARTING)
        if trouble := self._running.pipeline.trouble:
            return _unavailable(trouble)
        sessions, most = len(self._running.roster), self._config.server.max_sessions
        return JSONResponse({"status": "ok", "sessions": sessions, "max_sessions": most})

    async def realtime(self, socket: WebSocket) -> None:
        if self._running:
            await serve_realtime(socket, self._config, self._running.roster)
        else:
            await socket.send_denial_response(_unavailable(_STARTING))

    async def native(self, socket: WebSocket) -> None:
        if self._running:
            await self._running.native_calls.serve(socket)
        else:
            await socket.send_denial_response(_unavailable(_STARTING))


async def _no_such_route(socket: WebSocket) -> None:
    routes = {"error": "no such route", "routes": ["/v1/realtime", "/v1/duplex"]}
    await socket.send_denial_response(JSONResponse(routes, 404))


def _unavailable(reason: str) -> JSONResponse:
    return JSONResponse({"status": "unavailable", "reason": reason}, 503)


def create_app(config: Config) -> Starlette:
    """Return the server as an ASGI app. Its lifespan starts and ends the stage processes."""
    gateway = _Gateway(config)
    routes = [
        Route("/health", gateway.health),
        WebSocketRoute("/v1/realtime", gateway.realtime),
        WebSocketRoute("/v1/duplex", gateway.native),
        WebSocketRoute("/{path:path}", _no_such_route),
        Mount("/", StaticFiles(directory=asset_folder("web"), html=True)),
    ]
    return Starlette(routes=routes, lifespan=gateway.lifespan)
