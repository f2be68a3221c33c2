"""The `piper` stage speaks a text clause by clause, as the text arrives."""

import json
import re
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from duplex.stage.contract import Count, Job, StageError
from duplex.stage.payloads import Say, Speech, Voice
from duplex_stages.derived import contents
from duplex_stages.hub import ModelFiles
from duplex_stages.options import ModelConfig
from duplex_stages.sleep.stage import SleepingStage
from duplex_stages.tts.clauses import Clauses
from duplex_stages.tts.piper.phrases import Phrase, as_written, phrases
from duplex_stages.tts.spoken.lexicon import check_lexicon
from duplex_stages.tts.spoken.pronouncer import Pronouncer

if TYPE_CHECKING:
    from duplex_stages.tts.piper.voice import PlannedClause

_PUBLISHED = "rhasspy/piper-voices"
# Slices start short, for a waiting listener, and double: each also pays for context at its edges.
_FIRST_SLICE_S = 0.4
_MAX_SLICE_S = 1.0  # another caller may have to wait for it
_MAX_PHRASE_PHONEMES = 110  # one core plans this many in about 0.15 s


class PiperConfig(ModelConfig, frozen=True, kw_only=True):
    """A `PiperConfig` holds the keys of a `piper` stage."""

    model: str = _PUBLISHED
    voices: Annotated[tuple[str, ...], Meta(min_length=1)] = ("en_US-ljspeech-medium",)
    # Clauses differ in length, so those of a step are voiced in turn.
    batch_size: Count = 1
    # The first clause ends at the first space after this many characters, if not before.
    first_clause_chars: Count = 12
    # A name or a number, for a voice with several speakers. A table gives one for each voice.
    speaker: str | int | dict[str, str | int] | None = None
    lexicon: dict[str, Any] = msgspec.field(default_factory=dict)
    # Set by `duplex check --random`: `model` has random voices, in the place of this one's.
    stands_in_for: str = ""

    def __post_init__(self) -> None:
        check_lexicon(self.lexicon)
        for name in self.speaker if isinstance(self.speaker, dict) else ():
            if name not in self.voices:
                raise ValueError(f'speaker names "{name}", but voices has {", ".join(self.voices)}')

    def speaker_of(self, voice: str) -> str | int | None:
        return self.speaker.get(voice) if isinstance(self.speaker, dict) else self.speaker

    def voice_names(self) -> Sequence[str]:
        return self.voices

    def languages_by_voice(self) -> dict[str, str]:
        return {name: self._language_of(name) for name in self.voices}

    def _language_of(self, voice: str) -> str:
        """Nothing is downloaded for this: on the hub, a voice's name begins with its locale."""
        named = re.match(r"[a-z]+_[A-Z]+(?=-)", voice)
        from_name = named[0] if named else ""
        try:
            table = json.loads(Path(self.model, f"{voice}.onnx.json").expanduser().read_bytes())
            stated: str = table.get("language", {}).get("code") or from_name
            return stated or table["espeak"]["voice"]
        except (OSError, RuntimeError, ValueError, LookupError, AttributeError, TypeError):
            return from_name  # if the file is at fault, loading the voice will say how

    def with_random_weights(self, folder: Path) -> Self | None:
        """Real voices that are on this machine need no download, and so are kept."""
        with suppress(StageError):
            PiperStage.pull(self)
            return self
        is_published = self.model == _PUBLISHED and self.speaker is None
        if not is_published or not all(name.endswith("-medium") for name in self.voices):
            return None
        from duplex_stages.tts.piper.stand_in import write_random

        write_random(self.voices, folder)
        return replace(self, model=str(folder), stands_in_for=self.model)

    def has_random_weights(self) -> bool:
        return bool(self.stands_in_for)


@dataclass
class Synthesis:
    """A `Synthesis` is one job's progress. Its text becomes clauses, phrases and then slices."""

    voice: str
    speed: float
    generator: np.random.Generator
    clauses: Clauses
    phrases: deque[Phrase] = field(default_factory=deque)
    planned: "PlannedClause | None" = None
    slice_s: float = _FIRST_SLICE_S

    @property
    def has_work(self) -> bool:
        return bool(self.planned or self.phrases or self.clauses.ready or self.clauses.has_unread)


class PiperStage(SleepingStage[Synthesis]):
    """A `PiperStage` plans one phrase or voices one slice a step, so no job delays others long."""

    Config = PiperConfig
    takes = (Say,)
    gives = (Speech,)

    @classmethod
    def pull(cls, config: PiperConfig) -> Sequence[Path]:
        from duplex_stages.tts.piper.network import converted
        from duplex_stages.tts.piper.voice import find_speaker, find_voice

        files, graphs = ModelFiles(config.model), []
        for name in config.voices:
            file, voice, _ = find_voice(files, name)
            speaker = find_speaker(name, voice, config.speaker_of(name))
            graphs += contents(converted(config, file, speaker, repair=True))
        return [*files.used, *graphs]

    def __init__(self, config: PiperConfig) -> None:
        from duplex_stages.tts.piper.voice import Piper

        self._config = config
        self._pipers = {
            name: Piper(config, name, config.speaker_of(name)) for name in config.voices
        }
        for piper in self._pipers.values():
            piper.voice(piper.plan(["Hello."], 1.0, np.random.default_rng(0)), _FIRST_SLICE_S)
        self._languages = {name: piper.language for name, piper in self._pipers.items()}
        self._pronouncers = {
            name: Pronouncer(language, config.lexicon, letter_names(language))
            for name, language in self._languages.items()
        }

    def open(self, job: Job[Synthesis]) -> Synthesis:
        voice: Voice = job.inbox[0].voice
        name = voice.choose(self._languages)
        clauses = Clauses(self._config.first_clause_chars, self._pronouncers[name])
        return Synthesis(name, voice.speed, np.random.default_rng(job.seed), clauses)

    def is_ready(self, job: Job[Synthesis]) -> bool:
        clauses = job.state.clauses
        while job.inbox:
            clauses.push(job.inbox.popleft().text)
        if job.input_ended:
            clauses.end()
        clauses.read()
        return job.state.has_work or job.input_ended

    def step(self, jobs: Sequence[Job[Synthesis]]) -> None:
        for job in jobs:
            if speech := self._advance(job.state):
                job.emit(speech)
            if job.input_ended and not job.state.has_work:
                job.finish()

    def _advance(self, state: Synthesis) -> Speech | None:
        piper, began = self._pipers[state.voice], time.monotonic()
        piper.network.alone = self.alone
        if not state.planned:
            if not state.phrases and state.clauses.ready:
                # Slow speech has more frames to a phoneme, and the frames are most of the cost.
                limit = round(_MAX_PHRASE_PHONEMES * min(1, state.speed))
                state.phrases += phrases(state.clauses.ready.popleft(), piper.count_phonemes, limit)
            if not state.phrases:
                return None
            phrase = state.phrases.popleft()
            state.planned = piper.plan(
                [each.spoken for each in phrase], state.speed, state.generator
            )
            state.planned.words = as_written(phrase, state.planned.words)
            if state.slice_s > _FIRST_SLICE_S:
                return None  # that was a step's worth, and this listener has something to play
        speech = piper.voice(state.planned, state.slice_s)
        state.slice_s = min(2 * state.slice_s, _MAX_SLICE_S)
        if state.planned.voiced == state.planned.end:
            state.planned = None
        return replace(speech, synthesis_ms=round((time.monotonic() - began) * 1000))


def letter_names(language: str) -> dict[str, str]:
    """The phonemiser reads a lone "A" as the article, and "ay" as "eye"."""
    return {"A": "eigh"} | ({"Z": "zee"} if language.lower().endswith("us") else {})
