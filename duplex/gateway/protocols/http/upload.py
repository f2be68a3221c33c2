"""An uploaded file is decoded a few seconds at a time, only as fast as it is transcribed."""

import asyncio
import sys
import wave
from asyncio.subprocess import PIPE
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import BinaryIO

import structlog

from duplex.audio import decoder
from duplex.config.schema import HttpConfig
from duplex.gateway.protocols.http.segmenter import FRAME
from duplex.session.events import RefusedError
from duplex.stage.payloads import LISTEN_RATE_HZ

_BLOCK_SAMPLES = 125 * FRAME  # 4 s


def decode(file: BinaryIO, limits: HttpConfig) -> AsyncGenerator[bytes]:
    """Yield the file's audio in the pipeline's format. Raises `RefusedError`."""
    # Voice agents send each turn in that very format, and need not wait for a process to start.
    with suppress(wave.Error, EOFError, RuntimeError):
        if file.read(16)[8:] == b"WAVEfmt " and file.read(24)[20:] == b"data":
            file.seek(0)
            reader = wave.Wave_read(file)
            is_short = 0 < reader.getnframes() <= limits.max_audio_s * LISTEN_RATE_HZ
            if is_short and reader.getparams()[:3] == (1, 2, LISTEN_RATE_HZ):
                return _read_plain(reader)
    return _run_decoder(file, limits)


async def _read_plain(reader: wave.Wave_read) -> AsyncGenerator[bytes]:
    while pcm := await asyncio.to_thread(reader.readframes, _BLOCK_SAMPLES):
        yield pcm[: len(pcm) // 2 * 2]


async def _run_decoder(file: BinaryIO, limits: HttpConfig) -> AsyncGenerator[bytes]:
    descriptor = await asyncio.to_thread(file.fileno)  # which writes a small upload to disk
    await asyncio.to_thread(file.flush)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", decoder.__file__, str(LISTEN_RATE_HZ), str(limits.max_audio_s)),
        stdin=descriptor,
        stdout=PIPE,
        stderr=PIPE,
        start_new_session=True,  # so that Ctrl-C reaches only the server
    )
    assert process.stdout is not None
    try:
        while True:
            async with asyncio.timeout(limits.stall_timeout_s):
                try:
                    pcm = await process.stdout.readexactly(2 * _BLOCK_SAMPLES)
                except asyncio.IncompleteReadError as end:
                    _, said = await process.communicate()
                    _check_exit(process.returncode, said.decode(errors="replace")[-300:], limits)
                    pcm = end.partial
            yield pcm
            if len(pcm) < 2 * _BLOCK_SAMPLES:
                return
    except TimeoutError:
        cause = f"the decoder gave nothing for {limits.stall_timeout_s:g} s"
        raise RefusedError("server_error", cause) from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
        await process.communicate()  # its pipes close only once they have been read


def _check_exit(status: int | None, said: str, limits: HttpConfig) -> None:
    if status == decoder.TOO_LONG:
        cause = f"file may last {limits.max_audio_s:g} s (http.max_audio_s)"
        raise RefusedError("audio_too_long", cause)
    if status == decoder.UNREADABLE:
        raise RefusedError("invalid_audio", f"file cannot be decoded: {said}")
    if status or said:
        structlog.get_logger().warning("trouble in decoding a file", status=status, cause=said)
    if status:
        raise RefusedError("invalid_audio", "file cannot be decoded: the decoder failed on it")
