"""Stages that speak the language of `tones`, for tests of the runtime in real processes."""

import asyncio
import json
import os
import time

from duplex import BatchStage, BatchStageConfig, StageError, StreamStage
from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.stage import payloads
from tests.support import tones
from tests.support.pictures import colour_of

RATE_HZ = 16000


def speech(text):
    pcm = to_pcm16(tones.speak(text, RATE_HZ))
    return payloads.Speech(pcm, RATE_HZ, [payloads.Word(text, 0, len(pcm) // 2)])


def pieces(text):
    return [f" {word}" if index else word for index, word in enumerate(text.split())]


def reply(prompt):
    """Text and calls. "time" calls the first tool, and "time please" speaks and calls them all.

    Pictures are answered with their colours, and then whatever was said with them.
    """
    last = prompt.messages[-1]
    if shown := [colour_of(part) for part in last.parts if isinstance(part, payloads.ImagePart)]:
        return [*pieces(" ".join([*shown, last.text])), payloads.Usage(70, image_tokens=64)]
    if last.pcm:
        return [*pieces(f"you said {tones.hear(from_pcm16(last.pcm), RATE_HZ)}"), payloads.Usage()]
    asks = bool(prompt.tools) and last.role == "user"
    if prompt.must_call or (asks and last.text.endswith("time")):
        outputs = [call(prompt.tools[0])]
    elif asks and last.text.endswith("time please"):
        outputs = ["wait", *map(call, prompt.tools)]
    else:
        outputs = pieces(tones.answer(prompt.messages))
    read = sum(len(message.text.split()) for message in prompt.messages)
    return [*outputs, payloads.Usage(read, len(outputs))]


def call(tool):
    """Every required argument is "red"."""
    arguments = dict.fromkeys(tool.parameters.get("required", ()), "red")
    return payloads.ToolCall(tool.name, json.dumps(arguments))


async def arriving(*inputs):
    for each in inputs:
        yield each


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


class StreamingAsr(Asr):
    streams = True


class Llm(StreamStage):
    takes = (payloads.Prompt,)
    gives = (payloads.Say, payloads.Text, payloads.ToolCall, payloads.Usage)

    async def serve(self, inputs, seed):
        prompt = await anext(inputs)
        if prompt.max_tokens == 0:
            return
        if prompt.messages[-1].text == "crash":
            raise RuntimeError("as asked")
        if prompt.messages[-1].text == "hang":
            await asyncio.Event().wait()
        for output in reply(prompt):
            yield prompt.answer(output) if isinstance(output, str) else output


class HearingLlm(Llm):
    hears = clones = True


class SeeingLlm(Llm):
    sees = True


class TtsConfig(BatchStageConfig, frozen=True, kw_only=True):
    step_s: float = 0
    computes: bool = False  # a step takes its time on the CPU, and not asleep


class Tts(BatchStage):
    Config = TtsConfig
    takes = (payloads.Say,)
    gives = (payloads.Speech,)

    def __init__(self, config):
        self.step_s, self.computes = config.step_s, config.computes

    def open(self, job):
        return None

    def step(self, jobs):
        if self.computes:
            until_s = time.thread_time() + self.step_s
            while time.thread_time() < until_s:
                pass
        else:
            time.sleep(self.step_s)
        for job in jobs:
            if job.inbox:
                job.emit(speech(job.inbox.popleft().text))
            else:
                job.finish()
