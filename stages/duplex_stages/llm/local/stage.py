"""The `decoder` stage runs a Llama or Qwen checkpoint on an engine of our own."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from duplex.stage.contract import Job
from duplex.stage.payloads import Completeness, Prompt, Say, Text, ToolCall, Usage
from duplex_stages.llm.local.config import DecoderConfig
from duplex_stages.sleep.stage import SleepingStage

if TYPE_CHECKING:
    from duplex_stages.llm.local.draft import Draft

_MAX_TURN_TOKENS = 128  # one spoken turn adds no more than this to a prompt


class DecoderStage(SleepingStage["Draft"]):
    """A `DecoderStage` connects jobs to a `Writer`. Each job is one reply."""

    Config = DecoderConfig
    takes = (Prompt,)
    gives = (Say, Text, ToolCall, Usage, Completeness)

    @classmethod
    def pull(cls, config: DecoderConfig) -> Sequence[Path]:
        from duplex_stages.llm.local.writer import fetch

        return fetch(config)

    def __init__(self, config: DecoderConfig) -> None:
        from duplex_stages.llm.local.writer import Writer

        self._writer = Writer(config)

    async def warm(self, opening: Prompt) -> None:
        self._writer.keep_ready(opening)

    def open(self, job: Job["Draft"]) -> "Draft":
        draft = self._writer.begin(job.session, job.inbox.popleft(), job.seed)
        for payload in draft.take_outbox():  # the session learns at once that the prompt fits
            job.emit(payload)
        return draft

    def is_bulk(self, job: Job["Draft"]) -> bool:
        return job.state.is_bulk(_MAX_TURN_TOKENS)

    def is_ready(self, job: Job["Draft"]) -> bool:
        return True

    def step(self, jobs: Sequence[Job["Draft"]]) -> None:
        self._writer.engine.use_threads(alone=self.alone)
        for job, given in zip(jobs, self._writer.step([job.state for job in jobs]), strict=True):
            for payload in given:
                job.emit(payload)
            if job.state.error:
                job.fail(job.state.error)
            elif job.state.ended:
                job.finish(job.state.ended)

    def close(self, job: Job["Draft"]) -> None:
        self._writer.release(job.session, job.state)

    def leave(self, session: int) -> None:
        self._writer.forget(session)
