"""`duplex serve` runs the app in uvicorn, and drains its calls when it is told to stop."""

import asyncio
import contextlib
import gc
import signal
from collections.abc import Callable, Iterator

import uvicorn

from duplex.config.schema import Config
from duplex.gateway.app import Gateway
from duplex.gateway.transport.crowd import BoundedHttp
from duplex.gateway.transport.direct import DirectWebSocket
from duplex.gateway.transport.listener import listen, tls_context
from duplex.gateway.transport.websocket import MAX_MESSAGE_BYTES


class _Server(uvicorn.Server):
    """A `_Server` is uvicorn's server without its signal handlers."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again as it returns, before the stages have been ended."""
        yield


async def serve(config: Config, on_warm: Callable[[str], None]) -> None:
    """Serve until SIGINT, or until SIGTERM has drained the calls. Raises `StartError`.

    The port is open from the start, so that a clash is found at once and /health can say that
    the stages are loading. `on_warm` is given the page's URL.
    """
    gateway = Gateway(config)
    app = gateway.app()
    tls = tls_context(config.server)
    server = _Server(
        uvicorn.Config(
            app,
            lifespan="off",
            log_config=None,
            access_log=False,
            ssl_context_factory=(lambda *_: tls) if tls else None,
            http=BoundedHttp,
            ws=DirectWebSocket,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            timeout_graceful_shutdown=2,  # or a client that is not reading would hold up the exit
        )
    )

    async def run_stages(url: str) -> None:
        async with app.router.lifespan_context(app):
            gc.freeze()  # or a full collection would walk every library's objects in mid-call
            on_warm(url)
            await asyncio.Event().wait()

    def stop(*_: object) -> None:
        server.should_exit = True

    async def drain() -> None:
        await terminated.wait()
        loop.add_signal_handler(signal.SIGTERM, stop)  # a second one does not wait
        await gateway.drain()

    loop, terminated = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGINT, stop)
    loop.add_signal_handler(signal.SIGTERM, terminated.set)
    with listen(config.server) as listener:
        host, port = listener.getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        url = f"{'https' if tls else 'http'}://{address}"
        stages, draining = asyncio.create_task(run_stages(url)), asyncio.create_task(drain())
        stages.add_done_callback(stop)
        draining.add_done_callback(stop)
        try:
            await server.serve([listener])
        finally:
            draining.cancel()
            stages.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await stages
