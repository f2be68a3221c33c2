"""A gateway's process takes its plan and orders from standard input, and reports on its output."""

import asyncio
import contextlib
import gc
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import msgspec
import structlog
import uvloop

from duplex.config.errors import ConfigError
from duplex.gateway.app import Commons, Gateway
from duplex.gateway.auth.client_secrets import PresetStore
from duplex.gateway.auth.refusal_log import RefusalLog
from duplex.gateway.hub import Services
from duplex.gateway.metrics import Metrics
from duplex.gateway.peers import Peers, serve_relayed
from duplex.gateway.processes.acceptor import Acceptor
from duplex.gateway.processes.plan import (
    DRAINING,
    Drain,
    GatewayPlan,
    Order,
    SleepChanged,
    StagesDied,
    Stop,
)
from duplex.gateway.processes.remote_tools import RemoteTools
from duplex.gateway.protocols.http.work import AudioCounts
from duplex.gateway.transport.http_server import HttpServer
from duplex.ipc.proxy import Link
from duplex.logs import configure_logs
from duplex.pipeline.host.supervisor import StartError
from duplex.pipeline.plan import PULSE_S
from duplex.reports.observer import Drafts
from duplex.server.admission import Admission
from duplex.server.holds import Holds
from duplex.server.sleep import Sleep


def _take_orders(obey: Callable[[Order], object]) -> NoReturn:
    """Standard input ends when the supervisor does, however it ends."""
    try:
        while True:
            obey(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(1)


async def _serve(plan: GatewayPlan, report_fd: int) -> None:
    loop, orders = asyncio.get_running_loop(), asyncio.Queue[Order]()

    def obey(order: Order) -> None:
        loop.call_soon_threadsafe(orders.put_nowait, order)

    threading.Thread(target=_take_orders, args=[obey], daemon=True).start()

    config, number, proxy = plan.config, plan.pipeline.seat.gateway, Link(plan.link).proxy
    client = plan.pipeline.open(config, [RemoteTools(plan.doors[0])])
    in_hub = proxy(Admission), proxy(Metrics), proxy(AudioCounts), proxy(Drafts), proxy(Sleep)
    services = Services(client, *in_hub, plan.tools)
    commons = Commons(proxy(Holds), proxy(PresetStore), RefusalLog(proxy(RefusalLog)))
    peers = Peers(commons.holds, number, plan.doors)
    gateway = Gateway(config, commons, peers=peers)
    app = gateway.app()
    server = HttpServer(app, config.server, plan.pipeline.seats - 1)

    def load() -> int:
        return len(server.server_state.connections) + gateway.calls

    async def pulse() -> None:
        while True:
            await asyncio.sleep(PULSE_S)
            os.write(report_fd, b".")

    async def drain() -> None:
        await gateway.drain()
        peers.give_back(DRAINING)

    async with plan.doors[number].answer(partial(serve_relayed, app)), gateway.join(services):
        serving = asyncio.create_task(server.serve([]))
        await server.has_started.wait()
        listener = socket.socket(fileno=plan.listener)
        acceptor = Acceptor(listener, plan.loads, number, load, server.protocol, server.tls)
        gc.freeze()  # or a full collection would walk every library's objects in mid-call
        os.write(report_fd, b"null\n")
        tasks = [asyncio.create_task(pulse())]
        while not isinstance(order := await orders.get(), Stop):
            match order:
                case StagesDied(stages, cause):
                    client.fail_jobs_at(stages, cause)
                case SleepChanged():
                    gateway.follow_sleep()
                case Drain():
                    tasks.append(asyncio.create_task(drain()))
        acceptor.close()
        server.should_exit = True
        await serving


def _keep_descriptors_from_children() -> None:
    """uvloop closes none for a child, such as the decoder of a stranger's file."""
    for name in os.listdir("/dev/fd"):  # noqa: PTH208
        if int(name) > sys.stderr.fileno():
            with contextlib.suppress(OSError):  # the listing's own has been closed
                os.set_inheritable(int(name), False)


def main() -> None:
    _keep_descriptors_from_children()
    # Whatever a library prints belongs with the logs, not in the report.
    report_fd = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with contextlib.suppress(EOFError):
        plan: GatewayPlan = pickle.load(sys.stdin.buffer)
        configure_logs(plan.config.server.log_level)
        structlog.contextvars.bind_contextvars(gateway=plan.pipeline.seat.gateway)
        try:
            uvloop.run(_serve(plan, report_fd))
        except (ConfigError, StartError) as error:
            os.write(report_fd, msgspec.json.encode(str(error)) + b"\n")
        except Exception:
            structlog.get_logger().exception("gateway crashed")
            os._exit(1)
    os._exit(0)  # Python cannot shut down while a thread is reading standard input


if __name__ == "__main__":
    main()
