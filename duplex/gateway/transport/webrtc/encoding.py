"""A reply is at hand before it is played, so it is encoded ahead and off the event loop.

To hand one frame to a thread costs about as much as to encode it, so many go at once. The thread
does not wake the loop: a packet is collected when its time has come.
"""

from collections import deque
from concurrent.futures import Future

from duplex.audio.libopus import FRAME_SAMPLES, SILENCE, Encoder
from duplex.audio.opus import ENCODING_THREAD, MAX_ENCODING_S

_FRAME_BYTES = 2 * FRAME_SAMPLES
_MIN_AHEAD_FRAMES = 2  # the thread has this long for the next batch
_MAX_BATCH_FRAMES = 16


class AheadEncoder:
    """An `AheadEncoder` gives one packet for each frame of a track.

    Only a frame that was not foreseen, such as a reply's first, is encoded on the caller's thread.
    """

    def __init__(self) -> None:
        self._encoder: Encoder | None = None
        # Each frame that the thread was given, with its batch's packets and its place in them.
        self._ahead: deque[tuple[bytes, Future[list[bytes]], int]] = deque()

    def encode(self, pcm: bytes | None) -> bytes:
        """Return the packet of a frame, or of silence for None."""
        if self._ahead:
            foreseen, packets, index = self._ahead.popleft()
            if pcm == foreseen:
                return packets.result(MAX_ENCODING_S)[index]
            # The reply was paused or cut, and the encoder has gone on past that point.
            self._ahead.clear()
            self._encoder = None
        if pcm:
            self._encoder = self._encoder or Encoder()
            return self._encoder.encode(pcm)
        encoder, self._encoder = self._encoder, None  # it still holds the last few milliseconds
        return encoder.encode(bytes(_FRAME_BYTES)) if encoder else SILENCE

    def foresee(self, upcoming: bytes | bytearray) -> None:
        """This audio is likely to follow the frame that was encoded last."""
        if not self._encoder or len(self._ahead) > _MIN_AHEAD_FRAMES:
            return
        count = min(len(upcoming) // _FRAME_BYTES, len(self._ahead) + _MAX_BATCH_FRAMES)
        starts = range(len(self._ahead) * _FRAME_BYTES, count * _FRAME_BYTES, _FRAME_BYTES)
        if frames := [bytes(upcoming[at : at + _FRAME_BYTES]) for at in starts]:
            packets = ENCODING_THREAD.submit(list, map(self._encoder.encode, frames))
            self._ahead.extend((frame, packets, index) for index, frame in enumerate(frames))
