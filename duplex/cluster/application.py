"""The Ray Serve application says what each replica needs. Importing this does not import Ray."""

import math
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from duplex.config.errors import ConfigError, convert
from duplex.config.loading import load_config
from duplex.config.replicas import flatten, replicate
from duplex.config.schema import Config, Table
from duplex.stage.contract import StageConfig
from duplex.stage.extras import install_advice

_TARGET_LOAD = 0.75  # a new replica has models to load, so it is asked for while there is room
_LEAVING_S = 60  # besides draining: Ray first gives its proxies 30 s to forget a replica
_UNLIMITED = 1_000_000  # past Ray's limit a handshake would hang; past ours it is refused


class _Arguments(Table, frozen=True, kw_only=True):
    """The arguments come from Ray's config file or command line."""

    config: str = "cpu"
    set: dict[str, Any] = {}  # noqa: RUF012 - msgspec copies it
    autoscaling: dict[str, Any] = {}  # noqa: RUF012


def create_ray_app(args: Mapping[str, Any]) -> Any:
    """Return the server as a Ray Serve application. Raises `ConfigError`.

    `args` may have `config` and `set`, which are the arguments of `load_config`, and
    `autoscaling`, with keys of Ray's `AutoscalingConfig`.
    """
    arguments = convert(dict(args), _Arguments, "args")
    config = load_config(arguments.config, arguments.set)
    if config.server.api_key:
        raise ConfigError("server.api_key: Ray would show it; set DUPLEX_API_KEY on every node")
    if config.server.tls_cert:
        raise ConfigError("server.tls_cert: is not used on Ray; end TLS in front of the cluster")
    if not find_spec("ray"):
        raise ConfigError(f"Ray is not installed: {install_advice('ray')}")

    from ray import serve

    from duplex.cluster.replica import ONE_LOOP, Replica

    scaling = {"max_replicas": 100, "upscale_delay_s": 10, "look_back_period_s": 20}
    scaling_policy = {"policy": {"policy_function": replicas_wanted}}
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="duplex",
        ray_actor_options=resources(config) | {"runtime_env": {"env_vars": ONE_LOOP}},
        autoscaling_config=scaling | scaling_policy | arguments.autoscaling,
        max_ongoing_requests=_UNLIMITED,
        max_surge_percent=25,  # or an update would drain a lone replica before it started another
        graceful_shutdown_timeout_s=config.server.drain_s + _LEAVING_S,
    )
    return deployment.bind(config)


def resources(config: Config) -> dict[str, int]:
    """A core for the gateway, each process's threads, and the GPUs up to the last that is used."""
    stages = flatten(replicate(config.stages))
    threads: dict[str, int] = {}
    for name, stage in stages.items():
        wanted = getattr(stage, "threads", 1) * getattr(stage, "context_parallel", 1)
        process = stage.process or name
        threads[process] = max(wanted, threads.get(process, 0))
    return {"num_cpus": 1 + sum(threads.values()), "num_gpus": max(map(_gpus, stages.values()))}


def replicas_wanted(context: Any) -> tuple[int, dict[str, Any]]:
    """Ray's own policy counts sockets, and would miss a replica that is out of headroom."""
    loads = (context.aggregated_metrics or {}).get("load", {})
    return math.ceil(sum(loads.values()) / _TARGET_LOAD), {}


def _gpus(stage: StageConfig) -> int:
    kind, _, index = getattr(stage, "device", "").partition(":")
    if kind == "cuda":
        return int(index or 0) + getattr(stage, "context_parallel", 1)
    if not isinstance(engine := getattr(stage, "engine", None), dict):
        return 0
    return math.prod(
        engine.get(f"{way}_parallel_size", 1) for way in ("tensor", "pipeline", "data")
    )
