"""Callers wait for stages that are slow to wake, with no server and no processes."""

import asyncio
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import sphn

from duplex.config.loading import load_config
from duplex.config.schema import SleepConfig
from duplex.gateway.protocols import moshi
from duplex.pipeline.host.supervisor import StartError
from duplex.server import sleep as module
from duplex.server.sleep import Sleep
from duplex.session.events import RefusedError
from tests.support.serving import SCRIPTED


class Process:
    """It is unloaded, and each attempt to wake it waits to be told how it goes."""

    stages, trouble, level = ("llm",), None, 2

    def __init__(self):
        self.attempts = asyncio.Queue()

    async def wake(self, timeout_s):
        self.attempts.put_nowait(outcome := asyncio.Future())
        await outcome
        self.level = 0


async def changed(sleep):
    sleep.on_change.append((told := asyncio.Event()).set)
    await asyncio.wait_for(told.wait(), 30)


async def test_a_caller_who_comes_while_a_failed_wake_is_retried_waits_for_it(monkeypatch):
    monkeypatch.setattr(module, "_RETRY_S", 0)
    sleep = Sleep(SleepConfig(), [process := Process()])
    async with sleep.running(lambda: 0):
        (await process.attempts.get()).set_exception(StartError("the GPU is taken"))
        retry = await process.attempts.get()
        assert sleep.trouble()
        assert (sleep.welcome(), sleep.is_ready()) == (False, False)
        retry.set_result(None)
        await changed(sleep)
        assert sleep.is_ready()


async def test_a_waiting_caller_is_refused_if_sleep_was_asked_for_as_the_stages_woke():
    sleep = Sleep(SleepConfig(), [process := Process()])
    async with sleep.running(lambda: 1):
        waking = await process.attempts.get()
        sleep.put_to_sleep(["llm"], 2, drain_s=0)
        waking.set_result(None)
        await changed(sleep)
        with pytest.raises(RefusedError, match="put to sleep"):
            sleep.is_ready()


async def test_minutes_of_moshis_audio_from_a_slow_wake_are_not_ahead_of_real_time(monkeypatch):
    monkeypatch.setattr(moshi, "_MAX_AHEAD_S", 0.5)
    lifecycle = mock.Mock(config=load_config(SCRIPTED[1]), apply_preset=lambda given, _: given)
    lifecycle.access.admit.return_value = b"{}", None
    codec = moshi.MoshiCodec(lifecycle, SimpleNamespace(query_params={}), transport := mock.Mock())
    await codec.negotiate()
    monkeypatch.setattr(moshi, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 4))
    codec.on_attach()
    writer = sphn.OpusStreamWriter(24000)

    def send(seconds):
        for frame in np.zeros((round(seconds / 0.08), 1920), np.float32):
            list(codec.decode(b"\1" + writer.append_pcm(frame)))

    send(4)
    assert not transport.end.called
    send(8)
    assert transport.end.called
