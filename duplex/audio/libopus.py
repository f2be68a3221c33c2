"""Opus packets are coded by the libopus that PyAV ships. PyAV's own calls cannot conceal a loss."""

import ctypes
from ctypes import c_char_p, c_int, c_void_p

import av._core

from duplex.audio.opus import RATE_HZ

FRAME_SAMPLES = RATE_HZ // 50
SILENCE = b"\xf8\xff\xfe"
"""This packet is 20 ms of silence."""

_MAX_SAMPLES = RATE_HZ * 120 // 1000
_MAX_PACKET_BYTES = 1000
_VOIP = 2048
_SET_BITRATE, _SET_COMPLEXITY, _SET_FEC, _SET_LOSS_PERCENT = 4002, 4010, 4012, 4014
_OPTIONS = {_SET_BITRATE: 40_000, _SET_COMPLEXITY: 1, _SET_LOSS_PERCENT: 5}

# A symbol is also looked for in the libraries that this module was linked against.
_lib = ctypes.CDLL(av._core.__file__)
try:
    _lib.opus_decoder_init.argtypes = c_void_p, c_int, c_int
except AttributeError:
    raise ImportError("this build of PyAV has no libopus") from None
_lib.opus_decode.argtypes = c_void_p, c_char_p, c_int, c_void_p, c_int, c_int
_lib.opus_encoder_init.argtypes = c_void_p, c_int, c_int, c_int
_lib.opus_encoder_ctl.argtypes = c_void_p, c_int  # the value is a variadic argument
_lib.opus_encode.argtypes = c_void_p, c_char_p, c_int, c_void_p, c_int


class Encoder:
    """An `Encoder` turns a frame of 16-bit PCM into a packet, with a coarse copy of the last."""

    def __init__(self, *, has_fec: bool = True) -> None:
        self._state = ctypes.create_string_buffer(_lib.opus_encoder_get_size(1))
        self._packet = ctypes.create_string_buffer(_MAX_PACKET_BYTES)
        _lib.opus_encoder_init(self._state, RATE_HZ, 1, _VOIP)
        for option, value in (_OPTIONS | {_SET_FEC: has_fec}).items():
            _lib.opus_encoder_ctl(self._state, option, c_int(value))

    def encode(self, pcm: bytes) -> bytes:
        """It takes one or two frames' worth, and lets other threads run meanwhile."""
        assert len(pcm) in (2 * FRAME_SAMPLES, 4 * FRAME_SAMPLES)
        size = _lib.opus_encode(self._state, pcm, len(pcm) // 2, self._packet, _MAX_PACKET_BYTES)
        return ctypes.string_at(self._packet, size) if size > 0 else SILENCE


class Decoder:
    """A `Decoder` turns packets into mono 16-bit PCM."""

    def __init__(self) -> None:
        self._state = ctypes.create_string_buffer(_lib.opus_decoder_get_size(1))
        self._pcm = ctypes.create_string_buffer(2 * _MAX_SAMPLES)
        _lib.opus_decoder_init(self._state, RATE_HZ, 1)

    def decode(self, packet: bytes) -> bytes:
        """A packet that is not Opus gives nothing."""
        return self._run(packet, _MAX_SAMPLES, use_copy=False) if packet else b""

    def conceal(self, samples: int, next_packet: bytes) -> bytes:
        """Make up for lost audio. Its end comes from the next packet's copy, if that has one."""
        concealed = min(_MAX_SAMPLES, samples - samples % (RATE_HZ // 400))
        pcm = self._run(next_packet, concealed, use_copy=True) if concealed else b""
        return pcm.ljust(2 * samples, b"\0")

    def _run(self, packet: bytes, samples: int, *, use_copy: bool) -> bytes:
        count = _lib.opus_decode(self._state, packet, len(packet), self._pcm, samples, use_copy)
        return ctypes.string_at(self._pcm, 2 * max(0, count))
