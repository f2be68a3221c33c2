"""`duplex serve` runs the stages and the gateways, and drains the calls when it is told to stop."""

import asyncio
import contextlib
import gc
import signal
import socket
from collections.abc import Callable

from duplex.config.schema import Config
from duplex.gateway.app import Gateway
from duplex.gateway.processes.count import count_gateways
from duplex.gateway.processes.supervisor import allow_more_files, run_gateways
from duplex.gateway.transport.http_server import HttpServer
from duplex.gateway.transport.listener import listen
from duplex.stage.cores import usable_cores


async def serve(config: Config, on_warm: Callable[[str], None]) -> None:
    """Serve until SIGINT, or until SIGTERM has drained the calls. Raises `StartError`.

    The port is open from the start, so that a clash is found at once and /health can say that
    the stages are loading. This process's own gateway answers until then, and from then on too if
    it is the only one. `on_warm` is given the page's URL.
    """
    gateway, gateways = Gateway(config), count_gateways(config.server, usable_cores())
    server = HttpServer(gateway.app(), config.server)
    drain_calls = gateway.drain

    async def run_stages(listener: socket.socket) -> None:
        nonlocal drain_calls
        async with contextlib.AsyncExitStack() as stack:
            if gateways == 1:
                await stack.enter_async_context(gateway.run())
            else:
                allow_more_files()
                hub = await stack.enter_async_context(gateway.run_hub_for(gateways))
                server.should_exit = True
                await asyncio.shield(serving)
                running = run_gateways(config, hub, gateway.commons, listener)
                drain_calls = (await stack.enter_async_context(running)).drain
            gc.freeze()  # or a full collection would walk every library's objects in mid-call
            host, port = listener.getsockname()[:2]
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            on_warm(f"{'https' if server.tls else 'http'}://{address}")
            await asyncio.Event().wait()

    async def drain() -> None:
        await terminated.wait()
        loop.add_signal_handler(signal.SIGTERM, stopped.set)  # a second one does not wait
        await drain_calls()

    loop, terminated, stopped = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGINT, stopped.set)
    loop.add_signal_handler(signal.SIGTERM, terminated.set)
    with listen(config.server) as listener, listener.dup() as own_listener:
        stages, draining = asyncio.create_task(run_stages(listener)), asyncio.create_task(drain())
        serving = asyncio.create_task(server.serve([own_listener]))
        for task in (stages, draining):
            task.add_done_callback(lambda _: stopped.set())
        serving.add_done_callback(lambda _: None if server.should_exit else stopped.set())
        try:
            await stopped.wait()
            server.should_exit = True
            await serving
        finally:
            draining.cancel()
            stages.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await stages
