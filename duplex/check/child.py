"""Work that loads a model runs in a child process, so that the check outlasts its crash."""

import asyncio
import contextlib
import json
import math
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import uvloop

from duplex.check import machine
from duplex.client.call import CallError
from duplex.logs import configure_logs
from duplex.pipeline.host.supervisor import StartError
from duplex.stage.contract import StageError

T = TypeVar("T")
LOAD_TIMEOUT_S = 3 * 3600  # it may download tens of gigabytes
_RESULT_TIMEOUT_S = 600
_MIN_FREE_BYTES = 300_000_000
_WATCH_S = 0.05
_LOG_LINES, _LOG_LINE_CHARS = 80, 4000


class ChildError(Exception):
    """A `ChildError` says why a child's work ended early, and has the end of its log."""

    log = ""


@dataclass(frozen=True)
class Children:
    """`Children` runs async generators, each in a new process, and passes on what they yield."""

    environment: Mapping[str, str]
    on_progress: Callable[[str], None]
    log: deque[str] = field(default_factory=lambda: deque(maxlen=_LOG_LINES))
    """The end of the latest child's log."""

    async def run(
        self, work: Callable[[], AsyncIterator[T]], **variables: str
    ) -> AsyncGenerator[T]:
        """Raises `ChildError`. Only the first result may take as long as a download."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", f"from {__name__} import main; main()"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env={**os.environ, **self.environment, **variables}
            | {"PYTHONPATH": os.pathsep.join(sys.path)},
            preexec_fn=os.setpgrp,
        )
        assert process.stdin
        assert process.stderr
        self.log.clear()
        logging = asyncio.create_task(self._read_log(process.stderr))
        process.stdin.write(pickle.dumps(work))
        failure, timeout_s = None, LOAD_TIMEOUT_S
        try:
            while (result := await _next_result(process, timeout_s)) is not None:
                yield result
                timeout_s = _RESULT_TIMEOUT_S
        except ChildError as error:
            failure = error
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.stdin.close()
            with contextlib.suppress(TimeoutError):  # a process outside the group may hold the log
                await asyncio.wait_for(asyncio.gather(process.wait(), logging), 30)
        if failure:
            failure.log = "\n".join(self.log)
            raise failure

    async def _read_log(self, stream: asyncio.StreamReader) -> None:
        while not stream.at_eof():
            with contextlib.suppress(ValueError):  # the line is too long, and has been dropped
                if line := (await stream.readline()).decode(errors="replace").rstrip():
                    self.log.append(line[-_LOG_LINE_CHARS:])
                    match json.loads(line):
                        case {"event": "downloading", "file": file, "progress": progress}:
                            self.on_progress(f"downloading {file}: {progress}")
                        case {"event": "waiting for the endpoint", "cause": cause}:
                            self.on_progress(f"waiting up to start_timeout_s, since {cause}")


async def _next_result(process: asyncio.subprocess.Process, timeout_s: float) -> Any:
    """Return None at the end. The child is given up before the system would kill a process."""
    reading, deadline = asyncio.create_task(_read(process)), time.monotonic() + timeout_s
    try:
        while not (await asyncio.wait([reading], timeout=_WATCH_S))[0]:
            if (free := machine.free_host_bytes()) < _MIN_FREE_BYTES:
                left = machine.gigabytes(max(0, free))
                raise ChildError(f"it was stopped, as it had left only {left} of memory free")
            if time.monotonic() > deadline:
                raise ChildError(f"it gave no result in {timeout_s:g} s, and was stopped")
    finally:
        reading.cancel()
    if isinstance(result := reading.result(), ChildError):
        raise result
    return result


async def _read(process: asyncio.subprocess.Process) -> object:
    assert process.stdout
    try:
        size = int.from_bytes(await process.stdout.readexactly(8))
        return pickle.loads(await process.stdout.readexactly(size))
    except asyncio.IncompleteReadError:
        while (status := process.returncode) is None:  # noqa: ASYNC110 - `wait` waits for the log
            await asyncio.sleep(_WATCH_S)
    if status >= 0:
        return ChildError(f"its process exited with status {status}")
    hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
    return ChildError(f"its process was killed by signal {-status}{hint}")


def _explain(error: Exception) -> str:
    if isinstance(error, StageError | StartError | CallError):
        return str(error)
    if isinstance(error, ImportError):
        return f"a library is missing or does not load: {error}"
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _exit_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    # Whatever a library prints belongs with the log.
    results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    work = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_logs()

    def send(result: object) -> None:
        sys.stdout.flush()
        data = pickle.dumps(result)
        results.write(len(data).to_bytes(8) + data)
        results.flush()

    async def run() -> None:
        try:
            async for result in work():
                send(result)
            send(None)
        except Exception as error:
            traceback.print_exc()
            send(ChildError(_explain(error)))
        await asyncio.sleep(math.inf)  # for the parent's kill, as an engine may be slow to leave

    uvloop.run(run())
