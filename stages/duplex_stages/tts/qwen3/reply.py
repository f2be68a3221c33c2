"""A reply takes its passages through the Talker one after another, and hands on their frames."""

import math
from typing import Any

from duplex.stage.contract import InputError, Job
from duplex_stages.qwen_speech.frame_loop import TalkerRow
from duplex_stages.qwen_speech.frame_sender import FrameSender
from duplex_stages.qwen_speech.payloads import Primer
from duplex_stages.tts.qwen3.config import Qwen3TalkerConfig
from duplex_stages.tts.qwen3.model import Opening, Qwen3Tts
from duplex_stages.tts.qwen3.script import Script
from duplex_stages.tts.spoken.pronouncer import Pronouncer

_ROOMY_FRAMES_PER_TOKEN = 7  # the context has this many for each token of a passage
_MIN_PASSAGE_TOKENS = 24
_PATIENCE_S = 0.2


class Reply:
    """A `Reply` has a row of the frame loop while one of its passages is being spoken."""

    def __init__(
        self,
        model: Qwen3Tts,
        config: Qwen3TalkerConfig,
        opening: Opening,
        pronouncer: Pronouncer,
        seed: int,
        speed: float,
    ) -> None:
        """Raises `InputError` if the voice leaves too little of the context to speak in."""
        max_tokens = (config.context_tokens - opening.positions) // _ROOMY_FRAMES_PER_TOKEN
        if max_tokens < _MIN_PASSAGE_TOKENS:
            raise InputError(
                f"the voice takes {opening.positions} of the Talker's {config.context_tokens} "
                "positions: shorten its clip or instructions, or raise context_tokens"
            )
        usual_tokens = max_tokens * 3 // 4
        if config.task != "VoiceDesign":
            usual_tokens = min(usual_tokens, config.passage_tokens)
        self.script = Script(pronouncer, model.encode, usual_tokens, max_tokens)
        self.row: TalkerRow | None = None
        self.was_cut_off = False
        self.pause_at = math.inf
        self._model, self._config, self._opening, self._seed = model, config, opening, seed
        self._speed = speed
        self._passages = 0  # how many have been begun
        self._is_fed = False
        self._sender = self._new_sender()

    @property
    def can_begin(self) -> bool:
        if self.row or not (passages := self.script.passages):
            return False
        return passages[0].is_whole or self._config.text_feed == "streamed"

    @property
    def can_speak(self) -> bool:
        if not self.row:
            return False
        passage = self.script.passages[0]
        return self.row.is_ready or bool(passage.tokens) or passage.is_whole

    def mind_stall(self, now: float) -> None:
        """End the passage if its text stalls after a sentence, as while a tool call is written.

        Speech lags far behind the text that has been read, so it would break off in a word.
        """
        is_stalled = not (self.can_begin or self.can_speak or self.script.can_read)
        # A designed voice would be another in the next passage.
        if not (is_stalled and self.script.can_pause) or self._config.task == "VoiceDesign":
            self.pause_at = math.inf
        elif now >= self.pause_at:
            self.script.pause()
        else:
            self.pause_at = min(self.pause_at, now + _PATIENCE_S)

    def begin(self, job: Job[Any]) -> None:
        passage, seed = self.script.passages[0], f"{self._seed} {self._passages}"
        self._is_fed = self._config.text_feed == "whole"
        self.row = self._model.begin(self._opening, seed, passage.tokens if self._is_fed else None)
        if self._opening.frames or self._passages:
            job.emit(Primer(self._opening.frames))
        self._passages += 1
        self._sender = self._new_sender()

    def feed(self) -> None:
        """Give the row whatever has been read of its passage."""
        if not self.row:
            return
        passage = self.script.passages[0]
        if not self._is_fed:
            self._model.feed(self.row, passage.tokens, is_last=passage.is_whole)
        self._sender.add(passage.words, self.row)
        self._is_fed, passage.tokens, passage.words = passage.is_whole, [], []
        if passage.is_whole:  # until then there is only one frame for each token
            self.row.max_frames = self._config.budget.frames_for(passage.size)

    def hand_on(self, job: Job[Any], codes: list[int] | None) -> None:
        """Send the frame that the row has drawn, if any. Raises `StageError`."""
        row = self.row
        assert row
        self._sender.send(job, row, codes, self.script.passages[0].size)
        if row.ending:
            self.script.passages.popleft()
            self.was_cut_off |= row.ending == "length"
            self.leave()

    def leave(self) -> None:
        if self.row:
            self._model.loop.leave(self.row)
        self.row = None

    def _new_sender(self) -> FrameSender:
        codec = self._model.codec
        return FrameSender(
            codec.output_sample_rate, codec.decoder_config.frame_samples, self._speed
        )
