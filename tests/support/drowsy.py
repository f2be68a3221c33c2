"""Scripted stages that can sleep, and a server whose waking a test holds up or breaks."""

import asyncio
import contextlib
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import httpx

from duplex import StageError
from tests.support import scripted
from tests.support.serving import SCRIPTED, serving


def _pass_the_gate():
    folder = Path(os.environ["DROWSY_FOLDER"])
    while (folder / "held").exists():
        time.sleep(0.02)
    if (folder / "broken").exists():
        raise StageError("the GPU is taken")


class Drowsy:
    is_asleep = False

    async def warm(self, opening):
        _pass_the_gate()

    async def sleep(self):
        self.is_asleep = True

    async def wake(self):
        _pass_the_gate()
        self.is_asleep = False

    def leave(self, session):
        assert not self.is_asleep


class Vad(Drowsy, scripted.Vad): ...


class Asr(Drowsy, scripted.Asr): ...


class Llm(Drowsy, scripted.Llm): ...


class Tts(Drowsy, scripted.Tts): ...


_KINDS = {"vad": "Vad", "asr": "Asr", "llm": "Llm", "tts": "Tts"}


class Switch:
    """It makes the requests of sleep mode to one server."""

    def __init__(self, address, folder=None, key=None):
        self._address, self._folder = address, folder
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    async def request(self, method, path, **options):
        options = {"headers": self._headers} | options
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as client:
            return await client.request(method, f"http://{self._address}{path}", **options)

    async def sleep(self, **body):
        return await self.request("POST", "/v1/omni/sleep", json=body)

    async def wake(self, **body):
        return await self.request("POST", "/v1/omni/wakeup", json=body)

    async def health(self):
        reply = await self.request("GET", "/health")
        return reply.json() | {"code": reply.status_code}

    async def until(self, state):
        async with asyncio.timeout(60):
            while (health := await self.health()).get("sleep", "awake") != state:
                await asyncio.sleep(0.02)
        return health

    @contextlib.contextmanager
    def waking(self, how):
        """Meanwhile, waking and loading are "held" or "broken"."""
        (path := self._folder / how).touch()
        try:
            yield
        finally:
            path.unlink()


@contextlib.contextmanager
def serving_drowsily(*keys, key=None, environment=()):
    keys += tuple(f"stages.{name}.kind={__name__}:{kind}" for name, kind in _KINDS.items())
    keys += tuple(f"stages.{name}.process=models" for name in _KINDS.keys() - {"vad"})
    with tempfile.TemporaryDirectory() as folder:
        environment = {"DROWSY_FOLDER": folder, "DUPLEX_API_KEY": key or "", **dict(environment)}
        with contextlib.ExitStack() as stack:
            with mock.patch.dict(os.environ, environment):
                server = stack.enter_context(
                    serving(*SCRIPTED, *(f"--set={each}" for each in keys))
                )
            server.switch = Switch(server.address, Path(folder), key)
            yield server
