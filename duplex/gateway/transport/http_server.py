"""`duplex serve` runs the app in uvicorn, with our own protocols and limits."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from duplex.config.schema import ServerConfig
from duplex.gateway.transport.crowd import BoundedHttp
from duplex.gateway.transport.direct import DirectWebSocket
from duplex.gateway.transport.listener import tls_context
from duplex.gateway.transport.websocket import MAX_MESSAGE_BYTES


class HttpServer(uvicorn.Server):
    """An `HttpServer` is uvicorn's server without its signal handlers. Raises `StartError`."""

    def __init__(self, app: ASGIApp, config: ServerConfig, gateways: int = 1) -> None:
        self.tls = tls = tls_context(config)
        self.has_started = asyncio.Event()
        self._http = type("Http", (BoundedHttp,), {"gateways": gateways})
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                log_config=None,
                access_log=False,
                ssl_context_factory=(lambda *_: tls) if tls else None,
                http=self._http,
                ws=DirectWebSocket,
                ws_max_size=MAX_MESSAGE_BYTES,
                ws_per_message_deflate=False,
                timeout_graceful_shutdown=2,  # or a client that is not reading holds up the exit
            )
        )

    def protocol(self) -> asyncio.Protocol:
        """Make the protocol for a connection that somebody else has accepted."""
        protocol: asyncio.Protocol = self._http(self.config, self.server_state, {})
        return protocol

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.has_started.set()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again as it returns, before the stages have been ended."""
        yield
