"""A supervisor in virtual time, with processes that die at once or after a given life."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
import structlog.testing

from duplex.pipeline.host import supervisor
from duplex.pipeline.host.stage_supervisor import StageSupervisor
from duplex.pipeline.plan import ProcessPlan
from duplex.stage.payloads import Prompt


async def test_the_back_off_doubles_and_a_minute_of_service_ends_it_and_the_crash_loop(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now_s)
    now_s, lives_s, waits_s, troubles = 0, [0] * 10 + [59, 61], [], []

    async def spawn(*_, **__):
        process = mock.Mock(wait=mock.AsyncMock())
        process.stdout.readline = mock.AsyncMock(return_value=b"{}")
        return process

    async def live(*_):
        nonlocal now_s
        if not lives_s:
            raise asyncio.CancelledError
        now_s += lives_s.pop(0)
        troubles.append(watcher.trouble)
        return "died"

    async def sleep(wait_s):
        waits_s.append(wait_s)

    loop = mock.Mock(create_subprocess_exec=spawn, sleep=sleep, wait_for=asyncio.wait_for)
    for name, fake in {"asyncio": loop, "time": clock, "end_of": live}.items():
        monkeypatch.setattr(supervisor, name, fake)
    monkeypatch.setattr(supervisor.os, "killpg", mock.Mock())
    watcher = StageSupervisor(ProcessPlan(0, 0, 1, Prompt([]), 0.6, []), 1, mock.Mock())
    await watcher.start()
    with pytest.raises(asyncio.CancelledError):
        await watcher.watch()
    assert waits_s == [0.1 * 2**n for n in range(9)] + [30, 30, 0.1]
    assert [bool(trouble) for trouble in troubles] == [False] * 3 + [True] * 8 + [False]
    assert watcher.trouble is None


async def test_why_a_restart_failed_is_logged_and_not_shown_to_strangers(monkeypatch):
    watcher = StageSupervisor(ProcessPlan(0, 0, 1, Prompt([]), 0.6, []), 1, mock.Mock())
    cause = "llm.internal refused the key in DUPLEX_LLM_API_KEY"
    watcher.start = mock.AsyncMock(side_effect=[supervisor.StartError(cause), KeyError])
    monkeypatch.setattr(supervisor, "_FIRST_BACKOFF_S", 0)
    with structlog.testing.capture_logs() as log, pytest.raises(KeyError):
        await watcher.watch()
    assert watcher.trouble.endswith("failed to restart; the server's log says why")
    assert [line["cause"] for line in log] == [cause]
