"""This runs the peer on loopback, as two processes: llama.cpp's server and the Pipecat bot."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from benchmarks.peer import install
from tests.support.serving import wait_until

# Ours samples with these, in this order. Neither side has a penalty on repetition, because
# llama.cpp's also falls on the prompt, and neither may end a reply before the race's limit.
_SAMPLING = "--samplers top_k;temperature;top_p --top-k 50 --temp 0.2 --top-p 0.9 --ignore-eos"
_LOOKUP = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # or NumPy's threads would spin after each spectrogram
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "no_proxy": "127.0.0.1",
}


class Peer(NamedTuple):
    """A `Peer` is being served."""

    address: str
    processes: dict[str, psutil.Process]


@contextlib.contextmanager
def serving_peer(*, tuned: bool, callers: int, context_tokens: int) -> Iterator[Peer]:
    """Serve with the threads that are best on two cores, and a slot for each caller's context.

    The tuned peer has a short Whisper window, short first clauses, a lead in sending, and the same
    prompt lookup as ours.
    """
    install.install()
    llm_port, port = _free_ports(2)
    llama = [
        *(install.llama_program("llama-server"), "--model", install.LLM, "--offline"),
        *("--host", "127.0.0.1", "--port", llm_port, "--threads", 1, "--cache-ram", 0),
        *("--parallel", callers, "--ctx-size", callers * context_tokens, *_SAMPLING.split()),
        *(_LOOKUP.split() if tuned else []),
    ]
    bot = [
        *(install.PYTHON, "-P", Path(__file__).with_name("bot.py"), "--port", port),
        *("--llm-url", f"http://127.0.0.1:{llm_port}/v1", "--threads", 2 if callers == 1 else 1),
        *("--whisper", install.WHISPER, "--voice", install.VOICE, *(["--tuned"] if tuned else [])),
    ]
    with _running(llama, llm_port) as llama_process, _running(bot, port) as bot_process:
        yield Peer(f"127.0.0.1:{port}", {"pipecat": bot_process, "llama.cpp": llama_process})


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextlib.contextmanager
def _running(command: list[object], port: int) -> Iterator[psutil.Process]:
    def is_healthy() -> bool:
        if process.poll() is not None:
            sys.exit(f"the peer did not start:\n{Path(log.name).read_text()}")
        with contextlib.suppress(httpx.TransportError):
            return client.get(f"http://127.0.0.1:{port}/health").is_success
        return False

    with (
        httpx.Client(trust_env=False) as client,
        tempfile.NamedTemporaryFile(prefix="peer-", suffix=".log") as log,
        subprocess.Popen(
            [*map(str, command)], env=os.environ | _ENVIRONMENT, stdout=log, stderr=log
        ) as process,
    ):
        try:
            wait_until(is_healthy, timeout_s=300)
            yield psutil.Process(process.pid)
        finally:
            process.kill()
