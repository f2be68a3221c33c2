"""One route of an OpenAI-compatible server: its URL, its key, retries, and failures in words."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Annotated, Any, TypeVar

import httpx
import msgspec
import structlog
from msgspec import Meta

from duplex.pipeline.stage import StageConfig, StageError

_PASSING_STATUSES = {408, 409, 429, 500, 502, 503, 504}
_FIRST_BACKOFF_S = 0.2

Output = TypeVar("Output")


class EndpointConfig(StageConfig, frozen=True, kw_only=True):
    url: str
    # The name of the variable, not the key, so that configs can be shared. No kind has OpenAI's
    # variable as its default, or that key would go to whatever server the url names.
    api_key_env: str
    extra_body: dict[str, Any] = msgspec.field(default_factory=dict)
    connect_timeout_s: Annotated[float, Meta(gt=0)] = 3.0
    read_timeout_s: Annotated[float, Meta(gt=0)] = 9.0  # three tries fit the stall timeout
    retries: Annotated[int, Meta(ge=0, le=5)] = 2

    def __post_init__(self) -> None:
        try:
            url = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise ValueError(f"url is not valid: {error}") from None
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError("url must look like http://127.0.0.1:8000/v1")


class PassingError(StageError):
    """A failure that another try may not meet."""


class BadRequestError(StageError):
    """The server does not take the request as it is put."""


class Endpoint:
    def __init__(self, config: EndpointConfig, route: str, role: str) -> None:
        self._config = config
        url = httpx.URL(config.url)
        base = url.path.rstrip("/").removesuffix(route) or "/v1"
        self._url = url.copy_with(path=base + route)
        self.name = f"the {role} at {url.netloc.decode()}"
        key = os.environ.get(config.api_key_env, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise StageError(f"{config.api_key_env} holds more than one line of ASCII text")
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(config.read_timeout_s, connect=config.connect_timeout_s),
            # Long enough to keep the connection, and skip its handshakes, from turn to turn.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=60),
        )

    async def post(
        self, read: Callable[[httpx.Response], AsyncGenerator[Output]], **request: Any
    ) -> AsyncGenerator[Output]:
        """Yield what `read` makes of the response. Closing this hangs up. Raises `StageError`."""
        answered = False
        for attempt in range(self._config.retries + 1):
            try:
                async with aclosing(self._try(read, request)) as outputs:
                    async for output in outputs:
                        answered = True
                        yield output
                return
            except PassingError:
                # A second answer would not carry on from what the caller has heard.
                if answered or attempt == self._config.retries:
                    raise
            await asyncio.sleep(_FIRST_BACKOFF_S * 2**attempt)

    def log_error(self, text: str) -> None:
        """What the server says of a failure is for the operator. Callers are not shown it."""
        structlog.get_logger().warning("endpoint failed", endpoint=self.name, said=text[:300])

    async def _try(
        self, read: Callable[[httpx.Response], AsyncGenerator[Output]], request: dict[str, Any]
    ) -> AsyncGenerator[Output]:
        try:
            async with self._client.stream("POST", self._url, **request) as response:
                if response.status_code != 200:
                    raise await self._refusal(response)
                async with aclosing(read(response)) as outputs:
                    async for output in outputs:
                        yield output
        except httpx.TimeoutException as error:
            raise PassingError(f"{self.name} timed out ({type(error).__name__})") from error
        except httpx.RequestError as error:
            raise PassingError(f"the connection to {self.name} failed: {error}") from error

    async def _refusal(self, response: httpx.Response) -> StageError:
        status = response.status_code
        message = f"{self.name} answered {status}"
        if status in (401, 403):  # the body may quote the key
            return StageError(f"{message}: set {self._config.api_key_env} to its key")
        self.log_error(f"{status}: {(await anext(response.aiter_text(), '')).strip()}")
        if status in _PASSING_STATUSES:
            return PassingError(message)
        return BadRequestError(message) if status in (400, 422) else StageError(message)
