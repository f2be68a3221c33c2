"""The real `duplex serve`, in a child process, on a loopback port of its own choosing."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
SCRIPTED = ("--config", str(ROOT / "tests/support/scripted.toml"))
SCRIPTED_LEAD = ("--config", str(ROOT / "tests/support/scripted-lead.toml"))


def duplex(*arguments, **options):
    """Run a command to its end."""
    return subprocess.run(
        [sys.executable, "-m", "duplex", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        **options,
    )


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)
    return result


async def until(condition, timeout_s=60):
    """Wait as `wait_until` does, and let the event loop run meanwhile."""
    async with asyncio.timeout(timeout_s):
        while not (result := condition()):
            await asyncio.sleep(0.02)
    return result


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        self.announcement = line = process.stdout.readline()
        assert (found := re.search(r"://([\d.]+:\d+)", line)), log_path.read_text()
        self.address = found[1]

    @property
    def log(self):
        *whole, _ = self._log_path.read_bytes().split(b"\n")  # a line may be half written
        return [json.loads(line) for line in whole]

    @property
    def processes(self):
        server = psutil.Process(self.process.pid)
        return [server, *server.children(recursive=True)]

    def health(self):
        return httpx.get(f"http://{self.address}/health", trust_env=False, timeout=30)

    def pid_of(self, stage):
        warm = [line for line in self.log if line["event"] == "stage warm"]
        return [line["pid"] for line in warm if stage in line["stages"]][-1]

    @property
    def gateways(self):
        """The latest process of each of several gateways, by its number."""
        return {
            each["gateway"]: each["pid"] for each in self.log if each["event"] == "gateway warm"
        }

    @property
    def gateway_processes(self):
        """The server's own process, and those of its gateways if it has several."""
        pids = {self.process.pid, *self.gateways.values()}
        return [process for process in self.processes if process.pid in pids]

    def gateway_of(self, transport):
        """The process that accepted a client's connection."""
        port = transport.get_extra_info("sockname")[1]
        return next(
            process
            for process in self.processes
            if any(each.raddr and each.raddr.port == port for each in process.net_connections())
        )

    def metric(self, name):
        """The values of all its samples."""
        text = httpx.get(f"http://{self.address}/metrics", trust_env=False, timeout=30).text
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        return [sample.value for sample in samples if sample.name == f"duplex_{name}"]


@contextlib.contextmanager
def serving(*arguments, command=(sys.executable, "-m", "duplex"), cwd=ROOT):
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [*command, "serve", "--port", "0", *arguments],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            cwd=cwd,
        ) as process,
    ):
        try:
            yield Server(process, Path(log.name))
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(20)
            finally:
                process.kill()


@contextlib.asynccontextmanager
async def hosting(app, port=0):
    """Someone's own ASGI app, in this process. Gives its address."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=2))
    with socket.create_server(("127.0.0.1", port)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            while not server.started:
                assert not running.done()
                await asyncio.sleep(0.02)
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running
