"""A call through `duplex serve` with recognition, the language model and synthesis all remote."""

import io
import json

import soundfile

from duplex.audio.formats import to_pcm16
from tests.stages.endpoint.mock import DONE, OK, chunk, listening, ok, serving_beside, status
from tests.support import tones
from tests.support.caller import calling, words_of
from tests.support.serving import SCRIPTED


def transcribe(fields):
    samples, rate_hz = soundfile.read(io.BytesIO(fields["file"]), dtype="float32")
    return [status(200, json.dumps({"text": tones.hear(samples, rate_hz)}))]


def chat(body):
    asked = body["messages"][-1]["content"]
    answer = tones.COUNTING if asked == "count" else f"you said {asked}"
    return [OK, *(chunk(f" {word}") for word in answer.split()), DONE]


def synthesise(body):
    return [ok("audio/pcm"), to_pcm16(tones.speak(body["input"]))]


async def test_a_spoken_turn_is_answered_and_a_barge_in_cuts_the_history():
    async with listening(transcribe) as stt, listening(chat) as llm, listening(synthesise) as tts:
        urls = ("--stt-url", stt.url, "--llm-url", llm.url, "--llm", "m", "--tts-url", tts.url)
        urls += ("--set", "stages.asr.check_speech=false")  # tones stand in for speech
        async with serving_beside(*SCRIPTED, *urls) as server, calling(server.address) as caller:
            caller.microphone.say(tones.speak("count"))
            await caller.next("response.output_audio.delta")
            caller.microphone.say(tones.silence(300))
            caller.microphone.say(tones.speak("stop please"))
            cut = await caller.response()
            answer = await caller.response()
    assert min(stt.touches, llm.touches, tts.touches) >= 2  # each connected as the caller spoke
    assert cut["status_details"]["reason"] == "turn_detected"
    assert words_of(answer).strip() == tones.hear(answer["audio"]) == "you said stop please"
    remembered = llm.bodies[-1]["messages"][-2]["content"].split()
    assert remembered == tones.COUNTING.split()[: len(remembered)]
    assert 0 < len(remembered) <= len(tones.hear(cut["audio"]).split()) + 1 < 20
