"""The ASGI app."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket

from duplex.gateway.connection import Connection
from duplex.gateway.realtime.codec import RealtimeCodec
from duplex.pipeline.config import Config
from duplex.pipeline.pipeline import Pipeline, run_pipeline
from duplex.session.roster import Roster


class _Gateway:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._running: tuple[Pipeline, Roster] | None = None

    @asynccontextmanager
    async def lifespan(self, _: Any) -> AsyncIterator[None]:
        async with run_pipeline(self._config) as pipeline:
            self._running = pipeline, Roster(self._config, pipeline.switchboard)
            try:
                yield
            finally:
                self._running = None

    async def health(self, _: Request) -> JSONResponse:
        if not self._running:
            return _unavailable("the stages are starting")
        pipeline, roster = self._running
        if pipeline.trouble:
            return _unavailable(pipeline.trouble)
        most = self._config.server.max_sessions
        return JSONResponse({"status": "ok", "sessions": len(roster), "max_sessions": most})

    async def realtime(self, socket: WebSocket) -> None:
        if not self._running:
            await socket.send_denial_response(_unavailable("the stages are starting"))
            return
        offered = socket.scope.get("subprotocols", ())
        await socket.accept("realtime" if "realtime" in offered else None)
        codec = RealtimeCodec(socket.query_params.get("model", "duplex"))
        await Connection(socket, codec).serve(self._running[1])


def _unavailable(reason: str) -> JSONResponse:
    return JSONResponse({"status": "unavailable", "reason": reason}, 503)


def create_app(config: Config) -> Starlette:
    """Return the server as an ASGI app. Its lifespan starts and ends the stage processes."""
    gateway = _Gateway(config)
    routes = [Route("/health", gateway.health), WebSocketRoute("/v1/realtime", gateway.realtime)]
    return Starlette(routes=routes, lifespan=gateway.lifespan)
