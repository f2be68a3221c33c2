"""A real Ray cluster of one node, which starts only under `tests/ray/loopback-only`."""

import contextlib
import os
import socket
from pathlib import Path

import httpx
import psutil

import duplex
from tests.support.serving import ROOT

ADDRESS = "127.0.0.1:8000"
KEY = "sesame"
ENVIRONMENT = {
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "86400",
    "RAY_SERVE_HAPROXY_HEALTH_CHECK_INTER": "500ms",
    "RAY_worker_niceness": "0",
    "DUPLEX_API_KEY": KEY,
    "PYTHONPATH": str(ROOT),
}


def is_confined():
    interfaces = [name for _, name in socket.if_nameindex()]
    return interfaces == ["lo"] and (Path.home() / "ray_bootstrap_config.yaml").exists()


@contextlib.contextmanager
def cluster(**environment):
    assert is_confined(), "Ray listens on every interface: run this under tests/ray/loopback-only"
    os.environ |= ENVIRONMENT | environment  # Ray reads some as it is imported
    import ray

    # More cores than there are, as the stages of tests need next to none.
    ray.init("local", num_cpus=64, include_dashboard=False, object_store_memory=100 << 20)
    try:
        yield
    finally:
        ray.shutdown()


def deploy(config, overrides, **autoscaling):
    """Return when the replicas are running."""
    from ray import serve

    arguments = {"config": str(config), "set": overrides, "autoscaling": autoscaling}
    serve.run(duplex.create_ray_app(arguments))


def replicas():
    """The address of each replica that listens, and its process."""
    return {
        f"127.0.0.1:{each.laddr.port}": process
        for each in psutil.net_connections("tcp")
        if each.status == "LISTEN" and 30000 <= each.laddr.port <= 31000 and each.pid
        if (process := _replica(each.pid))
    }


def _replica(pid):
    """Return the process if it is a replica. It may have ended since its socket was listed."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if any("ServeReplica" in title for title in process.cmdline()[:1]):
            return process
    return None


def get(address, path):
    return httpx.get(f"http://{address}{path}", timeout=30)
