"""Scripted stages that show what they were asked, and that fail or hang at a word."""

import asyncio

from duplex import StageError, StreamStage
from duplex.audio.formats import from_pcm16
from duplex.stage.contract import StageConfig
from duplex.stage.payloads import Say, Speech, Transcript, Utterance
from tests.support import scripted, tones


async def obey(word):
    if word == "crash":
        raise StageError("the model broke")
    if word == "hang":
        await asyncio.Event().wait()


class Asr(StreamStage):
    takes = (Utterance,)
    gives = (Transcript,)

    async def serve(self, inputs, seed):
        utterance = await anext(inputs)
        text = tones.hear(from_pcm16(utterance.pcm), scripted.RATE_HZ)
        await obey(text)
        if text == "what":
            text = f"{utterance.hint} {utterance.language} {' '.join(utterance.languages)}"
        yield Transcript(text, 0.5, language="en")


class TtsConfig(StageConfig, frozen=True, kw_only=True):
    def languages_by_voice(self):
        return {"red": "en", "green": "en", "blue": "de"}


class Tts(StreamStage):
    Config = TtsConfig
    takes = (Say,)
    gives = (Speech,)

    async def serve(self, inputs, seed):
        say = await anext(inputs)
        voice = say.voice.choose(TtsConfig(kind="").languages_by_voice())
        speed = tones.COUNTING.split()[round(say.voice.speed) - 1]
        for word in say.text.replace("what", f"{voice} {speed}").split():
            await obey(word)
            yield scripted.speech(word)
