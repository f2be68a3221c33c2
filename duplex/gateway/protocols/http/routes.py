"""These routes check who calls, list the models, and hand requests for audio to `AudioWork`."""

import time
from collections.abc import Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from duplex.config.schema import Config
from duplex.gateway.auth.access import Access
from duplex.gateway.protocols.http.exchange import Exchange
from duplex.gateway.protocols.http.work import AudioWork, Kind, kinds_served
from duplex.gateway.protocols.rest import rest_route
from duplex.session.events import RefusedError

# Any name is taken. These are listed for tools that let their users choose only from the list.
_STOCK_NAMES: dict[Kind, str] = {"speech": "tts-1", "transcriptions": "whisper-1"}


def http_routes(
    config: Config, access: Access, running: Callable[[], AudioWork | None]
) -> list[Route]:
    stock = [name for kind, name in _STOCK_NAMES.items() if kind in kinds_served(config)]
    created = int(time.time())
    models = {
        name: {"id": name, "object": "model", "created": created, "owned_by": "duplex"}
        for name in ("duplex", *config.agents, "gpt-realtime", *stock)
    }

    async def list_models(request: Request) -> Response:
        access.check_key(request)
        return JSONResponse({"object": "list", "data": [*models.values()]})

    async def show_model(request: Request) -> Response:
        access.check_key(request)
        if (name := request.path_params["name"]) not in models:
            raise RefusedError("unknown_model", f"/v1/models does not list {name[:100]!r}")
        return JSONResponse(models[name])

    async def audio(kind: Kind, request: Request) -> ASGIApp:
        access.check_key(request)
        if (work := running()) is None:
            raise RefusedError("server_error", "the stages are not running; see /health")

        async def respond(_scope: Scope, _receive: Receive, send: Send) -> None:
            exchange = Exchange(request, send)
            try:
                await work.serve(kind, exchange)
            except RefusedError as refusal:  # which may come when the answer has begun
                access.refusals.note(request, refusal)
                await exchange.fail(refusal)

        return respond

    return [
        rest_route("GET", "/v1/models", access, list_models),
        rest_route("GET", "/v1/models/{name:path}", access, show_model),
        *(
            rest_route("POST", f"/v1/audio/{kind}", access, partial(audio, kind))
            for kind in _STOCK_NAMES
        ),
    ]
