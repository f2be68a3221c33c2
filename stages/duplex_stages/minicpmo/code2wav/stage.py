"""The `minicpmo-code2wav` stage turns speech codes into sound, in each session's own voice."""

import math
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import structlog

from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.stage.checking import Sample
from duplex.stage.contract import Job, StageError
from duplex.stage.payloads import Beat, Briefed, Hush, Speech
from duplex_stages.minicpmo import samples
from duplex_stages.minicpmo.code2wav.config import OVERLAP_FRAMES, SILENCE, Code2WavConfig
from duplex_stages.minicpmo.code2wav.state import ChunkSizes, Code2WavState
from duplex_stages.minicpmo.payloads import Cast, Codes
from duplex_stages.sleep.stage import SleepingStage
from duplex_stages.threads import use_torch_threads

_SLICE_S = 0.01
# While others keep the stage busy, priming gets this much time for each second of theirs.
_PRIMING_SHARE = 0.25


class Code2WavStage(SleepingStage[Code2WavState]):
    """A `Code2WavStage` passes boundaries on, makes a batch of chunks, or primes a voice a little.

    What a step emits leaves only when it ends, so each step does just one of these.
    """

    Config = Code2WavConfig
    takes = (Cast, Codes, Hush)
    gives = (Briefed, Beat, Speech)
    clones = True

    @classmethod
    def pull(cls, config: Code2WavConfig) -> Sequence[Path]:
        from duplex_stages.minicpmo.checkpoint import CODE2WAV, Asset, CheckpointPart

        if (part := CheckpointPart(config, CODE2WAV)).files:
            for asset in Asset:
                part.files.get(asset)
        return part.paths

    @classmethod
    def sample(cls, config: Code2WavConfig, row: int) -> Sample:
        return samples.codes(row)

    def __init__(self, config: Code2WavConfig) -> None:
        from duplex_stages.minicpmo.code2wav.loading import load
        from duplex_stages.minicpmo.code2wav.voices import Voices
        from duplex_stages.nn.layers.linear import fitting

        use_torch_threads(config)
        self._config = config
        self._vocoder, extractor, self._default_clip = load(config)
        encoder = self._vocoder.shape.encoder
        least = OVERLAP_FRAMES // encoder.up_stride + 1
        self._sizes = ChunkSizes(
            config.first_chunk_codes, config.chunk_codes, least, encoder.pre_lookahead_len
        )
        self._voices = Voices(self._vocoder, extractor, config.voice_s, 1 + config.max_voices)
        default = self._voices.take(self._default_clip)  # and never given back
        default.prime(until=math.inf)
        if not default.stream:
            raise default.error or AssertionError()
        if config.cuda_graphs:
            most_codes = config.chunk_codes + self._sizes.ahead
            voice_frames = default.stream.voice_frames
            with fitting(config, "Code2Wav", "chunks", "voice_s"):
                self._vocoder.capture_graphs(config.batch_size, most_codes, voice_frames)
        silence = [SILENCE] * (least + self._sizes.ahead)
        self._vocoder([default.stream], [silence], [(0,)], [False])
        self._calls: set[Code2WavState] = set()
        self._priming_owed_s = 0.0

    def open(self, job: Job[Code2WavState]) -> Code2WavState:
        if not isinstance(cast := job.inbox.popleft(), Cast):
            raise StageError("Code2Wav was not told the voice at the start of the job")
        clip = cast.voice.clip
        voice = self._voices.take(from_pcm16(clip) if clip else self._default_clip)
        self._calls.add(call := Code2WavState(job, cast, voice, self._sizes))
        return call

    def is_ready(self, job: Job[Code2WavState]) -> bool:
        call = job.state
        if not call.voice.stream:
            return call.voice.features.done()
        return bool(call.owes_briefed or call.chunk or job.inbox) or job.input_ended

    def wake_at(self) -> float:
        is_waiting = any(not call.voice.stream for call in self._calls)
        return time.monotonic() + _SLICE_S if is_waiting else math.inf

    def step(self, jobs: Sequence[Job[Code2WavState]]) -> None:
        if sum(self._read(job) for job in jobs):
            return
        use_torch_threads(self._config, alone=self.alone)
        speaking = {job: job.state.chunk.shape for job in jobs if job.state.chunk}
        unprimed = [job.state.voice for job in jobs if not job.state.voice.stream]
        began_at = time.monotonic()
        if unprimed and (self._priming_owed_s > 0 or not speaking):
            unprimed[0].prime(until=began_at + _SLICE_S)
            self._priming_owed_s -= time.monotonic() - began_at
        elif speaking:
            first, *_ = speaking.values()
            alike = [job for job, shape in speaking.items() if self._vocoder.pads or shape == first]
            self._speak(alike[: self._config.batch_size])
            self._priming_owed_s = _PRIMING_SHARE * (time.monotonic() - began_at)

    def close(self, job: Job[Code2WavState]) -> None:
        call = job.state
        self._calls.remove(call)
        self._voices.give_back(call.voice)
        del call.turn, call.voice  # the runtime keeps a finished job until its session retires it

    def _read(self, job: Job[Code2WavState]) -> bool:
        voice = job.state.voice
        if voice.error:
            job.fail(f"cannot clone the voice: {voice.error}")
            return True
        try:
            return voice.stream is not None and job.state.read(voice.stream)
        except StageError as error:
            job.fail(str(error))
            return True

    def _speak(self, jobs: Sequence[Job[Code2WavState]]) -> None:
        began_at = time.monotonic()
        chunks = [job.state.chunk for job in jobs if job.state.chunk]
        streams, codes, seeds, is_last = zip(*chunks, strict=True)
        try:
            sounds, after = self._vocoder(streams, codes, seeds, is_last)
        except Exception as error:  # raised, it would also fail the step's other jobs
            structlog.get_logger().error("Code2Wav failed", exc_info=error)
            for job in jobs:
                job.fail(f"Code2Wav raised {error!r}")
            return
        synthesis_ms = round(1000 * (time.monotonic() - began_at))
        for job, sound, stream in zip(jobs, sounds, after, strict=True):
            if np.isfinite(sound).all():
                job.state.speak(to_pcm16(sound), stream, synthesis_ms)
            else:
                job.fail("Code2Wav made samples that are not finite numbers")
