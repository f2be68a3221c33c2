"""These routes check who calls, list the models, and hand requests for audio to `AudioWork`."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from duplex.config.schema import Config
from duplex.gateway.auth.access import Access
from duplex.gateway.protocols.http.exchange import Exchange
from duplex.gateway.protocols.http.work import AudioWork, Kind, kinds_served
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

    async def list_models(exchange: Exchange) -> None:
        await exchange.end(JSONResponse({"object": "list", "data": [*models.values()]}))

    async def show_model(exchange: Exchange) -> None:
        if (name := exchange.request.path_params["name"]) not in models:
            raise RefusedError("unknown_model", f"/v1/models does not list {name[:100]!r}")
        await exchange.end(JSONResponse(models[name]))

    async def audio(kind: Kind, exchange: Exchange) -> None:
        if (work := running()) is None:
            raise RefusedError("server_error", "the stages are not running; see /health")
        await work.serve(kind, exchange)

    def guarded(path: str, method: str, answer: Callable[[Exchange], Awaitable[None]]) -> Route:
        return Route(path, _Guarded(access, answer), methods=[method, "OPTIONS"])

    return [
        guarded("/v1/models", "GET", list_models),
        guarded("/v1/models/{name:path}", "GET", show_model),
        *(guarded(f"/v1/audio/{kind}", "POST", partial(audio, kind)) for kind in _STOCK_NAMES),
    ]


class _Guarded:
    """A `_Guarded` route needs the key itself, and only pages that may call can read its answer."""

    def __init__(self, access: Access, answer: Callable[[Exchange], Awaitable[None]]) -> None:
        self._access = access
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, cors = Request(scope, receive), {"vary": "Origin"}

        async def send_with_cors(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(cors)
            await send(message)

        exchange = Exchange(request, send_with_cors)
        try:
            self._access.check_source(request)
            if origin := request.headers.get("origin"):
                cors["access-control-allow-origin"] = origin
            if request.method == "OPTIONS":
                asked = request.headers.get("access-control-request-headers", "")
                await exchange.end(Response(None, 204, {"access-control-allow-headers": asked}))
                return
            self._access.check_key(request)
            await self._answer(exchange)
        except RefusedError as refusal:
            self._access.refusals.note(request, refusal)
            await exchange.fail(refusal)
