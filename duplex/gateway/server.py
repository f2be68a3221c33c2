"""Running the app by itself, as `duplex serve` does."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable, Iterator

import uvicorn

from duplex.gateway.app import create_app
from duplex.gateway.connection import MAX_MESSAGE_BYTES
from duplex.pipeline.config import Config
from duplex.pipeline.supervisor import StartError


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again as it returns, before the stages have been ended."""
        yield


async def serve(config: Config, on_warm: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM. Raises `StartError`.

    The port is open from the start, so that a clash is found at once and /health can say that
    the stages are loading.
    """
    app = create_app(config)
    server = _Server(
        uvicorn.Config(
            app,
            lifespan="off",
            log_config=None,
            access_log=False,
            ws="websockets-sansio",
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            timeout_graceful_shutdown=2,  # or a client that is not reading would hold up the exit
        )
    )

    async def run_stages(address: str) -> None:
        async with app.router.lifespan_context(app):
            on_warm(address)
            await asyncio.Event().wait()

    def stop(*_: object) -> None:
        server.should_exit = True

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    with _listen(config.server.host, config.server.port) as listener:
        host, port = listener.getsockname()[:2]
        stages = asyncio.create_task(
            run_stages(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        )
        stages.add_done_callback(stop)
        try:
            await server.serve([listener])
        finally:
            stages.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await stages


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise StartError(f"cannot listen on {host}:{port}: {error.strerror or error}") from error
