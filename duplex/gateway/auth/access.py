"""Access checks decide who is let in, by the API key, a client secret and the calling web page."""

import base64
import contextlib
import hmac
import ipaddress
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from duplex.config.schema import ServerConfig
from duplex.gateway.auth.client_secrets import SECRET_PREFIX, ClientSecrets, secret_id
from duplex.gateway.auth.refusal_log import RefusalLog
from duplex.gateway.auth.signing import Signer
from duplex.session.events import RefusedError

_KEY_SUBPROTOCOL = "openai-insecure-api-key."


class Access:
    """An `Access` checks clients. Its `RefusedError` never repeats what was presented."""

    def __init__(
        self, config: ServerConfig, secrets: ClientSecrets, refusals: RefusalLog | None = None
    ) -> None:
        self._config = config
        self._secrets = secrets
        self.refusals = refusals or RefusalLog()
        self.snapshot_signer = Signer(config.api_key, "snapshot")

    def admit(self, client: HTTPConnection, given: str | None = None) -> tuple[bytes, str | None]:
        """Let a client open a session. Return the preset and the id of its secret, if any."""
        self.check_source(client)
        presented = [key for key in (given, *_keys_of(client)) if key]
        for key in presented:
            if (preset := self._secrets.preset_of(key, time.time())) is not None:
                return preset, secret_id(key)
        if not any(map(self._is_the_key, presented)):
            # Even a server with no key says so, or the session would silently lack its preset.
            if any(key.startswith(SECRET_PREFIX) for key in presented):
                raise unknown_secret()
            if self._config.api_key:
                raise RefusedError("invalid_api_key", "this server needs its API key")
        return b"{}", None

    def check_key(self, client: HTTPConnection) -> None:
        """Demand the API key itself, for what a client secret may not do."""
        self.check_source(client)
        if self._config.api_key and not any(map(self._is_the_key, _keys_of(client))):
            raise RefusedError(
                "invalid_api_key", "this needs the server's API key; a client secret will not do"
            )

    def check_source(self, client: HTTPConnection) -> None:
        """Check that this network and this web page may call at all."""
        config = self._config
        # `duplex serve` would not have started, but a mounted app is not told where it listens.
        local_address = (client.scope.get("server") or ("",))[0]
        over_network = _is_address(local_address) and not is_loopback(local_address)
        if over_network and not (config.api_key or config.allow_unauthenticated):
            raise RefusedError(
                "network_not_allowed",
                "this server answers only on loopback until it has server.api_key or "
                "server.allow_unauthenticated",
            )
        if not self._allows_page(client, over_network):
            raise RefusedError(
                "origin_not_allowed", "this page's origin is not in server.allowed_origins"
            )

    def _allows_page(self, client: HTTPConnection, over_network: bool) -> bool:
        key, listed = self._config.api_key, self._config.allowed_origins
        # A browser names the page in every WebSocket handshake and every POST.
        origin = client.headers.get("origin", "").lower()
        if not origin or (key and not listed) or {origin, "*"} & set(map(str.lower, listed)):
            return True
        try:
            page = urlsplit(origin)
        except ValueError:
            return False
        if not page.hostname or page.netloc != client.headers.get("host", "").lower():
            return False
        # DNS rebinding: any site can point its own name at 127.0.0.1, and then looks like our page.
        return (
            bool(key) or over_network or page.hostname == "localhost" or _is_address(page.hostname)
        )

    def _is_the_key(self, presented: str) -> bool:
        key = self._config.api_key
        return key is not None and hmac.compare_digest(presented.encode(), key.encode())


def unknown_secret() -> RefusedError:
    return RefusedError("invalid_api_key", "this client secret has expired or is unknown")


def is_loopback(host: str) -> bool:
    """No name but "localhost" counts, since what it resolves to can change."""
    if not _is_address(host):
        return host.lower() == "localhost"
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _keys_of(client: HTTPConnection) -> Iterator[str]:
    scheme, _, token = client.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield token.strip()
    # All that Moshi's clients can be given is a URL. Not a page, whose browser may add it unasked.
    if scheme.lower() == "basic" and "origin" not in client.headers:
        with contextlib.suppress(ValueError):
            yield base64.b64decode(token).decode().partition(":")[2]
    yield client.headers.get("api-key", "")
    for subprotocol in client.scope.get("subprotocols", ()):
        if subprotocol.startswith(_KEY_SUBPROTOCOL):
            yield subprotocol.removeprefix(_KEY_SUBPROTOCOL)
