"""OpenAI's HTTP routes, with the real models."""

import numpy as np
import pytest
from openai import AsyncOpenAI

from tests.support import media, speech, tones
from tests.support.caller import calling
from tests.support.serving import serving

pytestmark = pytest.mark.slow


@pytest.fixture
async def sdk(server):
    async with AsyncOpenAI(api_key="unused", base_url=f"http://{server.address}/v1") as sdk:
        yield sdk


async def test_it_transcribes_what_it_says_and_speaks_faster_when_asked(sdk):
    text = speech.SENTENCES[1]
    plain, fast = [
        (
            await sdk.audio.speech.create(model="tts-1", voice="alloy", input=text, speed=speed)
        ).content
        for speed in (1, 2)
    ]
    heard = await sdk.audio.transcriptions.create(model="whisper-1", file=("a.mp3", plain))
    assert speech.word_error_rate([text], [heard.text]) <= 0.12
    assert len(media.played(fast)[1]) < 0.8 * len(media.played(plain)[1])


async def test_a_browsers_recording_has_its_words_at_their_times_and_none_in_its_silences(sdk):
    parts, spans = [], []
    for text, gain, pause_s in zip(speech.SENTENCES, (1, 0.01, 1, 1), (1, 40, 2, 20), strict=True):
        start_s, samples = sum(map(len, parts)) / 16000, speech.synthesise(text, 16000)
        spans.append((start_s, start_s + len(samples) / 16000))
        parts += [gain * samples, tones.cough(1000 * pause_s, 16000) / 1000]
    file = media.recorded(np.concatenate(parts), "webm", "libopus", live=True)
    heard = await sdk.audio.transcriptions.create(
        model="whisper-1", file=("a.webm", file), response_format="verbose_json"
    )
    within = [
        [each.text for each in heard.segments if start - 0.3 < each.start < each.end < end + 0.3]
        for start, end in spans
    ]
    assert sum(map(len, within)) == len(heard.segments), heard.segments
    assert speech.word_error_rate(speech.SENTENCES, ["".join(each) for each in within]) <= 0.12


async def test_another_server_holds_a_call_with_this_ones_recogniser_and_synthesiser(server):
    url = f"http://{server.address}/v1"
    with serving("--stt-url", url, "--tts-url", url, "--set", "server.seed=1") as other:
        async with calling(other.address) as caller:
            caller.microphone.say(speech.synthesise("What is the capital of France?"))
            response = await caller.response()
    assert "Paris" in speech.transcribe(response["audio"])
