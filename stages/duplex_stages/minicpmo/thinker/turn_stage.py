"""In the `minicpmo-turn-thinker` stage, the model hears whole turns and answers when asked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING

from duplex.stage.contract import ContextError, EndReason, Job, StageError
from duplex.stage.payloads import Prompt, Text, Usage
from duplex_stages.llm.usage import USAGE_EVERY_TOKENS
from duplex_stages.minicpmo.payloads import Cast, Place, Thought
from duplex_stages.minicpmo.thinker.config import TurnThinkerConfig
from duplex_stages.minicpmo.thinker.entries import (
    AudioClip,
    Entry,
    MediaEntry,
    SlicedPicture,
    Source,
)
from duplex_stages.minicpmo.thinker.stage import BaseThinkerStage
from duplex_stages.threads import use_torch_threads

if TYPE_CHECKING:
    from torch import Tensor

    from duplex_stages.minicpmo.thinker.model import ThinkerSequence

_BLOCK_TOKENS = 10  # as the Talker was trained


@dataclass
class TurnThinkerState:
    """A `TurnThinkerState` is one reply being written."""

    sequence: "ThinkerSequence"
    entries: list[Entry]
    max_tokens: int
    is_spoken: bool
    media: Counter[type]
    """The positions that each kind of source takes in the prompt."""
    block: list[int] = field(default_factory=list)
    """The tokens that the Talker has not been given yet."""

    @property
    def written(self) -> int:
        return len(self.entries) - self.sequence.prompt_length

    @property
    def usage(self) -> Usage:
        heard, seen = self.media[AudioClip], self.media[SlicedPicture]
        return Usage(self.sequence.prompt_length, self.written, self.sequence.cached, heard, seen)


class TurnThinkerStage(BaseThinkerStage[TurnThinkerState]):
    """A `TurnThinkerStage` writes replies as text, or as blocks of tokens for the Talker."""

    Config = TurnThinkerConfig
    takes = (Prompt,)
    gives = (Cast, Thought, Text, Usage)
    hears = True

    def __init__(self, config: TurnThinkerConfig) -> None:
        super().__init__(config)
        self._config = config
        self._embeddings: dict[int, dict[Source, Tensor]] = {}  # by session, of its last prompt
        marks, find = self._thinker.vocabulary.marks, self._thinker.vocabulary.tokenizer.token_to_id
        self._stop_tokens = {marks.tts_eos, marks.im_end, find("</s>"), find("<|endoftext|>")}

    def open(self, job: Job[TurnThinkerState]) -> TurnThinkerState:
        prompt: Prompt = job.inbox.popleft()
        if prompt.must_call and prompt.max_tokens != 0:
            raise StageError('MiniCPM-o cannot call tools: set tool_choice to "auto" or "none"')
        config, script, is_spoken = self._config, self._thinker.script, prompt.voice is not None
        messages = list(prompt.messages)
        instructions = messages.pop(0).text if messages and messages[0].role == "system" else ""
        self._thinker.check_room(preamble := script.reply_preamble(instructions, prompt.voice))
        opening = script.reply_opening(is_spoken=is_spoken)
        room = config.context_tokens - config.sampling.max_tokens - len(preamble) - len(opening)
        turns = script.turns(messages, is_spoken=is_spoken)
        if (excess := sum(map(len, turns)) - room) > 0:
            size = len(preamble) + room + excess
            cause = f"the prompt is {excess} tokens over the Thinker's context_tokens"
            raise ContextError(cause, size, size - excess)
        wanted = config.sampling.max_tokens if prompt.max_tokens is None else prompt.max_tokens
        rest = [*chain(*turns), *(opening if wanted else ())]
        entries = [*preamble, *rest]

        sequence = self._thinker.begin(job.session, preamble, rest, prompt.sampling, job.seed)
        sources = {entry.source for entry in entries if isinstance(entry, MediaEntry)}
        known = self._embeddings.get(job.session, {})
        sequence.embeddings = {source: known[source] for source in sources & {*known}}
        self._embeddings[job.session] = sequence.embeddings
        if prompt.voice and wanted:
            job.emit(Cast(prompt.voice, prompt.sampling, is_duplex=False))
        max_tokens = min(wanted, config.context_tokens - len(entries))
        media = Counter[type](type(each.source) for each in entries if isinstance(each, MediaEntry))
        lacking = dict.fromkeys(map(sequence.lacks, sequence.unread))
        self._thinker.slicer.start(sequence, [s for s in lacking if isinstance(s, SlicedPicture)])
        return TurnThinkerState(sequence, entries, max_tokens, is_spoken, media)

    def is_ready(self, job: Job[TurnThinkerState]) -> bool:
        return not self._thinker.slicer.is_busy(job.state.sequence)

    def step(self, jobs: Sequence[Job[TurnThinkerState]]) -> None:
        use_torch_threads(self._config, alone=self.alone)
        thinker = self._thinker
        crowded_out = thinker.read([job.state.sequence for job in jobs])
        drawing = []
        for job in jobs:
            reply = job.state
            if reply.sequence in crowded_out[-1:]:  # the least urgent makes room for the rest
                job.fail("replies in progress have filled the Thinker's cache_tokens")
            elif reply.sequence.unread:
                continue
            elif not reply.max_tokens:
                job.finish("complete")
            elif reply.written == reply.max_tokens:
                self._end(job, "length")
            else:
                drawing.append(job)
        if drawing:
            sequences = [job.state.sequence for job in drawing]
            states = [each.sampling_state for each in sequences]
            spoken = [job.state.is_spoken for job in drawing]
            tokens = thinker.sampler.in_replies(thinker.logits(sequences), states, spoken)
            for job, token in zip(drawing, tokens, strict=True):
                self._append(job, token)

    def close(self, job: Job[TurnThinkerState]) -> None:
        sequence = job.state.sequence
        self._thinker.slicer.drop(sequence)
        cache = self._thinker.prefix_cache
        cache.keep(job.session, job.state.entries, sequence.row, len(sequence.preamble))

    def leave(self, session: int) -> None:
        self._thinker.prefix_cache.forget(session)
        self._embeddings.pop(session, None)

    def _append(self, job: Job[TurnThinkerState], token: int) -> None:
        """A block goes once the token after it is known, so the last one is never empty."""
        reply, sequence = job.state, job.state.sequence
        if token in self._stop_tokens:
            self._end(job, "complete")
            return
        if len(reply.block) == _BLOCK_TOKENS:
            job.emit(self._thinker.thought(sequence, Place(0, 0), reply.block))
            reply.block = []
        reply.entries.append(token)
        sequence.unread.append(token)
        if reply.is_spoken:
            reply.block.append(token)
        elif text := self._thinker.spell(sequence, [token]):
            job.emit(Text(text))
        if reply.written % USAGE_EVERY_TOKENS == 1:
            job.emit(reply.usage)

    def _end(self, job: Job[TurnThinkerState], reason: EndReason) -> None:
        reply = job.state
        job.emit(reply.usage)
        if reply.is_spoken:
            last = Place(0, 0, ends_turn=True)
            job.emit(self._thinker.thought(reply.sequence, last, reply.block))
        job.finish(reason)
