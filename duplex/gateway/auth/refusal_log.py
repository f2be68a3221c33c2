"""Callers who are turned away are logged, in such a way that no flood can make the log large."""

import asyncio
import re
from collections import Counter

import structlog
from starlette.requests import HTTPConnection

from duplex.session.events import RefusedError

MAX_LINES = 20  # for each code in each period, so that a flood of one kind hides no other kind
_PERIOD_S = 60
_MAX_FIELD_CHARS = 100
# The messages of other refusals may quote what the client sent, which could hold a credential.
_SAFE_TO_QUOTE = {"invalid_api_key", "secret_in_use", "server_draining", "server_full"}
_SAFE_TO_QUOTE |= {"server_unavailable", "twilio_off", "invalid_ticket", "server_asleep"}


class RefusalLog:
    """A `RefusalLog` writes a line for each refusal. Past `MAX_LINES` it only counts them."""

    def __init__(self, shared: "RefusalLog | None" = None) -> None:
        """One gateway of several leaves the writing to the log that they have `shared`."""
        self._write = (self if shared is None else shared).write
        self._counts: Counter[str] = Counter()
        self._timer: asyncio.TimerHandle | None = None

    def note(self, client: HTTPConnection, refusal: RefusedError) -> None:
        fields = {"peer": _shown(client.client.host if client.client else "")}
        if "endpoint" in client.scope:  # it has matched a route, so the path is one of ours
            fields["route"] = _shown(client.scope["path"])
        if refusal.code in _SAFE_TO_QUOTE:
            fields["cause"] = str(refusal)
        if refusal.code == "origin_not_allowed":
            fields["origin"] = _shown(client.headers.get("origin", ""))
        self._write(refusal.code, fields)

    def write(self, code: str, fields: dict[str, str]) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(_PERIOD_S, self.flush)
        self._counts[code] += 1
        if self._counts[code] <= MAX_LINES:
            structlog.get_logger().warning("caller refused", code=code, **fields)

    def flush(self) -> None:
        """End the period, and say how many of its refusals had no line of their own."""
        if self._timer:
            self._timer.cancel()
        for code, count in self._counts.items():
            if (unlogged := count - MAX_LINES) > 0:
                structlog.get_logger().warning("more callers refused", code=code, count=unlogged)
        self._counts, self._timer = Counter(), None


def _shown(text: str) -> str:
    """A host application's log format may escape nothing, so only an address's characters pass."""
    return re.sub(r"[^\w.:/\[\]-]", "?", text[:_MAX_FIELD_CHARS], flags=re.ASCII)
