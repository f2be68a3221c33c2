"""Voice activity detection runs along the input buffer for the whole call."""

import math
from collections import deque

from duplex.pipeline.priority import Urgency
from duplex.session.context import Context, JobHandle
from duplex.session.events import Rejected
from duplex.session.listening.input_buffer import InputBuffer
from duplex.stage.payloads import LISTEN_RATE_HZ, Activity, Audio, Payload

# A client that sends faster than real time queues in its own buffer, not in the shared ring.
_MAX_IN_FLIGHT = LISTEN_RATE_HZ
# A detector may sit on this much while it waits for a whole frame.
_MAX_FRAME_SAMPLES = LISTEN_RATE_HZ // 4
_RETRY_S = 0.25
FAILURES_TO_REPORT = 3


def retry_after_s(failures: int) -> float:
    return _RETRY_S * (1 << min(failures - 1, 5))


class VadJob(JobHandle):
    """The `VadJob` feeds the detector, and resumes where it stopped if its stage fails."""

    def __init__(self, context: Context, buffer: InputBuffer) -> None:
        super().__init__(context)
        self.frames: deque[tuple[int, float]] = deque()
        """Where each frame ends and its probability of speech, in order, with none left out."""
        self.retry_at = math.inf
        self._buffer = buffer
        self._heard = 0
        self._fed = 0
        self._frame_samples = 1
        self._failures = 0

    def keep_up(self) -> None:
        """Send the detector what it has not had yet."""
        if self.outcome is not None:
            self._recover()
        if self._context.now < self.retry_at < math.inf:
            return
        self.retry_at = math.inf
        heard, size = self._heard, self._frame_samples
        end = min(self._buffer.end, heard + _MAX_IN_FLIGHT)
        # Audio that completes no frame of the detector's is not worth a message.
        if (end - heard) // size > (self._fed - heard) // size:
            audio = Audio(self._buffer.read(self._fed, end))
            samples, self._fed = range(self._fed, end), end
            if self._job is None:
                self._start(audio, Urgency(self._context.now), samples=samples, more_follows=True)
            else:
                self._feed(audio)
        self._expect_output(self._fed - self._heard > _MAX_FRAME_SAMPLES)

    def missing_samples(self, since: int, span: int) -> int:
        """Return how much more input it takes to fill the frames for `span` samples after `since`.

        While frames are with the detector, it is taken that they will move `since` to their end.
        """
        size = self._frame_samples
        if self._job is None or size == 1:
            return 0
        fed = self._fed - (self._fed - self._heard) % size
        end = span + (fed if fed > self._heard else since)
        return fed + max(size, end - fed + (fed - end) % size) - self._buffer.end

    def skip_to(self, position: int) -> None:
        """Begin afresh at `position`, with nothing that came before in the detector's memory."""
        self.stop()
        self.frames.clear()
        self._heard = self._fed = position
        self.retry_at = math.inf

    def _on_output(self, payload: Payload) -> None:
        assert isinstance(payload, Activity)
        self._failures, self._frame_samples = 0, payload.frame_samples
        for probability in payload.probabilities:
            self._heard += payload.frame_samples
            self.frames.append((self._heard, probability))

    def _recover(self) -> None:
        """The audio is still in the buffer, so a new job takes it up where this one stopped."""
        self._failures += 1
        if self._failures == FAILURES_TO_REPORT:
            self._context.emit(
                Rejected("server_error", f"speech is not being detected: {self.error}")
            )
        self.retry_at = self._context.now + retry_after_s(self._failures)
        self._fed, self.outcome = self._heard, None
