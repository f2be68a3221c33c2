"""A replica is one gateway with its stages."""

import gc
import math
import os
import time
from typing import Any

import ray
import structlog
from msgspec.structs import replace
from ray.exceptions import RayError
from starlette.applications import Starlette

from duplex.cluster.ingress import take_over_ingress
from duplex.config.schema import Config
from duplex.gateway.app import Commons, Gateway
from duplex.gateway.auth.client_secrets import PresetStore
from duplex.logs import configure_logs
from duplex.pipeline.host.supervisor import StartError
from duplex.session.events import RefusedError

# On a thread of its own, the app would send into a queue with no bound.
ONE_LOOP = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}
_NEEDED = ONE_LOOP | {"RAY_SERVE_ENABLE_HA_PROXY": "1"}
_ADVISED = {
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "any change of replicas cuts all calls 120 s later",
    "RAY_SERVE_HAPROXY_HEALTH_CHECK_INTER": "a full replica is sent callers for another 5 s",
    "RAY_worker_niceness": "calls run at nice 15, behind all other work",
}
# Admission cannot await, so this blocks the replica's loop: as a rule for a millisecond or two.
_PRESET_TIMEOUT_S = 1
_NO_SLEEP_ROUTES = (
    "under Ray, a request reaches one replica, and none reaches a replica that is closed: "
    "lower the number of replicas, or set sleep.idle_s"
)


class Replica:
    """A `Replica` gives Ray the app, and answers its questions about health and load."""

    def __init__(self, config: Config) -> None:
        configure_logs(config.server.log_level)
        _check_environment()
        server = replace(config.server, api_key=os.environ.get("DUPLEX_API_KEY") or None)
        # Callers come from HAProxy, perhaps by loopback, so no address shows who can reach us.
        if not (server.api_key or server.allow_unauthenticated):
            raise StartError(
                "Ray listens on every interface: set DUPLEX_API_KEY on every node, "
                "or server.allow_unauthenticated if something else guards the cluster"
            )
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray set it, and the stages would inherit it
        config, commons = replace(config, server=server), Commons.create(SharedPresets())
        self._gateway = Gateway(config, commons, no_sleep_routes=_NO_SLEEP_ROUTES)
        take_over_ingress(self._gateway)
        self._began_at = time.monotonic()
        self._start_s: float | None = None
        self._troubled_since = math.inf

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._gateway.app()

    async def check_health(self) -> None:
        """Have the replica replaced once trouble has outlasted a restart of its stages."""
        now = time.monotonic()
        if self._start_s is None:  # Ray first asks as soon as they are warm
            self._start_s = now - self._began_at
            gc.freeze()  # or a full collection would walk all of Ray's objects in mid-call
        trouble = self._gateway.trouble
        self._troubled_since = min(now, self._troubled_since) if trouble else math.inf
        if now - self._troubled_since > 2 * self._start_s:
            raise RuntimeError(trouble)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"load": self._gateway.load}


def _check_environment() -> None:
    for name, value in _NEEDED.items():
        if os.environ.get(name) != value:
            raise StartError(f"live audio needs {name}={value} on every node, before `ray start`")
    for name, or_else in _ADVISED.items():
        if name not in os.environ:
            structlog.get_logger().warning(
                "set this before `ray start`", name=name, or_else=or_else
            )


class SharedPresets:
    """`SharedPresets` keeps long presets in one actor, which outlives the replicas."""

    def __init__(self) -> None:
        on_head = {"node:__internal_head__": 0.001}  # any other node may be scaled away
        actor = ray.remote(num_cpus=0, resources=on_head, max_restarts=-1)(PresetStore)
        self._store = actor.options(
            namespace="duplex", name="presets", lifetime="detached", get_if_exists=True
        ).remote()
        self._store.find.remote(b"").future().result()  # until it has started

    def keep(self, digest: bytes, preset: bytes, now: float, until: float) -> bool:
        return bool(_result(self._store.keep.remote(digest, preset, now, until)))

    def find(self, digest: bytes) -> bytes | None:
        preset: bytes | None = _result(self._store.find.remote(digest))
        return preset


def _result(reference: Any) -> Any:
    try:
        return reference.future().result(_PRESET_TIMEOUT_S)
    except (RayError, TimeoutError):
        raise RefusedError("server_error", "the cluster's presets are out of reach") from None
