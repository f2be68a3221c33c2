"""`POST /v1/realtime/client_secrets` mints a short-lived stand-in for the key, for a browser."""

import json
import time
from secrets import token_hex
from typing import Annotated, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from duplex.config.errors import nearest
from duplex.config.schema import Config
from duplex.gateway.auth.access import Access
from duplex.gateway.auth.client_secrets import Binding, ClientSecrets
from duplex.gateway.protocols.realtime.requests import Session
from duplex.gateway.protocols.realtime.session import SessionObject
from duplex.gateway.protocols.rest import decode_body, read_body
from duplex.server.agents import Agents
from duplex.session.events import RefusedError

_MAX_VARIABLES_BYTES = 4000  # they travel in snapshots, and in a header of each call to a tool
_STOCK_MODELS = ("gpt-", "duplex")


class _Lifetime(msgspec.Struct):
    """A lifetime says when a secret expires."""

    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, msgspec.Meta(ge=10, le=7200)] = 600


class Preset(Session, kw_only=True):
    """The session of a secret or of a WebRTC offer can also name an agent, and its variables."""

    model: str | None = None
    variables: dict[str, str] = msgspec.field(default_factory=dict)


class _MintRequest(msgspec.Struct):
    """A `_MintRequest` is the body of a request for a secret."""

    expires_after: _Lifetime | None = None
    session: Preset | None = None


async def mint_secret(
    config: Config, access: Access, secrets: ClientSecrets, request: Request
) -> Response:
    access.check_key(request)
    asked = decode_body(await read_body(request) or b"{}", _MintRequest)
    preset = asked.session or Preset()
    binding = bind_agent(config, preset)
    defaults = config.session
    if binding.agent:
        _, defaults = Agents(config).assign(binding.agent, binding.variables)
    # A preset that no session could start with is refused now, not in the browser.
    described = SessionObject(binding.agent or "duplex", config.abilities)
    settings = described.open(defaults, preset)
    session = described.describe(settings) | {"id": f"sess_{token_hex(6)}"}
    now = time.time()
    expires_at = int(now) + (asked.expires_after or _Lifetime()).seconds
    fields = msgspec.to_builtins(preset) | msgspec.to_builtins(binding)
    value = secrets.mint(msgspec.json.encode(fields), now, expires_at)
    body = msgspec.json.encode({"value": value, "expires_at": expires_at, "session": session})
    return Response(body, headers={"Cache-Control": "no-store"}, media_type="application/json")


def bind_agent(config: Config, preset: Preset) -> Binding:
    """Raises `RefusedError` for anything that the agent would silently go without."""
    if (agent := config.agents.get(name := preset.model or "")) is None:
        # A misspelt name must not give a secret that opens every agent.
        if preset.variables or (config.agents and name and not name.startswith(_STOCK_MODELS)):
            hint = nearest(name[:100], config.agents) if config.agents else ""
            raise RefusedError("model_not_found", f"session.model names no agent{hint}")
        return Binding()
    if agent.locked and (preset.instructions or preset.tools):
        cause = f"{name} is locked, so a secret can set its variables but no instructions or tools"
        raise RefusedError("invalid_value", cause)
    for key in preset.variables.keys() - {*agent.variables, "caller", "called"}:
        hint = nearest(key[:100], agent.variables) if agent.variables else ""
        raise RefusedError("invalid_value", f"{name} has no variable {key[:100]!r}{hint}")
    if len(json.dumps(preset.variables)) > _MAX_VARIABLES_BYTES:
        cause = f"session.variables may take {_MAX_VARIABLES_BYTES} bytes as JSON"
        raise RefusedError("invalid_value", cause)
    return Binding(name, preset.variables)
