"""`/v1/omni/sleep` and `/v1/omni/wakeup` take the requests of vLLM-Omni's routes of those names."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import msgspec
import structlog
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from duplex.config.replicas import replicate
from duplex.config.schema import Config
from duplex.gateway.auth.access import Access
from duplex.gateway.protocols.rest import decode_body, read_body, rest_route
from duplex.gateway.sleep.watch import SleepWatch, shutting_down
from duplex.gateway.transport.crowd import lift_time_limit
from duplex.pipeline.host.stage_supervisor import AWAKE
from duplex.session.events import RefusedError


class _WakeRequest(msgspec.Struct, forbid_unknown_fields=True):
    """Unknown fields are refused, or a misspelt `stage_ids` would mean every stage."""

    stage_ids: Annotated[list[int | str], msgspec.Meta(min_length=1)] | None = None


class _SleepRequest(_WakeRequest):
    level: Literal[1, 2] = 2
    drain_s: Annotated[float, msgspec.Meta(ge=0, le=86_400)] | None = None


class SleepRoutes:
    """`SleepRoutes` answer once the stages have obeyed, which they do even if the client leaves."""

    def __init__(
        self,
        config: Config,
        access: Access,
        watch: Callable[[], SleepWatch | None],
        unsupported: str | None = None,
    ) -> None:
        """`watch` gives None until the stages run. `unsupported` says why the routes are off."""
        self._server = config.server
        self._replicas = replicate(config.stages)
        self._access = access
        self._watch = watch
        self._unsupported = unsupported

    def routes(self) -> list[Route]:
        return [
            rest_route("POST", "/v1/omni/sleep", self._access, self._sleep),
            rest_route("POST", "/v1/omni/wakeup", self._access, self._wake),
        ]

    async def _sleep(self, request: Request) -> Response:
        watch = self._admit(request)
        asked = decode_body(await read_body(request) or b"{}", _SleepRequest)
        stages = self._stages(asked)
        drain_s = self._server.drain_s if asked.drain_s is None else asked.drain_s
        log = structlog.get_logger(stages=stages, sleep_level=asked.level, deadline_s=drain_s)
        log.info("asked to sleep")
        watch.sleep.put_to_sleep(stages, asked.level, drain_s)
        return await self._acknowledge(request, watch, stages, asked.level)

    async def _wake(self, request: Request) -> Response:
        watch = self._admit(request)
        stages = self._stages(decode_body(await read_body(request) or b"{}", _WakeRequest))
        structlog.get_logger().info("asked to wake", stages=stages)
        if not watch.sleep.wake(stages):
            return JSONResponse({"status": "SKIPPED", "reason": "the stages are awake"})
        return await self._acknowledge(request, watch, stages, AWAKE)

    def _admit(self, request: Request) -> SleepWatch:
        self._access.check_key(request)
        # A page that may make calls is not thereby trusted to end everybody's.
        if "origin" in request.headers and not self._server.api_key:
            cause = "a web page may use this route only with the key, and server.api_key is not set"
            raise RefusedError("origin_not_allowed", cause)
        if self._unsupported:
            raise RefusedError("sleep_not_supported", self._unsupported)
        if (watch := self._watch()) is None:
            raise RefusedError("server_starting", "the stages are not running; see /health")
        return watch

    def _stages(self, asked: _WakeRequest) -> list[str]:
        """Return all replicas of the stages. A number counts the config's stages from 0."""
        names = list(self._replicas)
        known: dict[int | str, str] = {**dict(enumerate(names)), **{name: name for name in names}}
        for each in asked.stage_ids or ():
            if each not in known:
                listed = ", ".join(f"{name} ({number})" for number, name in enumerate(names))
                cause = f"stage_ids: there is no stage {each!r:.100}; this server has {listed}"
                raise RefusedError("stage_not_found", cause)
        chosen = dict.fromkeys(known[each] for each in asked.stage_ids or names)
        return [replica for name in chosen for replica in self._replicas[name]]

    async def _acknowledge(
        self, request: Request, watch: SleepWatch, stages: list[str], level: int
    ) -> Response:
        lift_time_limit(request.scope)
        try:
            levels = await watch.until(partial(watch.sleep.levels, stages, level))
        except asyncio.CancelledError:  # which is how the HTTP server ends a request as it stops
            raise shutting_down() from None
        acks = [
            {"status": "SUCCESS", "stage_id": number, "stage": replica, "level": levels[replica]}
            for number, replicas in enumerate(self._replicas.values())
            for replica in replicas
            if replica in levels
        ]
        return JSONResponse({"status": "SUCCESS", "acks": acks})
