"""A codec's stage turns each frame into sound as soon as it comes, for all its jobs at once."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache

from duplex.audio.formats import Samples, to_pcm16
from duplex.stage.contract import Job
from duplex.stage.payloads import Speech, Word
from duplex_stages.options import ModelConfig
from duplex_stages.qwen_speech.pace import Pacer
from duplex_stages.qwen_speech.payloads import Frame, Primer
from duplex_stages.sleep.stage import SleepingStage
from duplex_stages.threads import use_torch_threads

if TYPE_CHECKING:
    from duplex_stages.codecs.qwen.decoder import CodecDecoder, SavedStream

_Codes = tuple[tuple[int, ...], ...]
_SILENT_PEAK = 0.003  # 50 dB below full scale


@dataclass
class CodecStream:
    """A `CodecStream` is one job's place in the decoder."""

    droppable: int  # how many more frames may be dropped, if there has been only silence
    dropped_words: list[Word] = field(default_factory=list)
    slot: int | None = None  # None while it waits for one
    pacer: Pacer | None = None  # unless its speed is 1
    primer: _Codes = ()
    unprimed: deque[tuple[int, ...]] = field(default_factory=deque)


class CodecStage(SleepingStage[CodecStream]):
    """A `CodecStage` decodes one frame of each job in a step. Each model loads its own decoder."""

    takes = (Primer, Frame)
    gives = (Speech,)

    def __init__(
        self,
        config: ModelConfig,
        decoder: "CodecDecoder",
        rate_hz: int,
        max_primers: int = 1,
        trim_ms: int = 0,
    ) -> None:
        """The decoder's state after each of the latest `max_primers` is kept.

        Up to `trim_ms` of silence is dropped from the start of a job, as its listener is waiting.
        """
        self._droppable = trim_ms * rate_hz // 1000 // decoder.shape.frame_samples
        self._config, self._decoder, self._rate_hz = config, decoder, rate_hz
        self._primed: LRUCache[_Codes, SavedStream] = LRUCache(max_primers)
        self._free_slots = decoder.rows.slots

    def open(self, job: Job[CodecStream]) -> CodecStream:
        return CodecStream(self._droppable)

    def is_ready(self, job: Job[CodecStream]) -> bool:
        if job.inbox and job.state.slot is None:
            return self._free_slots > 0
        return bool(job.inbox or job.state.unprimed) or job.input_ended

    def step(self, jobs: Sequence[Job[CodecStream]]) -> None:
        work = []
        for job in jobs:
            if job.input_ended and not job.inbox:
                rest = to_pcm16(job.state.pacer.end()) if job.state.pacer else b""
                if rest or job.state.dropped_words:
                    job.emit(Speech(rest, self._rate_hz, job.state.dropped_words))
                job.finish()
            elif (slot := self._slot(job.state)) is not None and (frame := self._next(job, slot)):
                work.append((job, slot, frame))
        if not work:
            return
        began_at = time.monotonic()
        use_torch_threads(self._config, alone=self.alone)
        sounds = self._decoder([slot for _, slot, _ in work], [frame.codes for *_, frame in work])
        took_ms = round(1000 * (time.monotonic() - began_at))
        for (job, slot, frame), sound in zip(work, sounds, strict=True):
            if not np.isfinite(sound).all():
                job.fail("the codec made samples that are not finite: is its dtype too narrow?")
            elif job.state.unprimed:
                job.state.unprimed.popleft()
                if not job.state.unprimed:
                    self._primed[job.state.primer] = self._decoder.save(slot)
            else:
                self._emit(job, sound, frame.words, took_ms)

    def close(self, job: Job[CodecStream]) -> None:
        if job.state.slot is not None:
            self._decoder.rows.leave(job.state.slot)
            self._free_slots += 1

    def _emit(self, job: Job[CodecStream], sound: Samples, words: list[Word], took_ms: int) -> None:
        stream = job.state
        if pacer := stream.pacer:
            words = [
                Word(word.text, int(word.start / pacer.speed), int(word.end / pacer.speed))
                for word in words
            ]
        if stream.droppable and np.abs(sound).max(initial=0) < _SILENT_PEAK:
            stream.droppable -= 1
            stream.dropped_words += [Word(word.text, 0, word.end - word.start) for word in words]
        else:
            pcm = to_pcm16(pacer.push(sound) if pacer else sound)
            job.emit(Speech(pcm, self._rate_hz, stream.dropped_words + words, took_ms))
            stream.droppable, stream.dropped_words = 0, []

    def _slot(self, stream: CodecStream) -> int | None:
        if stream.slot is None and self._free_slots:
            stream.slot = self._decoder.rows.join()
            self._free_slots -= 1
        return stream.slot

    def _next(self, job: Job[CodecStream], slot: int) -> Frame | None:
        """Return the job's next frame to decode, having dealt with whatever came before it."""
        stream, shape = job.state, self._decoder.shape
        while job.inbox and not stream.unprimed:
            payload = job.inbox.popleft()
            frames = payload.codes if isinstance(payload, Primer) else filter(None, [payload.codes])
            books, size = shape.num_quantizers, shape.codebook_size
            if any(len(each) != books or min(each) < 0 or max(each) >= size for each in frames):
                job.fail(f"the codec takes frames of {books} codes below {size}")
                return None
            if isinstance(payload, Primer):
                self._begin(stream, slot, tuple(map(tuple, payload.codes)))
                continue
            if payload.speed != 1 and not stream.pacer:
                stream.pacer = Pacer(self._rate_hz, payload.speed)
            if payload.codes:
                return Frame(payload.codes, payload.words)
            self._emit(job, np.zeros(0, np.float32), payload.words, 0)
        return Frame(list(stream.unprimed[0]), []) if stream.unprimed else None

    def _begin(self, stream: CodecStream, slot: int, primer: _Codes) -> None:
        self._decoder.rows.reset(slot)
        if saved := self._primed.get(primer):
            self._decoder.restore(slot, saved)
        else:
            stream.primer, stream.unprimed = primer, deque(primer)
