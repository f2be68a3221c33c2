import asyncio
import base64

import numpy as np
from openai import AsyncOpenAI
from websockets.asyncio.client import connect

from duplex.audio.formats import from_pcm16, to_pcm16
from tests.support import sounds, speech, tones
from tests.support.caller import TRANSCRIBED, calling, transcribed, words_of
from tests.support.native_caller import calling_natively

# The voice says these clearly. Its "Tokyo" can be heard as another word.
CAPITALS = {"France": "Paris", "Italy": "Rome", "Russia": "Moscow", "Germany": "Berlin"}


def question(country):
    return speech.synthesise(f"What is the capital of {country}?")


async def test_asked_through_the_openai_sdk_it_says_paris(server):
    pcm = to_pcm16(np.concatenate([question("France"), tones.silence(1000)]))
    client = AsyncOpenAI(api_key="unused", base_url=f"http://{server.address}/v1")
    reply = b""
    async with asyncio.timeout(60), client.realtime.connect(model="gpt-realtime") as connection:
        await connection.input_audio_buffer.append(audio=base64.b64encode(pcm).decode())
        async for event in connection:
            if event.type == "response.output_audio.delta":
                reply += base64.b64decode(event.delta)
            elif event.type == "response.done":
                break
    assert "Paris" in speech.transcribe(from_pcm16(reply))


async def test_four_callers_each_get_their_own_answer_beside_one_who_stopped_reading(server):
    async def ask(samples):
        async with calling(server.address) as caller:
            caller.microphone.say(samples)
            return await caller.response()

    questions = [question(country) for country in CAPITALS]
    async with connect(f"ws://{server.address}/v1/realtime") as deaf:
        deaf.transport.pause_reading()
        await deaf.send(
            '{"type": "response.create", "response": {"instructions": "Tell a story."}}'
        )
        responses = await asyncio.gather(*map(ask, questions))
        deaf.transport.abort()
    for capital, response in zip(CAPITALS.values(), responses, strict=True):
        heard = speech.transcribe(response["audio"])
        assert [city for city in CAPITALS.values() if city in heard] == [capital]


async def test_speech_sent_through_the_socket_is_transcribed_well(server):
    clips, said = zip(*speech.labelled_clips(), strict=True)
    heard = [await transcribed(server.address, clip) for clip in clips]
    assert speech.word_error_rate(said, heard) <= 0.12, heard


async def test_a_barge_in_stops_the_reply_and_is_answered(server):
    interruption = question("Japan")
    async with calling(server.address) as caller:
        await caller.type("Describe the ocean in great detail.", instructions="Answer at length.")
        await caller.next("response.output_audio.delta")
        caller.microphone.say(interruption)
        assert (await caller.response())["status_details"]["reason"] == "turn_detected"
        await caller.next(TRANSCRIBED)
        assert "Tokyo" in words_of(await caller.response())


async def test_after_a_barge_in_history_is_within_a_word_of_what_whisper_hears_played(server):
    stop = sounds.trimmed(sounds.parts(sounds.STOPS[0], "en_US-john-medium")[0])
    async with calling_natively(server.address, instructions="You tell long stories.") as caller:
        await caller.call.send_text("Describe the ocean.")
        while (await caller.next("text_delta"))["start_ms"] < 2500:
            pass
        caller.microphone.say(stop)
        by_clock = await caller.next("response_ended")
        played = from_pcm16(caller.played)
        by_ack = await caller.next("truncated")
    heard = speech.transcribe(played).split()
    for history in (by_clock, by_ack):
        assert abs(len(history["text"].split()) - len(heard)) <= 1, (history, heard)
