"""The `qwen3-omni-thinker` stage answers prompts, and passes given text on to be spoken."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from duplex.audio.formats import to_pcm16
from duplex.stage.checking import Sample
from duplex.stage.contract import InputError, Job
from duplex.stage.payloads import (
    LISTEN_RATE_HZ,
    AudioPart,
    ImagePart,
    Message,
    Payload,
    Prompt,
    Sampling,
    Say,
    Text,
    ToolCall,
    Usage,
    Voice,
)
from duplex_stages.qwen_omni.config import ThinkerConfig
from duplex_stages.qwen_omni.payloads import TalkerPrompt, TalkerText, TalkerTextEnd
from duplex_stages.qwen_omni.thinker.media import count_tokens
from duplex_stages.sleep.stage import SleepingStage

if TYPE_CHECKING:
    from duplex_stages.llm.local.draft import Draft
    from duplex_stages.qwen_omni.thinker.speech import SpokenTokens

_MAX_TURN_TOKENS = 1536  # half a minute of speech and a picture come to less


@dataclass
class ThinkerReply:
    """A `ThinkerReply` is a draft, and how much of it the Talker has been given."""

    draft: "Draft"
    spoken: "SpokenTokens"
    has_spoken: bool = False
    is_calling: bool = False


ThinkerJob = Job[ThinkerReply | None]  # a given text has no state


class ThinkerStage(SleepingStage[ThinkerReply | None]):
    """A `ThinkerStage` starts no speech for a reply that is only a tool call."""

    Config = ThinkerConfig
    takes = (Prompt, Say)
    gives = (TalkerPrompt, TalkerText, TalkerTextEnd, Text, ToolCall, Usage)
    hears = sees = True

    @classmethod
    def pull(cls, config: ThinkerConfig) -> Sequence[Path]:
        from duplex_stages.qwen_omni.checkpoint import OmniPart
        from duplex_stages.qwen_omni.thinker.model import read_chat

        read_chat(config, part := OmniPart(config, "thinker"))
        return part.paths

    @classmethod
    def sample(cls, config: ThinkerConfig, row: int) -> Sample:
        """Four seconds of the caller, and a reply that would take about six to say."""
        sound = np.random.default_rng(row).normal(0, 0.1, 4 * LISTEN_RATE_HZ).astype(np.float32)
        turn = Message.of("user", [AudioPart.of(to_pcm16(sound))])
        greedy = Sampling(text_temperature=0, audio_temperature=0)
        return Sample([Prompt([turn], Voice(), max_tokens=20, sampling=greedy)], call_s=10)

    @classmethod
    def comparable(cls, payload: Payload) -> object:
        if isinstance(payload, TalkerPrompt):
            return payload.rows.tensor().float().numpy()
        return payload.text if isinstance(payload, TalkerText) else payload

    def __init__(self, config: ThinkerConfig) -> None:
        from duplex_stages.qwen_omni.thinker.model import Thinker

        self.thinker = Thinker(config)

    async def warm(self, opening: Prompt) -> None:
        self.thinker.writer.keep_ready(opening)

    def open(self, job: ThinkerJob) -> ThinkerReply | None:
        from duplex_stages.qwen_omni.thinker.speech import SpokenTokens

        if isinstance(job.inbox[0], Say):
            self.thinker.given_tokens(job.inbox[0].text)  # a refusal here blames the request
            return None
        draft = self.thinker.begin(job.session, job.inbox.popleft(), job.seed)
        spoken = SpokenTokens(self.thinker.chat, draft.spell)
        draft.spell = spoken.spell
        _report(job, draft, draft.take_outbox())  # the session learns at once that the prompt fits
        return ThinkerReply(draft, spoken)

    def is_ready(self, job: ThinkerJob) -> bool:
        return job.state is not None or job.input_ended

    def is_bulk(self, job: ThinkerJob) -> bool:
        return job.state is not None and job.state.draft.is_bulk(_MAX_TURN_TOKENS)

    def step(self, jobs: Sequence[ThinkerJob]) -> None:
        self.thinker.engine.use_threads(alone=self.alone)
        replies = [(job, job.state) for job in jobs if job.state]
        for job in jobs:
            if not job.state:
                self._pass_on(job)
        written = self.thinker.writer.step([reply.draft for _, reply in replies])
        for (job, reply), given in zip(replies, written, strict=True):
            if reply.draft.error:
                job.fail(reply.draft.error)
                continue
            self._speak(job, reply, "".join(each.text for each in given if isinstance(each, Say)))
            _report(job, reply.draft, given)
            if reply.draft.ended:
                job.finish(reply.draft.ended)

    def close(self, job: ThinkerJob) -> None:
        if job.state:
            self.thinker.writer.release(job.session, job.state.draft)

    def leave(self, session: int) -> None:
        self.thinker.writer.forget(session)

    def _speak(self, job: ThinkerJob, reply: ThinkerReply, said: str) -> None:
        draft = reply.draft
        text, tokens = reply.spoken.take(said, is_last=bool(draft.ended or draft.guide))
        if tokens and draft.prompt.voice:
            if not reply.has_spoken:
                job.emit(self.thinker.talker_prompt(draft.prompt.voice, draft))
                reply.has_spoken = True
            job.emit(self.thinker.talker_text(text, tokens))
        if draft.guide and reply.has_spoken and not reply.is_calling:
            job.emit(TalkerTextEnd())
            reply.is_calling = True

    def _pass_on(self, job: ThinkerJob) -> None:
        text, voice = "".join(say.text for say in job.inbox), job.inbox[0].voice
        job.inbox.clear()
        try:
            tokens = self.thinker.given_tokens(text)
        except InputError as error:  # its pieces are too long together
            job.fail(str(error))
            return
        if text.strip():
            job.emit(self.thinker.talker_prompt(voice, None))
            job.emit(self.thinker.talker_text(text, tokens))
        job.finish()


def _report(job: ThinkerJob, draft: "Draft", given: Sequence[Payload]) -> None:
    """Send the session all that a draft has given, except its speech."""
    for payload in given:
        if isinstance(payload, Usage):
            audio, image = (count_tokens(draft.tokens, kind) for kind in (AudioPart, ImagePart))
            job.emit(replace(payload, audio_tokens=audio, image_tokens=image))
        elif not isinstance(payload, Say):
            job.emit(payload)
