"""In the `minicpmo-thinker` stage, the model listens or speaks each second. A job is a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from duplex.audio.formats import from_pcm16
from duplex.stage.contract import Job, Lead, StageError, State
from duplex.stage.payloads import LISTEN_RATE_HZ, Briefing, Hush, Payload, Picture, Sound
from duplex_stages.minicpmo import samples
from duplex_stages.minicpmo.payloads import Cast, Thought
from duplex_stages.minicpmo.thinker.config import BaseThinkerConfig, ThinkerConfig
from duplex_stages.minicpmo.thinker.entries import LIVE, LIVE_SECOND, SlicedPicture
from duplex_stages.minicpmo.thinker.units import UnitOutput, Units
from duplex_stages.sleep.stage import SleepingStage
from duplex_stages.threads import use_torch_threads

if TYPE_CHECKING:
    from duplex_stages.minicpmo.thinker.encoder import EncoderCache
    from duplex_stages.minicpmo.thinker.model import ThinkerSequence


class BaseThinkerStage(SleepingStage[State]):
    """Both of the Thinker's stages load the same model."""

    clones = True
    sees = True

    @classmethod
    def pull(cls, config: BaseThinkerConfig) -> Sequence[Path]:
        from duplex_stages.minicpmo.thinker.model import open_files

        return open_files(config)[0].paths

    @classmethod
    def comparable(cls, payload: Payload) -> object:
        return samples.comparable(payload)

    def __init__(self, config: BaseThinkerConfig) -> None:
        from duplex_stages.minicpmo.thinker.model import Thinker

        self._thinker = Thinker(config)

    def wake_at(self) -> float:
        return self._thinker.slicer.wake_at()


@dataclass(eq=False)
class ThinkerState:
    """A `ThinkerState` holds all that the stage remembers of one call."""

    sequence: "ThinkerSequence"
    encoder_cache: "EncoderCache"
    units: Units

    @property
    def is_busy(self) -> bool:
        return self.units.is_open or bool(self.sequence.unread)


class ThinkerStage(BaseThinkerStage[ThinkerState]):
    """In each step of a `ThinkerStage`, a call reads a second of audio, a token or some prompt."""

    Config = ThinkerConfig
    takes = (Briefing, Sound, Picture, Hush)
    gives = (Cast, Thought, Hush)
    lead = Lead(LISTEN_RATE_HZ, 1000)

    def __init__(self, config: ThinkerConfig) -> None:
        super().__init__(config)
        self._config, self._calls = config, 0

    def open(self, job: Job[ThinkerState]) -> ThinkerState:
        config, thinker = self._config, self._thinker
        if not isinstance(briefing := job.inbox.popleft(), Briefing):
            raise StageError("the Thinker was not briefed at the start of the call")
        if (self._calls + 1) * config.context_tokens > config.slots:
            key = "cache_tokens" if config.cache_tokens else "batch_size"
            raise StageError(f"the Thinker has room for {self._calls} calls: raise its {key}")
        preamble = thinker.script.call_preamble(briefing.instructions, briefing.voice)
        thinker.check_room(preamble)
        encoder_cache = thinker.encoder.new_cache()
        sequence = thinker.begin(job.session, preamble, (), briefing.sampling, job.seed)
        self._calls += 1
        job.emit(Cast(briefing.voice, briefing.sampling, is_duplex=True))
        units = Units(thinker.vocabulary, config, len(preamble))
        return ThinkerState(sequence, encoder_cache, units)

    def is_ready(self, job: Job[ThinkerState]) -> bool:
        if job.state.is_busy:
            return True
        if self._thinker.slicer.is_busy(job.state):  # its next unit waits for its frame
            return Hush() in job.inbox
        return super().is_ready(job)

    def step(self, jobs: Sequence[Job[ThinkerState]]) -> None:
        use_torch_threads(self._config, alone=self.alone)
        for job in jobs:
            self._pass_on_hushes(job)
            self._take_picture(job)
        idle = [job for job in jobs if job.inbox and not job.state.is_busy]
        self._begin_units([job for job in idle if not self._thinker.slicer.is_busy(job.state)])
        crowded_out = self._thinker.read([job.state.sequence for job in jobs if job.state.is_busy])
        assert not crowded_out, "each call was admitted with room for a whole context"
        self._advance_units([job for job in jobs if job.state.units.is_open])
        for job in jobs:
            if job.input_ended and not (job.inbox or job.state.is_busy):
                job.finish()

    def close(self, job: Job[ThinkerState]) -> None:
        self._calls -= 1
        self._thinker.slicer.drop(job.state)
        job.state.sequence.row.truncate(0)

    def _pass_on_hushes(self, job: Job[ThinkerState]) -> None:
        while Hush() in job.inbox:
            before = islice(job.inbox, job.inbox.index(Hush()))
            job.state.units.hush(sounds_before=sum(isinstance(each, Sound) for each in before))
            job.inbox.remove(Hush())
            job.emit(Hush())

    def _take_picture(self, job: Job[ThinkerState]) -> None:
        """The newest frame is for the next unit."""
        while job.inbox and isinstance(job.inbox[0], Picture):
            picture = SlicedPicture.of(job.inbox.popleft().image, self._config.max_slices)
            self._thinker.slicer.start(job.state, [picture])

    def _begin_units(self, jobs: Sequence[Job[ThinkerState]]) -> None:
        thinker, calls, seconds = self._thinker, [], []
        for job in jobs:
            match job.inbox.popleft():
                case Sound(pcm) if len(pcm) == 2 * LISTEN_RATE_HZ:
                    calls.append(job.state)
                    seconds.append(from_pcm16(pcm))
                case _:
                    job.fail("the Thinker expected one second of 16-bit sound at 16 kHz")
        if not calls:
            return
        heard = thinker.encoder.hear([call.encoder_cache for call in calls], seconds)
        pictures = {call: first for call in calls if (first := thinker.slicer.first(call))}
        seen = iter(thinker.see([*map(thinker.slicer.take, pictures)]))
        for call, second in zip(calls, heard, strict=True):
            call.sequence.embeddings = {LIVE: second}
            if picture := pictures.get(call):
                call.sequence.embeddings[picture] = next(seen)
            frame = thinker.script.picture(picture) if picture else ()
            dropped, call.sequence.unread = call.units.begin((*frame, *LIVE_SECOND))
            if dropped:
                thinker.batcher.slide(call.sequence.row, dropped.start, dropped.stop)

    def _advance_units(self, jobs: Sequence[Job[ThinkerState]]) -> None:
        thinker, drawn = self._thinker, {}
        if drawing := [job.state.sequence for job in jobs if job.state.units.wants_draw]:
            states = [each.sampling_state for each in drawing]
            penalty = self._config.sampling.turn_end_penalty
            tokens = thinker.sampler.in_units(thinker.logits(drawing), states, penalty)
            drawn = dict(zip(drawing, tokens, strict=True))
        for job in jobs:
            sequence = job.state.sequence
            match job.state.units.advance(drawn.get(sequence)):
                case UnitOutput(place, said):
                    job.emit(thinker.thought(sequence, place, said))
                case token:
                    sequence.unread.append(token)
