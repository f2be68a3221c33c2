"""This program turns the media file on its standard input into mono 16-bit PCM on its output.

The file is a stranger's, so FFmpeg reads it in a process of its own, with limits. The program is
run by its path and imports nothing of ours, so that it starts quickly.
"""

import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

UNREADABLE, TOO_LONG = 3, 4
"""These are its exit statuses. With `UNREADABLE`, standard error has the cause."""

# Playlists, and all other formats that name files or URLs, are left out. No protocol is allowed.
_OPTIONS = {
    "format_whitelist": "aac,ac3,aiff,amr,asf,au,avi,caf,flac,matroska,mov,mp3,mpeg,mpegts,ogg,"
    "w64,wav",
    "protocol_whitelist": "none",
}
_MAX_MEMORY_BYTES = 1 << 30
_MIN_SPEED = 20  # times real time; the usual codecs are ten times as fast
_START_CPU_S = 10
_NICE = 10
_MIN_GAP_S = 0.2  # timestamps that jump by less are only imprecise


class _UnreadableError(Exception):
    """The file has no audio that can be decoded."""


def main(rate_hz: int, max_s: float) -> int:
    os.nice(_NICE)
    import av

    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_AS, _MAX_MEMORY_BYTES)
    _limit(resource.RLIMIT_CPU, _START_CPU_S + int(max_s / _MIN_SPEED))
    try:
        if _stated_length_s() > max_s:
            return TOO_LONG
        room = 2 * rate_hz * max_s
        with _open() as container:
            for pcm in _as_pcm(container, rate_hz):
                if (room := room - len(pcm)) < 0:
                    return TOO_LONG
                sys.stdout.buffer.write(pcm)
    except _UnreadableError as error:
        sys.stderr.write(str(error))
        return UNREADABLE
    except (av.FFmpegError, OSError, ValueError, MemoryError):
        sys.stderr.write("it is damaged, or not in a format such as wav, mp3, m4a, ogg or webm")
        return UNREADABLE
    return 0


def _limit(kind: int, value: int) -> None:
    with suppress(ValueError, OSError):  # the limit is lower already, or the system has none
        resource.setrlimit(kind, (value, value))


def _open() -> "InputContainer":
    import av

    sys.stdin.buffer.seek(0)
    container = av.open(sys.stdin.buffer, "r", container_options=_OPTIONS, metadata_errors="ignore")
    if not container.streams.audio:
        raise _UnreadableError("it has no audio track")
    return container


def _stated_length_s() -> float:
    """Add up the packets, since a browser's recording has no length in its header."""
    with _open() as container:
        stream = container.streams.audio[0]
        ticks = sum(packet.duration or 0 for packet in container.demux(stream))
        return float(ticks * (stream.time_base or 0))


def _frames(container: "InputContainer") -> Iterator["AudioFrame"]:
    """Skip damaged packets, as a player does, and say how many there were."""
    import av

    stream, decoded, damaged = container.streams.audio[0], 0, 0
    if stream.codec_context is None:
        raise _UnreadableError("its audio is in an unknown codec")
    stream.codec_context.thread_count = 1
    for packet in container.demux(stream):
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            damaged += 1
            continue
        decoded += len(frames)
        yield from frames
    if damaged > decoded:
        raise _UnreadableError("most of its audio is damaged")
    if damaged:
        sys.stderr.write(f"{damaged} damaged packets were skipped")


def _as_pcm(container: "InputContainer", rate_hz: int) -> Iterator[bytes]:
    """A gap in the timestamps becomes silence, so that times are those which a player shows."""
    import av

    def convert(frame: "AudioFrame | None") -> Iterator[bytes]:
        for each in resampler.resample(frame) if resampler else ():
            yield bytes(each.planes[0])[: 2 * each.samples]

    resampler, form = None, None
    at_s = (container.start_time or 0) / av.time_base
    for frame in _frames(container):
        if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
            yield from convert(None)
            resampler = av.AudioResampler("s16", "mono", rate_hz)
        if frame.time is not None and frame.time - at_s > _MIN_GAP_S:
            for left in range(round((frame.time - at_s) * rate_hz), 0, -rate_hz):
                yield bytes(2 * min(left, rate_hz))
            at_s = frame.time
        at_s += frame.samples / frame.sample_rate
        yield from convert(frame)
    yield from convert(None)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), float(sys.argv[2])))
