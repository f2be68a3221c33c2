"""A Talker's stage sends these payloads to its codec's stage."""

from duplex.stage.payloads import Payload, Word


class Primer(Payload, frozen=True):
    """A `Primer` begins the sound afresh, as if it followed these frames, which are not played."""

    codes: list[list[int]]


class Frame(Payload, frozen=True):
    """A `Frame` holds a code of each codebook, and the words that start in its sound.

    One with no codes only carries the words that were left when the speech ended.
    """

    codes: list[int]
    words: list[Word]
    speed: float = 1.0  # the same in all the frames of a job
