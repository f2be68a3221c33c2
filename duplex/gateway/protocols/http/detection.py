"""Each block of a file is given a probability of speech for each of its frames."""

import numpy as np

from duplex.audio.formats import from_pcm16, is_louder, to_pcm16
from duplex.gateway.protocols.http.jobs import Jobs
from duplex.gateway.protocols.http.segmenter import FRAME
from duplex.pipeline.priority import Priority
from duplex.session.events import RefusedError
from duplex.stage.payloads import Activity, Audio

_CONTEXT_BYTES = 2 * 16 * FRAME  # half a second, before the block and after it
_PEAK, _MAX_GAIN = 0.5, 30
_AUDIBLE_DBFS = -55


async def by_detector(jobs: Jobs, before: bytes, block: bytes) -> list[float]:
    """Each block is turned up and heard afresh, or a quiet speaker after a loud one is missed."""
    before = before[-_CONTEXT_BYTES:]
    samples = from_pcm16(before + block)
    samples *= max(1, _PEAK / float(np.abs(samples).max(initial=_PEAK / _MAX_GAIN)))
    audio = Audio(to_pcm16(samples) + bytes(_CONTEXT_BYTES))
    probabilities, frame = list[float](), 1
    # Bulk work waits for a gap of 50 ms, and a detector that hears callers never has one.
    with jobs.start(audio, Priority.IDLE) as job:
        while len(probabilities) * frame < len(samples):
            if not isinstance(activity := await job.next(), Activity):
                raise RefusedError("server_error", "the voice detector stopped before the end")
            probabilities += activity.probabilities
            frame = activity.frame_samples
    return [probabilities[at // frame] for at in range(len(before) // 2, len(samples), FRAME)]


def by_loudness(block: bytes) -> list[float]:
    """This is for a pipeline with no detector."""
    frames = (block[at : at + 2 * FRAME] for at in range(0, len(block), 2 * FRAME))
    return [float(is_louder(frame, _AUDIBLE_DBFS)) for frame in frames]
