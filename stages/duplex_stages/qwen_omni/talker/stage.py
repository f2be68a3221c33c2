"""The `qwen3-omni-talker` stage turns the tokens of a reply into frames of codes, as they come."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from duplex.stage.checking import Sample
from duplex.stage.contract import Job, failing_alone
from duplex.stage.payloads import Sampling
from duplex_stages.qwen_omni.code2wav import FRAME_SAMPLES, RATE_HZ
from duplex_stages.qwen_omni.config import TalkerConfig
from duplex_stages.qwen_omni.payloads import (
    MARK_ROWS,
    Embeddings,
    TalkerPrompt,
    TalkerText,
    TalkerTextEnd,
)
from duplex_stages.qwen_speech.frame_sender import FrameSender
from duplex_stages.qwen_speech.payloads import Frame
from duplex_stages.sleep.stage import SleepingStage
from duplex_stages.threads import use_torch_threads

if TYPE_CHECKING:
    from duplex_stages.qwen_omni.talker.model import Speaking

# Chinese and Japanese are written without spaces, so there each character is a word.
_WORD = re.compile(r"\s*(?:[\u2e80-\u9fff]|[^\s\u2e80-\u9fff]+)|\s+")


class _Word(NamedTuple):
    """A `_Word` is said as it is written, since the Talker reads the Thinker's own tokens."""

    written: str
    spoken: str


@dataclass
class TalkerReply:
    """A `TalkerReply` is one job. It waits until the frame loop has a row for it."""

    prompt: TalkerPrompt
    sender: FrameSender
    speaking: "Speaking | None" = None
    tokens: int = 0
    last_word: str = ""  # the next text may add to it
    has_all_text: bool = False


class TalkerStage(SleepingStage[TalkerReply]):
    """A `TalkerStage` draws one frame in each step for every reply that has text to say."""

    Config = TalkerConfig
    takes = (TalkerPrompt, TalkerText, TalkerTextEnd)
    gives = (Frame,)

    @classmethod
    def pull(cls, config: TalkerConfig) -> Sequence[Path]:
        from duplex_stages.qwen_omni.checkpoint import OmniPart

        return OmniPart(config, "talker").paths

    @classmethod
    def sample(cls, config: TalkerConfig, row: int) -> Sample | None:
        """Random weights stop soon after their text, so six seconds take a token for each frame."""
        if not config.has_random_weights():
            return None
        from duplex_stages.qwen_omni import dummy

        width = dummy.config(config.random_size)["talker_config"]["thinker_hidden_size"]
        heard, text = np.random.default_rng(row).standard_normal((2, 72, width), np.float32)
        rows, is_media = Embeddings("float32", width, heard.tobytes()), [True] * (72 - MARK_ROWS)
        prompt = TalkerPrompt("ethan", Sampling(audio_temperature=0), rows, is_media, [])
        return Sample([prompt, TalkerText("", Embeddings("float32", width, text.tobytes()))], 10)

    def __init__(self, config: TalkerConfig) -> None:
        from duplex_stages.qwen_omni.talker.model import OmniTalker

        use_torch_threads(config)
        self._config, self.talker = config, OmniTalker(config)

    def open(self, job: Job[TalkerReply]) -> TalkerReply:
        prompt = job.inbox.popleft()
        return TalkerReply(prompt, FrameSender(RATE_HZ, FRAME_SAMPLES, prompt.speed))

    def is_ready(self, job: Job[TalkerReply]) -> bool:
        if not (speaking := job.state.speaking):
            return self.talker.loop.has_room
        return speaking.row.is_ready or bool(job.inbox) or job.input_ended

    def step(self, jobs: Sequence[Job[TalkerReply]]) -> None:
        use_torch_threads(self._config, alone=self.alone)
        rows = {}
        for job in jobs:
            with failing_alone(job):
                if (speaking := self._feed(job)) and speaking.row.is_ready:
                    rows[speaking.row] = job
                else:
                    self._finish_if_over(job)
        frames = self.talker.step([*rows]) if rows else {}
        for row, job in rows.items():
            with failing_alone(job):
                job.state.sender.send(job, row, frames.get(row), job.state.tokens)
                self._finish_if_over(job)

    def close(self, job: Job[TalkerReply]) -> None:
        if speaking := job.state.speaking:
            self.talker.leave(job.session, speaking, aside=job.state.prompt.aside)
        del job.state  # the runtime keeps a finished job until its session retires it

    def leave(self, session: int) -> None:
        self.talker.prefix_cache.forget(session)

    def _finish_if_over(self, job: Job[TalkerReply]) -> None:
        """The job outlasts the Thinker's, whose tool call may still be on its way."""
        if job.input_ended and (speaking := job.state.speaking) and speaking.row.ending:
            job.finish("length" if speaking.row.ending == "length" else None)

    def _feed(self, job: Job[TalkerReply]) -> "Speaking | None":
        """Give the job a row if there is one, and give its row the text that has come."""
        reply = job.state
        if not reply.speaking and self.talker.loop.has_room:
            reply.speaking = self.talker.join(job.session, reply.prompt, job.seed)
        if not (speaking := reply.speaking) or reply.has_all_text:
            return speaking
        row, pieces = speaking.row, [each for each in job.inbox if isinstance(each, TalkerText)]
        is_last = job.input_ended or len(pieces) < len(job.inbox)
        job.inbox.clear()
        if pieces:
            row.feed(text := self.talker.text_rows([piece.rows for piece in pieces]))
            reply.tokens += len(text)
            row.max_frames = self._config.budget.frames_for(reply.tokens)
        words = _WORD.findall(reply.last_word + "".join(piece.text for piece in pieces))
        if is_last:
            row.feed(speaking.eos[None])
            row.end_text(speaking.pad)
            reply.has_all_text = True
        elif words:
            reply.last_word = words.pop()
        reply.sender.add([_Word(word, word) for word in words], row)
        return speaking
