"""Stages that speak the language of `tones`, for tests of the runtime in real processes."""

import asyncio
import os

from duplex import BatchStage, BatchStageConfig, StageError, StreamStage
from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.pipeline import payloads
from tests import tones

RATE_HZ = 16000


def speech(text):
    pcm = to_pcm16(tones.speak(text, RATE_HZ))
    return payloads.Speech(pcm, RATE_HZ, [payloads.Word(text, 0, len(pcm) // 2)])


def pieces(text):
    return [f" {word}" if index else word for index, word in enumerate(text.split())]


class Vad(BatchStage):
    takes = (payloads.Audio,)
    gives = (payloads.Activity,)

    def open(self, job):
        return bytearray()

    def step(self, jobs):
        for job in jobs:
            while job.inbox:
                job.state += job.inbox.popleft().pcm
            if probabilities := tones.activity(from_pcm16(job.state)):
                del job.state[: 1024 * len(probabilities)]
                job.emit(payloads.Activity(512, probabilities))


class AsrConfig(BatchStageConfig, frozen=True, kw_only=True):
    fails_to_load: str | None = None


class Asr(BatchStage):
    Config = AsrConfig
    takes = (payloads.Utterance,)
    gives = (payloads.Transcript,)

    def __init__(self, config):
        if config.fails_to_load == "abruptly":
            os._exit(7)
        if config.fails_to_load:
            raise StageError(config.fails_to_load)

    def open(self, job):
        return None

    def step(self, jobs):
        for job in jobs:
            job.emit(payloads.Transcript(tones.hear(from_pcm16(job.inbox.pop().pcm), RATE_HZ)))
            job.finish()


class Llm(StreamStage):
    takes = (payloads.Prompt,)
    gives = (payloads.Say, payloads.Text)

    async def serve(self, request, seed):
        if request.max_tokens == 0:
            return
        if request.messages[-1].text == "crash":
            raise RuntimeError("as asked")
        if request.messages[-1].text == "hang":
            await asyncio.Event().wait()
        for piece in pieces(tones.answer(request.messages)):
            yield request.answer(piece)


class Tts(BatchStage):
    takes = (payloads.Say,)
    gives = (payloads.Speech,)

    def open(self, job):
        return None

    def step(self, jobs):
        for job in jobs:
            if job.inbox:
                job.emit(speech(job.inbox.popleft().text))
            else:
                job.finish()
