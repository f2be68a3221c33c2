"""Failover gets an answer in bounded time from a stage's endpoint, or else from its fallback."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Generic

from duplex.stage.payloads import Prompt
from duplex_stages.endpoint.client import Client, Output, Request
from duplex_stages.endpoint.config import EndpointConfig
from duplex_stages.endpoint.errors import EndpointError, ReplyError, SlowError, TransientError
from duplex_stages.endpoint.health import Health, warm_together

_FIRST_BACKOFF_S = 0.2
_MIN_TRY_S = 0.5  # a retry with less time left than this would only be billed


class Failover(Generic[Request, Output]):
    """A `Failover` tries a stage's clients in order, and shares the caller's wait among them."""

    def __init__(
        self, config: EndpointConfig, clients: Sequence[Client[Any, Request, Output]]
    ) -> None:
        self._config = config
        self._health = {client: Health(client, config.start_timeout_s) for client in clients}

    async def warm(self, opening: Prompt) -> None:
        """Return when an endpoint works. Raises `StageError`, with a message for the operator."""
        await warm_together(list(self._health.values()), opening)

    @property
    def preferred(self) -> Client[Any, Request, Output]:
        """The client that would be asked first."""
        return min(self._health, key=lambda client: self._health[client].is_down)

    async def ask(self, request: Request) -> AsyncGenerator[Output]:
        """Yield one endpoint's answer. Closing this hangs up. Raises `StageError`."""
        deadline = time.monotonic() + self._config.budget_s
        clients = sorted(self._health, key=lambda client: self._health[client].is_down)
        failures: list[EndpointError] = []
        for index, client in enumerate(clients):
            now, has_answered = time.monotonic(), False
            later = sum(each.endpoint.not_before < deadline for each in clients[index + 1 :])
            tries = self._tries(client, request, now + (deadline - now) / (1 + later))
            try:
                async with contextlib.aclosing(tries):
                    async for output in tries:
                        has_answered = True
                        yield output
                return
            except EndpointError as error:
                is_outage = isinstance(error, TransientError) and not isinstance(error, ReplyError)
                if isinstance(error, SlowError) or (is_outage and len(clients) > 1):
                    self._health[client].recover()
                if has_answered:
                    raise
                failures.append(error)
        raise failures[0]

    async def _tries(
        self, client: Client[Any, Request, Output], request: Request, deadline: float
    ) -> AsyncGenerator[Output]:
        endpoint, has_answered = client.endpoint, False
        failure: EndpointError | None = None
        for attempt in range(self._config.retries + 1):
            backoff_s = _FIRST_BACKOFF_S * 2 ** (attempt - 1) if attempt else 0
            wait_s = max(backoff_s, endpoint.not_before - time.monotonic())
            if wait_s > 0:
                if time.monotonic() + wait_s + _MIN_TRY_S > deadline:
                    break
                await asyncio.sleep(wait_s)
            try:
                async with contextlib.aclosing(self._try(client, request, deadline)) as outputs:
                    async for output in outputs:
                        has_answered = True
                        yield output
                return
            except EndpointError as error:
                endpoint.log.warning("endpoint failed", cause=endpoint.explain(error))
                # A second answer would not carry on from what the caller has heard.
                if has_answered or not isinstance(error, TransientError):
                    raise
                failure = failure or error
        raise failure or TransientError(f"{endpoint.name} has asked for a pause in requests")

    async def _try(
        self, client: Client[Any, Request, Output], request: Request, deadline: float
    ) -> AsyncGenerator[Output]:
        """Time the outputs and not the bytes, which may be only keep-alives or reasoning."""
        max_gap_s, has_answered = max(self._config.silence_s, self._config.budget_s), False
        self._health[client].used_at = time.monotonic()
        async with contextlib.aclosing(client.ask(request)) as outputs:
            while True:
                left_s = max_gap_s if has_answered else deadline - time.monotonic()
                try:
                    async with asyncio.timeout(left_s):
                        output = await anext(outputs)
                except StopAsyncIteration:
                    return
                except TimeoutError:
                    detail = "it stalled" if has_answered else "see first_output_timeout_s"
                    raise SlowError(f"{client.endpoint.name} timed out", detail) from None
                if output is not None:
                    has_answered = True
                    yield output
