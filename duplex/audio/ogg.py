"""Moshi's clients send and expect one continuous mono Ogg/Opus stream."""

import struct
import zlib
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import sphn

from duplex.audio.formats import Samples
from duplex.audio.opus import CLOCK_HZ, RATE_HZ

if TYPE_CHECKING:
    from duplex.audio.libopus import Encoder

_PACKET_SAMPLES = 960
_MAGIC = b"OggS\0"
_HEADER_BYTES = 27  # the flags are its sixth byte, and the number of segments its last
_FIRST_PAGE, _LAST_PAGE = 2, 4
_FULL_SEGMENT = 255  # any shorter one ends its packet
_MAX_PACKET_BYTES = 254 * _FULL_SEGMENT
# RFC 7845, section 5. Players skip the first 80 ms, as they do in the streams of Moshi's server.
_HEAD = struct.pack("<8sBBHIhB", b"OpusHead", 1, 1, 3840, CLOCK_HZ, 0, 0)
_TAGS = struct.pack("<8sI6sI", b"OpusTags", 6, b"duplex", 0)
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class OpusError(Exception):
    """The stream is broken, and nothing after this point can be read."""


class OpusWriter:
    """An `OpusWriter` encodes audio as Ogg pages. sphn's own writer would hold the GIL."""

    def __init__(self) -> None:
        self._held = b""
        self._pages = 0

    def write(self, pcm: bytes) -> bytes:
        """The pages of every 40 ms that is now complete. The headers come with the first."""
        pcm, size = self._held + pcm, 2 * _PACKET_SAMPLES
        whole = len(pcm) - len(pcm) % size
        self._held = pcm[whole:]
        packets = [_HEAD, _TAGS] if whole and not self._pages else []
        packets += [self._encoder.encode(pcm[at : at + size]) for at in range(0, whole, size)]
        return b"".join(map(self._page, packets))

    @cached_property
    def _encoder(self) -> "Encoder":
        from duplex.audio.libopus import Encoder  # late, since PyAV takes 0.1 s and 24 MB

        return Encoder(has_fec=False)

    def _page(self, packet: bytes) -> bytes:
        number, self._pages = self._pages, self._pages + 1
        position = max(0, number - 1) * _PACKET_SAMPLES * CLOCK_HZ // RATE_HZ
        head = _MAGIC + struct.pack("<BQII", 0 if number else _FIRST_PAGE, position, 1, number)
        rest = _segment_table(packet) + packet
        return head + _checksum(head + bytes(4) + rest) + rest


class OpusReader:
    """An `OpusReader` takes the pages apart itself, and has sphn decode one packet at a time.

    Given the stream as it comes, sphn would keep a packet that never ends, and decode in one call
    all that it is given, though two bytes can stand for 120 ms.
    """

    def __init__(self) -> None:
        self._decoder = sphn.OpusStreamReader(RATE_HZ)
        self._unread = bytearray()
        self._packet = bytearray()

    def read(self, data: bytes) -> Iterator[Samples]:
        """The audio of each packet that `data` completes. Raises `OpusError`."""
        self._unread += data
        while page := self._next_page():
            flags, sizes, body = page
            if flags & _FIRST_PAGE:
                _check_head(body)
            if flags & _LAST_PAGE and sizes == b"\0" and not self._packet:
                continue
            for packet in self._packets(sizes, body):
                if not packet.startswith((b"OpusHead", b"OpusTags")):
                    yield self._decode(packet)

    def _next_page(self) -> tuple[int, bytes, bytes] | None:
        """Return the next whole page's flags, the sizes of its segments, and their bytes."""
        unread = self._unread
        if not _MAGIC.startswith(unread[: len(_MAGIC)]):
            raise OpusError('the audio is not an Ogg stream: a page must begin with "OggS"')
        if len(unread) < _HEADER_BYTES:
            return None
        body_at = _HEADER_BYTES + unread[_HEADER_BYTES - 1]
        sizes = bytes(unread[_HEADER_BYTES:body_at])
        if len(unread) < (end := body_at + sum(sizes)):
            return None
        page = unread[len(_MAGIC)], sizes, bytes(unread[body_at:end])
        del unread[:end]
        return page

    def _packets(self, sizes: bytes, body: bytes) -> Iterator[bytes]:
        at = 0
        for size in sizes:
            self._packet += body[at : at + size]
            at += size
            if len(self._packet) > _MAX_PACKET_BYTES:
                raise OpusError(f"an Opus packet may have {_MAX_PACKET_BYTES} bytes")
            if size < _FULL_SEGMENT:
                packet, self._packet = bytes(self._packet), bytearray()
                yield packet

    def _decode(self, packet: bytes) -> Samples:
        if not packet:
            raise OpusError("an Opus packet is empty")
        try:  # sphn reads no other field of a page, not even its checksum
            samples = self._decoder.append_bytes(
                _MAGIC.ljust(_HEADER_BYTES - 1, b"\0") + _segment_table(packet) + packet
            )
        except ValueError as error:
            raise OpusError(f"a packet cannot be decoded as Opus: {error}") from None
        return np.asarray(samples, np.float32)


def _segment_table(packet: bytes) -> bytes:
    full, rest = divmod(len(packet), _FULL_SEGMENT)
    return bytes([full + 1, *[_FULL_SEGMENT] * full, rest])


def _checksum(page: bytes) -> bytes:
    """Ogg's CRC is zlib's with the bits in the opposite order, and none of them inverted."""
    mirrored = zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return mirrored.to_bytes(4).translate(_MIRRORED)


def _check_head(packet: bytes) -> None:
    if not packet.startswith(b"OpusHead"):
        raise OpusError("the Ogg stream holds something other than Opus")
    if packet[9:10] not in (b"\1", b"\2"):
        raise OpusError("the Opus stream must have one or two channels")
