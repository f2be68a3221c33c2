"""The requests of two gateways take turns at the recogniser."""

import asyncio
import contextlib
import io
import os
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import soundfile

from tests.support import scripted, tones
from tests.support.caller import RATE_HZ
from tests.support.serving import SCRIPTED, serving, until

pytestmark = pytest.mark.slow


class GatedAsr(scripted.Asr):
    """It leaves a file for each open job, and keeps its jobs open while the file "held" exists."""

    def open(self, job):
        (path := Path(os.environ["GATE"], f"job-{id(job)}")).touch()
        return path

    def is_ready(self, job):
        return bool(job.inbox) and not job.state.with_name("held").exists()

    def wake_at(self):
        return time.monotonic() + 0.02

    def close(self, job):
        job.state.unlink()


async def test_one_piece_is_heard_at_a_time_and_a_killed_gateway_loses_its_turn(
    tmp_path, monkeypatch
):
    async def transcribe(http, word):
        silence = tones.silence(600, RATE_HZ)
        sound = np.concatenate((silence, tones.speak(word, RATE_HZ), silence))
        soundfile.write(file := io.BytesIO(), sound, RATE_HZ, format="WAV")
        form = {"files": {"file": file.getvalue()}, "data": {"model": "whisper-1"}}
        return (await http.post("/v1/audio/transcriptions", **form)).json()["text"]

    def jobs():
        return list(tmp_path.glob("job-*"))

    monkeypatch.setenv("GATE", str(tmp_path))
    (tmp_path / "held").touch()
    keys = "--set=server.gateways=2", f"--set=stages.asr.kind={__name__}:GatedAsr"
    with serving(*SCRIPTED, *keys) as server:
        clients, url = {}, f"http://{server.address}"
        async with contextlib.AsyncExitStack() as stack, asyncio.timeout(120):
            while len(clients) < 2:
                http = httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=60)
                await stack.enter_async_context(http)
                async with http.stream("GET", "/health") as reply:
                    socket = reply.extensions["network_stream"].get_extra_info("socket")
                    ends = SimpleNamespace(get_extra_info=lambda _, s=socket: s.getsockname())
                    await reply.aread()
                clients[server.gateway_of(ends)] = http
            (holder, first), (_, second) = clients.items()
            lost = asyncio.create_task(transcribe(first, "red"))
            held = await until(jobs)
            waiting = asyncio.create_task(transcribe(second, "blue"))
            await until(lambda: server.metric("audio_requests_open") == [2])
            assert not (await asyncio.wait([waiting], timeout=0.5))[0]
            assert jobs() == held
            holder.kill()
            with pytest.raises(httpx.TransportError):
                await lost
            (tmp_path / "held").unlink()
            assert await waiting == "blue"
