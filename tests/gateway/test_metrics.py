"""`/metrics`, and admission by what it calls headroom, on a real server with scripted stages."""

import asyncio
import contextlib
import json

import httpx
from prometheus_client.parser import text_string_to_metric_families
from websockets.asyncio.client import connect

from tests.support import tones
from tests.support.caller import calling, words_of
from tests.support.serving import SCRIPTED, serving

SLOW = "--set", "stages.tts.batch_size=1", "--set", "stages.tts.step_s=0.25"
# With no stock phrases to time, the server starts with no estimate of what a caller costs.
NO_PHRASES = "--set", "session.apology=", "--set", "session.holding_phrase="


def scrape(server):
    text = httpx.get(f"http://{server.address}/metrics", trust_env=False).text
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {(s.name.removeprefix("duplex_"), *s.labels.values()): s.value for s in samples}


async def test_a_call_with_a_barge_in_and_a_refused_caller_are_counted():
    with serving(*SCRIPTED, "--set", "server.max_sessions=1") as server:
        async with calling(server.address) as caller:
            caller.microphone.say(tones.speak("count"))
            await caller.next("response.output_audio.delta")
            caller.microphone.say(tones.speak("stop"))
            await caller.response()
            await caller.response()
            async with connect(f"ws://{server.address}/v1/realtime") as refused:
                await refused.wait_closed()
            metrics = scrape(server)
    expected = {
        ("sessions",): 1,
        ("refusals_total", "sessions"): 1,
        ("turns_total", "words"): 2,
        ("responses_total", "completed"): 1,
        ("interruptions_total",): 1,
        ("first_audio_seconds_count",): 2,
        ("turn_stage_seconds_count", "asr"): 2,
        ("stage_up", "tts"): 1,
    }
    assert metrics.items() >= expected.items()
    assert metrics["speculation_hits_total",] <= metrics["speculations_total",]
    assert metrics["batch_size_sum", "tts"] >= metrics["step_seconds_count", "tts"] > 0
    assert metrics["loop_lag_seconds_count",] > 0
    assert ("ring_bytes", "llm", "tts") in metrics


async def test_a_slow_server_refuses_a_crowd_before_anyone_has_spoken():
    phrases = "--set", "session.apology=red", "--set", "session.holding_phrase="
    keys = "--set", "stages.tts.computes=true", "--set", "server.min_headroom=0.6"
    with serving(*SCRIPTED, *SLOW, *phrases, *keys) as server:
        async with contextlib.AsyncExitStack() as calls:
            url, greetings = f"ws://{server.address}/v1/realtime", []
            for _ in range(6):
                socket = await calls.enter_async_context(connect(url))
                greetings.append(json.loads(await socket.recv()))
            assert greetings[0]["type"] == "session.created"
            assert "leave no time" in greetings[-1]["error"]["message"]
            assert scrape(server)["places",] < 6


async def test_a_crowded_server_refuses_newcomers_and_keeps_its_calls():
    with serving(*SCRIPTED, *SLOW, *NO_PHRASES, "--set", "server.min_headroom=0.97") as server:
        async with calling(server.address) as first, calling(server.address) as second:
            for caller in (first, second):
                await caller.type("one two three four five six")
            async with asyncio.timeout(30):
                while scrape(server)["headroom",] > 0.93:
                    await asyncio.sleep(0.1)
            async with connect(f"ws://{server.address}/v1/realtime") as refused:
                assert "leave no time" in json.loads(await refused.recv())["error"]["message"]
            assert words_of(await first.response()) == "you said one two three four five six"
