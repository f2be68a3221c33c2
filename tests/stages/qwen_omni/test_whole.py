"""`duplex serve` with all of Qwen3-Omni's stages, on the dummy's random weights."""

import asyncio
import json
from itertools import product

import httpx
import numpy as np
import pytest

from duplex.config.errors import ConfigError
from duplex.config.loading import load_config
from duplex.session import events
from duplex.stage.payloads import Tool
from tests.recording.recorded import recording_of
from tests.stages.minicpmo.test_whole import next_reply
from tests.support.native_caller import calling_natively
from tests.support.pictures import painted
from tests.support.serving import duplex, serving
from tests.support.speech import SENTENCES, synthesise

CONFIG = """
extends = "qwen3-omni-dummy"
server = { seed = 1, min_headroom = 0 }
session = { holding_phrase = "", apology = "" }
stages.thinker.sampling.max_tokens = 60

[agents.desk]
greeting = "Hi."
voice = "aiden"
"""
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("omni")


@pytest.fixture(scope="module")
def server(folder):
    (config := folder / "omni.toml").write_text(CONFIG)
    with serving("--config", config, "--record", folder) as server:
        yield server


@pytest.mark.parametrize(
    ("name", "processes", "devices"),
    [
        ("qwen3-omni", 4, {"cuda"}),
        ("qwen3-omni-dummy", 2, {"cpu"}),
        ("qwen3-omni-1gpu", 2, {"cuda"}),
        ("qwen3-omni-2gpu", 3, {"cuda:0", "cuda:1"}),
    ],
)
def test_the_bundled_configs_are_sound(name, processes, devices):
    config = load_config(name, {"session.greeting": "Hello."})
    assert len({stage.process or key for key, stage in config.stages.items()}) == processes
    assert {stage.device for key, stage in config.stages.items() if key != "vad"} == devices
    assert config.abilities.hears
    assert config.abilities.sees
    assert config.voice_names() == ["ethan", "chelsie", "aiden"]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("stages.thinker.cache_tokens", 100, "cache_tokens must be at least context_tokens"),
        ("stages.thinker.picture_tokens", 3, ">= 32"),
        ("stages.talker.quantization", "fp16", "is for float32 on the cpu"),
        ("session.voice", "tina", "not one of stages.thinker.voices"),
    ],
)
def test_keys_that_cannot_work_are_refused_before_loading(key, value, message):
    with pytest.raises(ConfigError, match=message):
        load_config("qwen3-omni", {key: value})


@pytest.mark.slow
async def test_callers_who_show_a_picture_together_are_answered_in_their_own_voices(server):
    async def call(voice):
        async with calling_natively(server.address, voice=voice, max_tokens=4) as caller:
            shown = events.ImageFile(painted())
            await caller.call.send(events.AddItem("user", "What is it?", images=(shown,)))
            await caller.call.send(events.Respond())
            return await next_reply(caller)

    first, twin, other = await asyncio.gather(*map(call, ("chelsie", "chelsie", "aiden")))
    assert first["text"] == twin["text"] == other["text"] != ""
    assert np.abs(first["audio"]).max() > 0.01
    np.testing.assert_allclose(first["audio"], twin["audio"], atol=2e-4)
    length = min(len(first["audio"]), len(other["audio"]))
    assert np.abs(first["audio"][:length] - other["audio"][:length]).max() > 1e-3


@pytest.mark.slow
async def test_speech_over_a_reply_stops_it_and_is_answered_and_the_call_replays(server, folder):
    text = "One two three four five six seven eight nine ten eleven twelve thirteen fourteen."
    interruption = synthesise(SENTENCES[1])
    async with calling_natively(server.address, max_tokens=4) as caller:
        session = (await caller.next("opened"))["session_id"]
        await caller.call.send(events.Respond(say=text))
        await caller.next("audio_delta")
        caller.microphone.say(interruption)
        first, second = await next_reply(caller), await next_reply(caller)
    assert first["status"] == "cancelled"
    assert text.startswith(first["text"])
    assert len(first["text"]) < len(text)
    assert second["status"] != "cancelled"
    assert second["cached_tokens"] > 0
    assert np.abs(second["audio"]).max() > 0.01
    path = await recording_of(session, folder)
    assert "did the same" in duplex("replay", path, "--check").stdout


@pytest.mark.slow
async def test_speech_over_the_models_own_reply_cuts_it_and_is_answered(server):
    interruption = synthesise(SENTENCES[1])
    settings = {"instructions": "Go on.", "sampling": {"seed": 7}}  # the dummy then says 28 words
    async with calling_natively(server.address, max_tokens=12, **settings) as caller:
        await caller.call.send(events.AddItem("user", "Tell me a story."))
        await caller.call.send(events.Respond(max_tokens=60))
        await caller.next("audio_delta")
        caller.microphone.say(interruption)
        first, second = await next_reply(caller), await next_reply(caller)
    assert first["status"] == "cancelled"
    assert second["cached_tokens"] > len("Tell me a story.")
    assert second["audio_tokens"] > 0
    assert np.abs(second["audio"]).max() > 0.01


@pytest.mark.slow
async def test_a_tool_is_called_in_silence_and_its_result_is_answered_aloud(server):
    tools = [Tool("weather", "Gives the weather.", CITY)]
    async with calling_natively(server.address, tools=tools) as caller:
        await caller.call.send(events.AddItem("user", "Is it cold?"))
        await caller.call.send(events.Respond(tool_choice="required"))
        made = (await caller.next("output_added"))["item"]
        assert (made["name"], json.loads(made["text"])) == ("weather", {"city": "Oslo"})
        assert len((await next_reply(caller))["audio"]) == 0
        await caller.call.send(events.AddItem("tool_result", "Snow.", call_id=made["call_id"]))
        await caller.call.send(events.Respond(max_tokens=4))
        assert np.abs((await next_reply(caller))["audio"]).max() > 0.01


@pytest.mark.slow
async def test_an_agent_greets_its_caller(server):
    async with calling_natively(server.address, model="desk") as caller:
        reply = await next_reply(caller)
    assert reply["text"] == "Hi."
    assert np.abs(reply["audio"]).max() > 0.01


@pytest.mark.slow
def test_the_speech_route_says_a_given_text(server):
    asked = {"model": "tts-1", "input": "Hello.", "voice": "chelsie", "response_format": "pcm"}
    url = f"http://{server.address}/v1/audio/speech"
    answer = httpx.post(url, json=asked, trust_env=False, timeout=60)
    assert answer.status_code == 200
    assert len(answer.content) > 2 * 1920 * len("Hello.")
    asked["input"] = "x" * 1025
    answer = httpx.post(url, json=asked, trust_env=False, timeout=60)
    assert answer.status_code == 400
    assert "up to 1024 tokens" in answer.text


@pytest.mark.slow
def test_check_finds_that_each_stage_answers_the_same_in_a_batch(tmp_path):
    keys = [f"stages.{stage}.batch_size=2" for stage in ("thinker", "talker", "code2wav")]
    keys += ["stages.talker.budget={frames_per_token=1, spare_frames=2}", "server.max_sessions=2"]
    keys += ['session.holding_phrase=""', 'session.apology=""']
    sets = (word for key in keys for word in ("--set", key))
    ran = duplex("check", "--config", "qwen3-omni-dummy", *sets, cwd=tmp_path)
    passed = {tuple(line.split()[1:3]) for line in ran.stdout.splitlines() if line[:3] == "ok "}
    stages, steps = ("thinker", "talker", "code2wav"), ("load", "jobs", "batch")
    assert passed >= {*product(stages, steps), ("pipeline", "start")}, ran.stdout + ran.stderr


@pytest.mark.slow
def test_load_measures_it(server, tmp_path):
    url, saved = f"ws://{server.address}/v1/duplex", tmp_path / "load.json"
    ran = duplex("load", "--url", url, "--callers", 3, "--seconds", 10, "--json", saved)
    assert saved.exists(), ran.stdout + ran.stderr
    [run] = json.loads(saved.read_text())["runs"]
    assert run["summary"]["replies"] > 0, ran.stdout
    assert not any(run["summary"][key] for key in ("refusals", "disconnections", "errors"))
