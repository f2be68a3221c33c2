"""An `Endpoint` makes one request to an OpenAI-compatible server, and explains any failure."""

import asyncio
import base64
import contextlib
import os
import re
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

import httpx
import msgspec
import structlog

from duplex.stage.contract import EXPECT_EVERY_S, StageError
from duplex_stages.endpoint.config import EndpointConfig, Fallback
from duplex_stages.endpoint.errors import EndpointError, SlowError, TransientError

_TRANSIENT_STATUSES = {408, 409, 425, 429, 500, 502, 503, 504, *range(520, 525), 529}
_MAX_RETRY_AFTER_S = 3600.0
_MAX_ERROR_CHARS = 8000
_MAX_LOGGED_CHARS = 500
_ERROR_BODY_S = 1.0
_LOOK_UP_S = 3.0
_MAX_WARM_CONNECTIONS = 16

Output = TypeVar("Output")

_WORD = re.compile(r"[\w.*…•+/%~-]+")
_MASK = re.compile(r"[*…•]+|\.{2,}|[xX]{3,}")
_MIN_QUOTED_CHARS = 6  # from anywhere in a secret; shorter runs occur in ordinary words
_MIN_END_CHARS = 4  # from its start or end, as in "the key that ends in 9f3a"
_HIDDEN = "[secret]"


class Secrets:
    """The `Secrets` of an endpoint are its key, and the credentials and query of its URL."""

    def __init__(self, key: str, url: httpx.URL) -> None:
        found = {key, url.username, url.password, url.query.decode()}
        found.update(re.split("[:&]", f"{url.userinfo.decode()}&{url.query.decode()}"))  # as sent
        found.update(value or name for name, value in url.params.multi_items())
        if url.userinfo:
            found.add(base64.b64encode(f"{url.username}:{url.password}".encode()).decode())
        self._secrets = sorted(filter(None, found), key=len, reverse=True)
        self._runs = {run for secret in self._secrets for run in _runs(secret)}

    def hide(self, text: str) -> str:
        """Replace each word that quotes a secret, whole, in part or masked."""
        for secret in self._secrets:
            if len(secret) >= _MIN_END_CHARS:
                text = text.replace(secret, _HIDDEN)
        return _WORD.sub(lambda word: _HIDDEN if self._is_quote(word[0]) else word[0], text)

    def _is_quote(self, word: str) -> bool:
        if word == _HIDDEN[1:-1]:
            return False
        parts = [part.strip(".") for part in _MASK.split(word)]
        ends = tuple(part for part in parts if len(part) >= (2 if parts[1:] else _MIN_END_CHARS))
        return not self._runs.isdisjoint(_runs(word)) or any(
            secret in parts or any(secret.startswith(end) or secret.endswith(end) for end in ends)
            for secret in self._secrets
        )


def _runs(text: str) -> set[str]:
    return {text[at : at + _MIN_QUOTED_CHARS] for at in range(len(text) - _MIN_QUOTED_CHARS + 1)}


class Endpoint:
    """An `Endpoint` is one route of one server: a stage's own, or its `fallback`."""

    def __init__(
        self, config: EndpointConfig, route: str, role: str, fallback: Fallback | None = None
    ) -> None:
        table = fallback or config
        self.model, self.extra_body = table.model or config.model, table.extra_body
        self._config, self._key_variable = config, table.api_key_env
        self._table = "fallback." if fallback else ""
        url = httpx.URL(table.url)
        self._base = url.path.rstrip("/").removesuffix(route) or "/v1"
        self._url = url.copy_with(path=self._base + route)
        self.name = f"the fallback {role}" if fallback else f"the {role}"
        """What callers are told. It has no address."""
        self.label = f"{self.name} at {url.netloc.decode()}"  # what the operator is told
        self.log = structlog.get_logger(endpoint=self.label)
        self.not_before = 0.0
        """Until when the server has asked to be left alone, by `time.monotonic`."""
        key = os.environ.get(table.api_key_env, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise StageError(f"{table.api_key_env} holds more than one line of ASCII text")
        self._secrets = Secrets(key, url)
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # Long enough to keep the connection, and skip its handshakes, from turn to turn.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=60),
        )
        self._expected_at: deque[float] = deque(maxlen=_MAX_WARM_CONNECTIONS - 1)
        self._connecting: set[asyncio.Task[None]] = set()
        self._warmed, self._warmed_at = 0, 0.0

    def connect_ahead(self) -> None:
        """Open or refresh a connection for each caller who is speaking, and one to spare.

        The spare is for a request that follows a cancelled one, which costs its connection.
        """
        self._expected_at.append(now := time.monotonic())
        wanted = 1 + sum(now - at < EXPECT_EVERY_S for at in self._expected_at)
        # A round serves all callers, so each of a crowd need not begin one.
        are_warm = wanted <= self._warmed and now < self._warmed_at + EXPECT_EVERY_S / 2
        if are_warm or now < self.not_before:
            return
        self._warmed, self._warmed_at = wanted, now
        for _ in range(wanted - len(self._connecting)):
            self._connecting.add(task := asyncio.create_task(self._touch()))
            task.add_done_callback(self._connecting.discard)

    async def post(
        self,
        read: Callable[[httpx.Response], AsyncGenerator[Output]],
        *,
        is_probe: bool,
        **request: Any,
    ) -> AsyncGenerator[Output]:
        """Yield what `read` makes of the response. Closing this hangs up. Raises `EndpointError`.

        A probe has no read timeout, as Ollama gives up loading a model when its client leaves.
        """
        config = self._config
        read_s = None if is_probe else config.silence_s
        timeout = httpx.Timeout(read_s, connect=config.connect_timeout_s)
        try:
            async with self._client.stream("POST", self._url, timeout=timeout, **request) as answer:
                if answer.status_code != 200:
                    raise await self._refusal(answer)
                async with contextlib.aclosing(read(answer)) as outputs:
                    async for output in outputs:
                        yield output
        except httpx.TimeoutException as error:
            raise SlowError(f"{self.name} timed out", type(error).__name__) from None
        except httpx.RequestError as error:
            cause = self.quote(f"{type(error).__name__}: {error}")
            kind = EndpointError if "[SSL" in str(error) else TransientError
            raise kind(f"the connection to {self.name} failed", cause) from None

    async def look_up(self, path: str) -> Any:
        """Return the JSON at a path beside /v1, or None. A server need not have the route."""
        root = self._base if path == "/models" else self._base.removesuffix("/v1")
        with contextlib.suppress(httpx.HTTPError, TimeoutError, ValueError, msgspec.DecodeError):
            async with asyncio.timeout(_LOOK_UP_S):
                response = await self._client.get(self._url.copy_with(path=root + path))
            return msgspec.json.decode(response.raise_for_status().content)
        return None

    def quote(self, said: str) -> str:
        """Return the server's words as they may be logged."""
        return " ".join(self._secrets.hide(said[:_MAX_ERROR_CHARS]).split())[:_MAX_LOGGED_CHARS]

    def error_in_stream(self, said: str) -> EndpointError:
        message, said = f"{self.name} reported an error", said[:_MAX_ERROR_CHARS]
        return TransientError(message, self.quote(said), status=200, said=said)

    def explain(self, error: EndpointError) -> str:
        """Return a failure as the operator should read it, with what to do about it."""
        text = str(error).replace(self.name, self.label, 1)
        if error.detail:
            text += f" ({error.detail})"
        if error.status in (401, 403) or error.says(r"api.?key"):
            variable = self._key_variable or f"a variable named by {self._table}api_key_env"
            return f"{text}: set {variable} to its key"
        if error.status == 404 or error.says(r"model.{0,200}(not found|not exist)|invalid model"):
            return f'{text}: check {self._table}url, and that it has the model "{self.model}"'
        if error.says("voice"):
            return f"{text}: list its own voices in {self._table}voices"
        return text

    async def _touch(self) -> None:
        """Nobody bills for this request, and any answer to it leaves a connection in the pool."""
        url = self._url.copy_with(path=f"{self._base}/models")
        with contextlib.suppress(httpx.HTTPError):
            await self._client.head(url, timeout=self._config.connect_timeout_s)

    async def _refusal(self, response: httpx.Response) -> EndpointError:
        status, said = response.status_code, ""
        if (wait_s := _retry_after_s(response.headers)) > 0 and status in _TRANSIENT_STATUSES:
            until = time.monotonic() + min(wait_s, _MAX_RETRY_AFTER_S)
            self.not_before = max(self.not_before, until)
        with contextlib.suppress(TimeoutError, httpx.RequestError):
            async with asyncio.timeout(_ERROR_BODY_S):
                async for piece in response.aiter_text():
                    if len(said := said + piece) > _MAX_ERROR_CHARS:
                        break
        # An account with no credit gets 429 as well, and waiting does not help it.
        is_transient = status in _TRANSIENT_STATUSES and "insufficient_quota" not in said
        detail = "" if status == 401 else self.quote(said)  # it would only be about the key
        return (TransientError if is_transient else EndpointError)(
            f"{self.name} answered {status}", detail, status=status, said=said[:_MAX_ERROR_CHARS]
        )


def _retry_after_s(headers: httpx.Headers) -> float:
    given = headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return float(headers.get("retry-after-ms", "")) / 1000
    with contextlib.suppress(ValueError):
        return float(given)
    with contextlib.suppress(ValueError, OverflowError):
        if date := parsedate_tz(given):
            return mktime_tz(date) - time.time()
    return 0.0
