"""A request's work is jobs on the stages, which give way to those of calls."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from duplex.config.schema import Config
from duplex.pipeline.chunks import End, Failed, Outcome
from duplex.pipeline.host.client import PipelineClient
from duplex.pipeline.priority import Priority, Urgency
from duplex.session.events import RefusedError
from duplex.stage.payloads import Payload, Speech

MAX_UNSENT_MS = 3000
"""The synthesiser waits while this much of its speech has not been taken."""


class Jobs:
    """`Jobs` is one request's link to the pipeline. The stages take it for a session."""

    def __init__(self, client: PipelineClient, config: Config) -> None:
        self._client = client
        self._stall_timeout_s = config.http.stall_timeout_s
        self._running: dict[int, Job] = {}
        self._numbers = itertools.count(1)
        seed = secrets.randbits(32) if config.server.seed is None else config.server.seed
        self._connection = client.connect(seed, self._deliver)

    @contextmanager
    def start(self, payload: Payload, priority: Priority) -> Iterator["Job"]:
        number = next(self._numbers)
        job = self._running[number] = Job(self, number, priority, self._stall_timeout_s)
        try:
            self._client.start(self._connection, number, payload, job.urgency, turn=0, epoch=0)
            yield job
        finally:
            del self._running[number]
            self._client.cancel(self._connection, number)

    def feed(self, number: int, payload: Payload | End) -> None:
        self._client.feed(self._connection, number, payload)

    def steer(self, number: int, urgency: Urgency) -> None:
        self._client.steer(self._connection, number, urgency)

    def close(self) -> None:
        self._client.disconnect(self._connection)

    def _deliver(self, number: int, outcome: Outcome) -> None:
        self._running[number].take(outcome)


class Job:
    """A `Job` holds a stage's output until the request is ready for it."""

    def __init__(self, jobs: Jobs, number: int, priority: Priority, stall_timeout_s: float) -> None:
        self._jobs = jobs
        self._number = number
        self._priority = priority
        self._stall_timeout_s = stall_timeout_s
        self._arrived: asyncio.Queue[Outcome] = asyncio.Queue()  # its credit bounds this
        self._credit_ms = MAX_UNSENT_MS

    @property
    def urgency(self) -> Urgency:
        return Urgency(time.monotonic(), self._priority, self._credit_ms)

    def feed(self, payload: Payload | End) -> None:
        self._jobs.feed(self._number, payload)

    def take(self, outcome: Outcome) -> None:
        self._arrived.put_nowait(outcome)
        self._add_credit(outcome, -1)

    async def next(self) -> Payload | None:
        """Return the next output, or None at the job's end. Raises `RefusedError`."""
        try:
            async with asyncio.timeout(self._stall_timeout_s):
                outcome = await self._arrived.get()
        except TimeoutError:
            outcome = Failed(f"the model gave nothing for {self._stall_timeout_s:g} s")
        match outcome:
            case Failed(message, is_refusal):
                raise RefusedError("invalid_value" if is_refusal else "server_error", message)
            case End("length"):
                raise RefusedError("invalid_value", "the model stopped at its limit of length")
            case End():
                return None
        self._add_credit(outcome, 1)
        return outcome

    def _add_credit(self, outcome: Outcome, sign: int) -> None:
        if isinstance(outcome, Speech):
            self._credit_ms += sign * (500 * len(outcome.pcm) // outcome.rate_hz)
            self._jobs.steer(self._number, self.urgency)
