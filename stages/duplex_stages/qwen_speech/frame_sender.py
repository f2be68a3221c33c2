"""A Talker gives no word times, so each frame leaves with the words that should start in it."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import structlog

from duplex.stage.contract import Job, StageError
from duplex_stages.qwen_speech.payloads import Frame
from duplex_stages.word_times import USUAL_LETTERS_PER_S, Pronounced, Timing

if TYPE_CHECKING:
    from duplex_stages.qwen_speech.frame_loop import TalkerRow


class FrameSender:
    """A `FrameSender` hands one utterance on to the codec."""

    def __init__(self, rate_hz: int, frame_samples: int, speed: float = 1.0) -> None:
        self._timing = Timing([], rate_hz / USUAL_LETTERS_PER_S)
        self._frame_samples, self._speed = frame_samples, speed

    def add(self, words: Iterable[Pronounced], row: "TalkerRow") -> None:
        """Take the words of the text that the row has just been fed."""
        self._timing.add(words, not_before=row.frames * self._frame_samples)

    def send(self, job: Job[Any], row: "TalkerRow", codes: list[int] | None, tokens: int) -> None:
        """Send the frame that the row has drawn, if any, and at its end the words that are left.

        Raises `StageError` if it drew nonsense. `tokens` is the length of its text, for the log.
        """
        end = row.frames * self._frame_samples
        if codes:
            start = end - self._frame_samples
            words = self._timing.words_in(start, end, sys.maxsize, complete=False)
            job.emit(Frame(codes, words, self._speed))
        if row.ending == "not finite":
            raise StageError("the Talker's logits are not finite: is its dtype too narrow?")
        if row.ending and (words := self._timing.words_in(end, end, end, complete=True)):
            job.emit(Frame([], words, self._speed))
        if row.ending == "length":
            structlog.get_logger(session=job.session).warning(
                "the Talker did not stop, and was cut off", tokens=tokens, frames=row.frames
            )
