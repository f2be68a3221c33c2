"""Kyutai's command-line client as it is, with a sound card that lives in memory."""

import asyncio
import contextlib
import importlib
import importlib.util
import logging
import sys
import types
from unittest import mock

import numpy as np
import pytest

from tests.interop.user import running


class _Stream:
    """What the client needs of `sounddevice`: a callback for each block, while it is open."""

    def __init__(self, user, samplerate, channels, blocksize, callback):
        self._user, self._size, self._callback = user, blocksize, callback
        self._block_s = blocksize / samplerate

    def __enter__(self):
        self._task = asyncio.create_task(self._run())

    def __exit__(self, *_):
        self._task.cancel()


class _Microphone(_Stream):
    async def _run(self):
        pcm = b""
        async for frame in self._user.microphone():
            if len(pcm := pcm + frame) == 2 * self._size:
                block = np.frombuffer(pcm, "<i2").astype(np.float32) / 32768
                self._callback(block[:, None], self._size, None, None)
                pcm = b""


class _Speaker(_Stream):
    async def _run(self):
        block, loop = np.empty((self._size, 1), np.float32), asyncio.get_running_loop()
        due_at = loop.time()
        while True:
            self._callback(block, self._size, None, None)
            self._user.played += (block.clip(-1, 1) * 32767).astype("<i2").tobytes()
            due_at += self._block_s
            await asyncio.sleep(due_at - loop.time())


def _client(user):
    """Without running the package's `__init__`, which imports the models and torch."""
    spec = importlib.util.find_spec("moshi")
    sound_card = types.SimpleNamespace(
        InputStream=lambda **options: _Microphone(user, **options),
        OutputStream=lambda **options: _Speaker(user, **options),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "moshi", importlib.util.module_from_spec(spec))
        patch.setitem(sys.modules, "sounddevice", sound_card)
        importlib.import_module("moshi.client")
        return sys.modules.pop("moshi.client")


@contextlib.asynccontextmanager
async def moshi_conversation(address, user):
    def log(level, message):
        # It warns of the handshake with its makers' server too.
        if level != "info" and message != "unknown message kind 0" and not hung_up:
            logging.error("the moshi client reported: %s", message)

    def print_token(text):
        user.captions += text

    hung_up = False
    printer = mock.Mock(log=log, print_token=print_token)
    arguments = types.SimpleNamespace(url=f"ws://{address}")
    async with running(_client(user).run(printer, arguments)):
        yield
        # A block of the microphone may still be on its way to the socket that the client closes.
        hung_up = True
