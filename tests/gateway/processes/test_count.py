import os

import pytest

from duplex.config.schema import ServerConfig
from duplex.gateway.processes.count import count_gateways, usable_cores


@pytest.mark.parametrize(
    ("cores", "keys", "gateways"),
    [
        (0.5, {"max_sessions": 1000}, 1),
        (2, {"max_sessions": 1000}, 1),
        (8, {"max_sessions": 1000}, 4),
        (64, {"max_sessions": 16}, 1),
        (64, {"max_sessions": 100}, 4),
        (256, {"max_sessions": 10_000}, 16),
        (2, {"gateways": 3}, 3),
    ],
)
def test_the_default_follows_the_cores_and_the_places(cores, keys, gateways):
    assert count_gateways(ServerConfig(**keys), cores) == gateways


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 32),
        ({"cpu.max": "max 100000"}, 32),
        ({"cpu.max": "250000 100000"}, 2.5),
        ({"pod/cpu.max": "400000 100000", "pod/ours/cpu.max": "max 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 32),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "0::/pod/ours\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
