"""The `qwen3-tts-talker` stage turns a reply's text into frames of codes, as it is written."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from duplex.stage.contract import Job, failing_alone
from duplex.stage.payloads import Say, Voice
from duplex_stages.qwen_speech.payloads import Frame, Primer
from duplex_stages.sleep.stage import SleepingStage
from duplex_stages.threads import use_torch_threads
from duplex_stages.tts.qwen3.config import Qwen3TalkerConfig
from duplex_stages.tts.spoken.pronouncer import Pronouncer
from duplex_stages.voice_cache import ClonedVoice

if TYPE_CHECKING:
    from duplex_stages.tts.qwen3.cloning import Clone
    from duplex_stages.tts.qwen3.reply import Reply

_CLONE_POLL_S = 0.01
_MAX_PRONOUNCERS = 32


@dataclass(eq=False)
class Request:
    """A `Request` is one job. It has a reply as soon as its voice is ready."""

    voice: Voice
    cloned: "ClonedVoice[Clone] | None"
    reply: "Reply | None" = None


class Qwen3TalkerStage(SleepingStage[Request]):
    """A `Qwen3TalkerStage` draws one frame in each step for every reply that has text to say."""

    Config = Qwen3TalkerConfig
    takes = (Say,)
    gives = (Primer, Frame)
    clones = True

    @classmethod
    def pull(cls, config: Qwen3TalkerConfig) -> Sequence[Path]:
        from duplex_stages.tts.qwen3.checkpoint import TalkerCheckpoint

        checkpoint = TalkerCheckpoint(config)
        if config.task == "Base":
            checkpoint.codec.weights(without="decoder.")
        both = checkpoint.files, checkpoint.codec.files
        return [*{path: None for files in both if files for path in files.used}]

    def __init__(self, config: Qwen3TalkerConfig) -> None:
        from duplex_stages.tts.qwen3.model import Qwen3Tts
        from duplex_stages.tts.qwen3.voices import Voices

        use_torch_threads(config)
        self._config, self.model = config, Qwen3Tts(config)
        self._voices = Voices(self.model, config)
        self._pronouncer = lru_cache(_MAX_PRONOUNCERS)(partial(Pronouncer, "auto", config.lexicon))
        self._cloning: set[Request] = set()
        self._replies: set[Reply] = set()
        # A job keeps its place between passages. Otherwise it could wait here while it held a row
        # of the codec, for which the jobs that had taken the places were waiting.
        self._speaking: set[Request] = set()
        for name in config.named_voices:  # so that one which cannot speak stops the start
            self._reply(Request(Voice(name), None), seed=0)

    def open(self, job: Job[Request]) -> Request:
        voice: Voice = job.inbox[0].voice
        request = Request(voice, self._voices.take(voice))
        if request.cloned:
            self._cloning.add(request)
        return request

    def is_ready(self, job: Job[Request]) -> bool:
        request = job.state
        if not (reply := request.reply):
            if request.cloned and not request.cloned.features.done():
                return False
            self._cloning.discard(request)
            return True
        _take_text(job, reply)
        reply.mind_stall(time.monotonic())
        if reply.can_begin and self._has_place(request):
            return True
        return reply.script.can_read or reply.can_speak or reply.script.is_spoken

    def wake_at(self) -> float:
        now = time.monotonic()
        pauses = (reply.pause_at for reply in self._replies if reply.pause_at > now)
        return now + _CLONE_POLL_S if self._cloning else min(pauses, default=math.inf)

    def step(self, jobs: Sequence[Job[Request]]) -> None:
        use_torch_threads(self._config, alone=self.alone)
        rows = {}
        for job in jobs:
            with failing_alone(job):
                reply = self._prepare(job)
                if reply.row and reply.row.is_ready:
                    rows[reply.row] = job, reply
                elif reply.script.is_spoken:
                    job.finish("length" if reply.was_cut_off else None)
        frames = self.model.loop.step([*rows]) if rows else {}
        for row, (job, reply) in rows.items():
            with failing_alone(job):
                reply.hand_on(job, frames.get(row))

    def close(self, job: Job[Request]) -> None:
        request = job.state
        self._cloning.discard(request)
        self._speaking.discard(request)
        if request.reply:
            self._replies.discard(request.reply)
            request.reply.leave()
        if request.cloned:
            self._voices.give_back(request.cloned)
        request.reply = request.cloned = None  # the runtime keeps a job until its session ends it

    def _has_place(self, request: Request) -> bool:
        return request in self._speaking or len(self._speaking) < self._config.batch_size

    def _prepare(self, job: Job[Request]) -> "Reply":
        """Read the job's text, and give its row what is ready of that."""
        request = job.state
        request.reply = reply = request.reply or self._reply(request, job.seed)
        self._replies.add(reply)
        _take_text(job, reply)
        reply.script.read()
        if reply.can_begin and self._has_place(request):
            self._speaking.add(request)
            reply.begin(job)
        reply.feed()
        return reply

    def _reply(self, request: Request, seed: int) -> "Reply":
        from duplex_stages.tts.qwen3.reply import Reply

        config, opening = self._config, self._voices.opening(request.voice, request.cloned)
        pronouncer = self._pronouncer(expected=self._voices.language(request.voice))
        seed = seed if config.seed is None else config.seed
        return Reply(self.model, config, opening, pronouncer, seed, request.voice.speed)


def _take_text(job: Job[Request], reply: "Reply") -> None:
    while job.inbox:
        reply.script.push(job.inbox.popleft().text)
    if job.input_ended:
        reply.script.end()
