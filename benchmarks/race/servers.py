"""These are the servers in the race. Each is started afresh for a measurement."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.peer.serving import serving_peer
from benchmarks.race.calls import MAX_TOKENS
from duplex import load_config
from duplex.load.scenario import Scenario
from tests.support.serving import ROOT, serving, wait_until


@dataclass(frozen=True)
class Served:
    """A `Served` is a server that takes calls. Its processes are named by what they do."""

    name: str
    address: str
    processes: dict[str, psutil.Process]
    start_s: float
    has_metrics: bool


@dataclass(frozen=True)
class Duplex:
    """A `Duplex` is this checkout, or a release in another folder, with options for `serve`."""

    name: str
    options: Sequence[str] = ()
    folder: Path = ROOT

    @contextlib.contextmanager
    def serve(self, scenario: Scenario) -> Iterator[Served]:
        """Admission is lifted, so that an overload shows as delay and stalls, as with the peer."""
        # One more place than callers lets the next call begin while the last is being closed.
        keys = "seed=1", "min_headroom=0", f"max_sessions={max(8, scenario.callers + 1)}"
        options = [*(f"--set=server.{key}" for key in keys), *self.options]
        command = sys.executable, "-m", "duplex"
        if self.folder != ROOT:
            command = "env", f"PYTHONPATH={self.folder}", *command
        began = time.monotonic()
        with serving(*options, command=command, cwd=self.folder) as server:
            wait_until(lambda: server.health().is_success, timeout_s=600)
            start_s = time.monotonic() - began
            warm = [line for line in server.log if line["event"] == "stage warm"]
            names = {line["pid"]: "+".join(line["stages"]) for line in warm}
            names[server.process.pid] = "gateway"
            processes = {names.get(each.pid, str(each.pid)): each for each in server.processes}
            yield Served(self.name, server.address, processes, start_s, has_metrics=True)


@dataclass(frozen=True)
class Pipecat:
    """A `Pipecat` is the peer, plain or tuned."""

    tuned: bool

    @property
    def name(self) -> str:
        return "Pipecat, tuned" if self.tuned else "Pipecat, plain"

    @contextlib.contextmanager
    def serve(self, scenario: Scenario) -> Iterator[Served]:
        """Its context fits the whole call, and is no larger, as that would count as memory."""
        most_turns = scenario.seconds / 8
        tokens = 1.5 * len(scenario.instructions.split()) + most_turns * (MAX_TOKENS + 24)
        context_tokens = 1024 * (1 + int(tokens) // 1024)
        began = time.monotonic()
        with serving_peer(
            tuned=self.tuned, callers=scenario.callers, context_tokens=context_tokens
        ) as peer:
            yield Served(self.name, *peer, time.monotonic() - began, has_metrics=False)


Server = Duplex | Pipecat


@contextlib.contextmanager
def release(revision: str) -> Iterator[Duplex]:
    """Install a git revision in a temporary folder. It runs on this environment's packages."""
    with tempfile.TemporaryDirectory() as temporary:
        source, folder = Path(temporary, "source.tar"), Path(temporary, "installed")
        archive = ["git", "archive", "--prefix=duplex/", "--output", source, revision]
        if subprocess.run(archive, cwd=ROOT).returncode:
            sys.exit(f'this clone has no revision "{revision}": name another with --against')
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", folder, source], check=True)
        # It gets today's recogniser, so that the race is between servers and not between models.
        recogniser = f"--set=stages.asr.model={load_config().stages['asr'].model}"
        yield Duplex(f"duplex at {revision}", (recogniser,), folder)
