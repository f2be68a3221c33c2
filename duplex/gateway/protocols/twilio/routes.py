"""Twilio calls these routes in turn: `voice`, `stream`, `ended` and, after a transfer, `dialed`."""

import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from urllib.parse import parse_qsl

import msgspec
from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.websockets import WebSocket

from duplex.config.errors import nearest
from duplex.config.schema import Config
from duplex.gateway.auth.client_secrets import Presets
from duplex.gateway.auth.refusal_log import RefusalLog
from duplex.gateway.lifecycle import CodecFactory, Lifecycle
from duplex.gateway.protocols.twilio import twiml
from duplex.gateway.protocols.twilio.codec import TwilioCodec
from duplex.gateway.protocols.twilio.endings import Ending, Endings
from duplex.gateway.protocols.twilio.signature import PREFIX, check_signature, public_base
from duplex.gateway.protocols.twilio.tickets import Tickets
from duplex.server.holds import Holds
from duplex.session.events import RefusedError

_MAX_BODY_BYTES = 64 << 10
_Form = Mapping[str, str]
_Webhook = Callable[[Request, str, _Form], Response]
"""It is given a signed request, the public address of `/twilio/` and Twilio's parameters."""


class TwilioRoutes:
    """`TwilioRoutes` answers only what Twilio has signed, and never leaves a caller in silence."""

    def __init__(
        self,
        config: Config,
        refusals: RefusalLog,
        shared: Presets | None,
        trouble: Callable[[], str | None],
        call: Callable[[CodecFactory, WebSocket], Awaitable[None]],
        holds: Holds | None = None,
    ) -> None:
        self._agents = config.agents
        self._config = config.twilio
        self._refusals = refusals
        self._trouble = trouble
        self._call = call
        self._auth_token = os.fsencode(os.environ.get(self._config.auth_token_env, "").strip())
        self._tickets = Tickets(self._auth_token, holds)
        self._endings = Endings(shared)

    def routes(self) -> list[BaseRoute]:
        webhooks = {"voice": self._voice, "ended/{tag}": self._ended, "dialed": self._dialed}
        route = partial(Route, methods=["GET", "POST"], max_body_size=_MAX_BODY_BYTES)
        return [
            *(route(PREFIX + path, partial(self._answer, hook)) for path, hook in webhooks.items()),
            WebSocketRoute(PREFIX + "stream/{tag}", self._stream),
        ]

    async def close(self, lifecycle: Lifecycle) -> None:
        """End the phone calls that are left, and let Twilio ask what to do with each."""
        for codec in list(lifecycle.calls.values()):
            if isinstance(codec, TwilioCodec):
                codec.end(Ending("server_shutdown"))
        await self._endings.wait_until_collected()

    async def _answer(self, webhook: _Webhook, request: Request) -> Response:
        form = parse_qsl((await request.body()).decode(errors="replace"), keep_blank_values=True)
        try:
            base = self._verify(request, form)
            return webhook(request, base, dict(form) or request.query_params)
        except RefusedError as refusal:
            return self._refuse(request, refusal)

    async def _stream(self, socket: WebSocket) -> None:
        try:
            self._verify(socket, [])
        except RefusedError as refusal:
            await socket.send_denial_response(self._refuse(socket, refusal))
        else:
            await self._call(partial(TwilioCodec, self._tickets, self._endings), socket)

    def _voice(self, request: Request, base: str, form: _Form) -> Response:
        agent = request.query_params.get("model")
        if agent is not None and agent not in self._agents:
            hint = nearest(agent[:100], self._agents) if self._agents else ""
            raise RefusedError("model_not_found", f"there is no agent {agent[:100]!r}{hint}")
        if trouble := self._trouble():
            self._refusals.note(request, RefusedError("server_unavailable", trouble))
            return self._say(self._config.busy_message)
        ticket = self._tickets.issue(agent or "", form)
        tag = self._tickets.tag(ticket)
        stream_url = f"wss{base.removeprefix('https')}stream/{tag}"
        return twiml.connect(stream_url, msgspec.structs.asdict(ticket), f"{base}ended/{tag}")

    def _ended(self, request: Request, base: str, _: _Form) -> Response:
        match self._endings.collect(request.path_params["tag"]):
            case Ending("transferred", str(to)):
                return twiml.dial(to, self._config.transfer_timeout_s, f"{base}dialed")
            case Ending("hung_up"):
                return twiml.hang_up()
            case Ending("server_full" | "server_draining" | "server_asleep"):
                return self._say(self._config.busy_message)
            case _:
                return self._say(self._config.failure_message)

    def _dialed(self, _: Request, __: str, form: _Form) -> Response:
        if form.get("DialCallStatus") in ("completed", "answered"):
            return twiml.hang_up()
        return self._say(self._config.no_answer_message)

    def _verify(self, client: HTTPConnection, form: list[tuple[str, str]]) -> str:
        """Return the public address of `/twilio/`. Raises `RefusedError`."""
        if not self._auth_token:
            cause = f"{self._config.auth_token_env} is not set in the server's environment"
            raise RefusedError("twilio_off", f"phone calls are off, because {cause}")
        base = public_base(client, self._config.public_url)
        check_signature(client, self._auth_token, base, form)
        return base

    def _refuse(self, client: HTTPConnection, refusal: RefusedError) -> Response:
        self._refusals.note(client, refusal)
        status = 403 if refusal.code == "invalid_twilio_signature" else 404
        return PlainTextResponse(str(refusal), status)

    def _say(self, text: str) -> Response:
        return twiml.say_and_hang_up(text, self._config.message_language)
