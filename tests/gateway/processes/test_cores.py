import os

import pytest

from duplex.stage import cores as counting
from duplex.stage.cores import usable_cores
from duplex_stages.options import ModelConfig
from duplex_stages.threads import step_threads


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


@pytest.mark.parametrize(("quota", "threads"), [(0.5, 1), (2, 2), (2.5, 3), (16, 8)])
def test_a_containers_quota_limits_the_threads_of_a_step(monkeypatch, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(counting, "_quota", lambda _: quota)
    assert step_threads(ModelConfig(kind="any", model="any", threads=8), alone=True) == threads
