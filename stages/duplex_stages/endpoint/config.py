"""All stages that call an OpenAI-compatible endpoint share these config keys."""

from pathlib import Path
from typing import Annotated, Any, Self

import httpx
import msgspec
from msgspec import Meta

from duplex.stage.contract import StageConfig

Seconds = Annotated[float, Meta(gt=0, le=86_400)]

# A caller who has had a holding phrase waits about this long before thinking the line dead.
_PATIENCE_S = 7.0


class Fallback(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A `Fallback` is a second endpoint, which is asked when the first fails."""

    url: str
    model: str | None = None
    # It has no key unless it names one, as the first endpoint's key is not for another server.
    api_key_env: str = ""
    extra_body: dict[str, Any] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_url(self.url)


class EndpointConfig(StageConfig, frozen=True, kw_only=True):
    """These keys say where an endpoint is, and how long to wait for it."""

    url: str
    model: str
    # The name of the variable, not the key, so that configs can be shared. No kind has OpenAI's
    # variable as its default, or that key would go to whatever server the url names.
    api_key_env: str
    extra_body: dict[str, Any] = msgspec.field(default_factory=dict)
    fallback: Fallback | None = None
    # Requests cost nothing, at the fallback too, so work that may be thrown away is worth doing.
    free: bool = False
    connect_timeout_s: Seconds = 3.0
    # Each of these two follows the other unless it is set, so that raising one is enough.
    read_timeout_s: Seconds | None = None
    first_output_timeout_s: Seconds | None = None
    retries: Annotated[int, Meta(ge=0, le=5)] = 2
    # Long enough for a local server to start and load its model.
    start_timeout_s: Seconds = 120.0

    def __post_init__(self) -> None:
        _check_url(self.url)

    def is_free(self) -> bool:
        return self.free

    @property
    def silence_s(self) -> float:
        """The longest that a response may send nothing."""
        return self.read_timeout_s or max(_PATIENCE_S, self.first_output_timeout_s or 0)

    @property
    def budget_s(self) -> float:
        """The longest wait for the first output, over all tries at all endpoints."""
        if self.first_output_timeout_s:
            return self.first_output_timeout_s
        if self.silence_s <= _PATIENCE_S:
            return _PATIENCE_S
        return self.silence_s * (2 if self.fallback else 1)

    def with_random_weights(self, folder: Path) -> Self:
        """An endpoint needs no weights here."""
        return self


def _check_url(text: str) -> None:
    """The error does not quote the URL, which may hold a password."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("url must look like http://127.0.0.1:8000/v1")
