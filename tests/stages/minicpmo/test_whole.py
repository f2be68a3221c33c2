"""`duplex serve` with all of MiniCPM-o's stages, on the dummy's random weights."""

import asyncio
import json

import numpy as np
import pytest

from duplex.audio.files import read_audio, write_wav
from duplex.audio.formats import from_pcm16, to_pcm16
from duplex.config.errors import ConfigError
from duplex.config.loading import load_config
from duplex.config.replicas import flatten, replicate
from duplex.recording.reader import read_recording
from duplex.session import events
from tests.recording.recorded import recording_of
from tests.support import tones
from tests.support.native_caller import calling_natively
from tests.support.pictures import painted
from tests.support.serving import duplex, serving
from tests.support.speech import SENTENCES, synthesise

CLIPS = to_pcm16(tones.speak("red green blue please")), to_pcm16(tones.speak("hello ada thank you"))
DUMMY = ("--config", "minicpmo-dummy", "--set", "server.min_headroom=0")


def taking_turns():
    """The dummy's stages, in `minicpmo-turns`."""
    keys = {"random_weights_seed": 0, "device": "cpu", "threads": 1}
    sets = [
        f"stages.{s}.{k}={v}" for s in ("thinker", "talker", "code2wav") for k, v in keys.items()
    ]
    sets += ["stages.thinker.dtype=float32", "stages.talker.dtype=float32"]
    sets += ["server.seed=1", "server.min_headroom=0"]
    return "--config", "minicpmo-turns", *(word for each in sets for word in ("--set", each))


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return tmp_path_factory.mktemp("recordings")


@pytest.fixture(scope="module")
def leading(recordings):
    replicas = "stages.code2wav.replicas=[{}, {}]"
    with serving(*DUMMY, "--set", replicas, "--record", recordings) as server:
        yield server


@pytest.fixture(scope="module")
def answering(recordings):
    with serving(*taking_turns(), "--record", recordings) as server:
        yield server


async def next_reply(caller):
    ended = await caller.next("response_ended")
    deltas = [d for d in caller.all("audio_delta") if d["response_id"] == ended["response_id"]]
    return ended | {"audio": from_pcm16(b"".join(delta["audio"] for delta in deltas))}


def assert_same_words_in_two_voices(first, twin, other):
    assert [each["status"] for each in (first, twin, other)] == ["completed"] * 3
    assert first["text"].strip()
    assert first["text"] == twin["text"]
    assert np.abs(first["audio"]).max() > 0.01
    np.testing.assert_allclose(first["audio"], twin["audio"], atol=2e-4)
    length = min(len(first["audio"]), len(other["audio"]))
    assert np.abs(first["audio"][:length] - other["audio"][:length]).max() > 1e-3


@pytest.mark.parametrize(
    ("name", "processes", "devices"),
    [
        ("minicpmo", 4, {"cuda"}),
        ("minicpmo-turns", 4, {"cuda"}),
        ("minicpmo-dummy", 4, {"cpu"}),
        ("minicpmo-1gpu", 2, {"cuda"}),
        ("minicpmo-2gpu", 5, {"cuda:0", "cuda:1"}),
    ],
)
def test_the_bundled_configs_are_sound(name, processes, devices):
    config = load_config(name)
    stages = flatten(replicate(config.stages))
    assert len({stage.process or key for key, stage in stages.items()}) == processes
    assert {stage.device for key, stage in stages.items() if key != "vad"} == devices
    assert config.abilities.clones
    assert config.abilities.hears == (config.abilities.lead is None) == ("turns" in name)


def test_a_greeting_that_could_never_be_spoken_is_refused_at_start():
    with pytest.raises(ConfigError, match=r"session\.greeting: .* exact text"):
        load_config("minicpmo-turns", {"session.greeting": "Hello."})


@pytest.mark.slow
async def test_callers_on_two_replicas_hear_what_their_seeds_and_voices_give(leading):
    async def call(clip):
        settings = {"voice_clip": clip, "sampling": {"seed": 0}}
        async with calling_natively(leading.address, **settings) as caller:
            reply = await next_reply(caller)
            await caller.next("audio_delta")  # it listens, and then speaks again
            return reply

    assert_same_words_in_two_voices(*await asyncio.gather(*map(call, (CLIPS[0], *CLIPS))))
    assert leading.pid_of("code2wav[0]") != leading.pid_of("code2wav[1]")
    assert any("noise" in line["event"] for line in leading.log)


@pytest.mark.slow
async def test_speech_over_the_model_stops_it_and_the_call_replays(leading, recordings):
    speech = synthesise(SENTENCES[2])
    async with calling_natively(leading.address, sampling={"seed": 1}) as caller:  # 7 s of talk
        session = (await caller.next("opened"))["session_id"]
        await caller.next("audio_delta")
        caller.microphone.say(speech)
        assert (await next_reply(caller))["status"] == "cancelled"
        while (reply := await next_reply(caller))["status"] != "completed":
            assert reply["status"] == "cancelled"
        assert np.abs(reply["audio"]).max() > 0.01
    path = await recording_of(session, recordings)
    assert "did the same" in duplex("replay", path, "--check").stdout


@pytest.mark.slow
async def test_a_camera_is_seen_second_by_second_and_the_call_replays(leading, recordings):
    async with calling_natively(leading.address, sampling={"seed": 0}) as caller:
        opened = await caller.next("opened")
        await caller.call.send_picture(painted("red", (1280, 720)))
        await caller.next("audio_delta")
        await caller.call.send_picture(painted("blue", (480, 640), "PNG"))
        reply = await next_reply(caller)
        await caller.next("audio_delta")
    assert opened["sees"]
    assert reply["status"] == "completed"
    path = await recording_of(opened["session_id"], recordings)
    fed = [each.get("payload", {}) for step in read_recording(path).steps for each in step.effects]
    assert [each["image"]["width"] for each in fed if "image" in each] == [1280, 480]
    assert "did the same" in duplex("replay", path, "--check").stdout


@pytest.mark.slow
async def test_an_answer_depends_on_the_picture_and_the_call_replays(answering, recordings):
    async def call(colour):
        settings = {"speak": False, "max_tokens": 16, "sampling": {"seed": 0}}
        async with calling_natively(answering.address, **settings) as caller:
            session = (await caller.next("opened"))["session_id"]
            await caller.call.send_picture(painted(colour, (640, 480)))
            await caller.call.send_text("What is it?")
            return await next_reply(caller) | {"session": session}

    red, twin, blue = await asyncio.gather(*map(call, ("red", "red", "blue")))
    assert red["image_tokens"] == 3 * 64
    assert twin["text"] == red["text"] != blue["text"]
    path = await recording_of(red["session"], recordings)
    assert "did the same" in duplex("replay", path, "--check").stdout


@pytest.mark.slow
async def test_callers_who_ask_together_are_answered_in_their_own_voices(answering):
    async def call(clip):
        async with calling_natively(answering.address, voice_clip=clip) as caller:
            await caller.call.send(events.AddItem("user", "Hello?"))
            await caller.call.send(events.Respond())
            return await next_reply(caller)

    assert_same_words_in_two_voices(*await asyncio.gather(*map(call, (CLIPS[0], *CLIPS))))


@pytest.mark.slow
def test_call_gets_its_answer_though_no_transcript_comes(answering, tmp_path):
    write_wav(tmp_path / "in.wav", synthesise(SENTENCES[0]), 24000)
    url = f"ws://{answering.address}"
    result = duplex("call", "in.wav", "--url", url, "--voice-clip", "in.wav", cwd=tmp_path)
    assert result.stdout.startswith("Agent:"), result.stderr
    assert np.abs(read_audio(tmp_path / "reply.wav", 24000)).max() > 0.01


@pytest.mark.slow
async def test_a_written_reply_has_no_audio(answering):
    async with calling_natively(answering.address, speak=False) as caller:
        await caller.call.send(events.AddItem("user", "Hello?"))
        await caller.call.send(events.Respond())
        reply = await next_reply(caller)
    assert (reply["status"], len(reply["audio"])) == ("completed", 0)
    assert reply["text"].strip()


@pytest.mark.slow
async def test_speech_over_a_reply_is_answered_and_the_call_replays(answering, recordings):
    question, interruption = map(synthesise, SENTENCES[:2])
    async with calling_natively(answering.address) as caller:
        session = (await caller.next("opened"))["session_id"]
        caller.microphone.say(question)
        await caller.next("audio_delta")
        caller.microphone.say(interruption)
        first, second = await next_reply(caller), await next_reply(caller)
    assert (first["status"], second["status"]) == ("cancelled", "completed")
    assert np.abs(second["audio"]).max() > 0.01
    path = await recording_of(session, recordings)
    assert "did the same" in duplex("replay", path, "--check").stdout


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["leading", "answering"])
def test_load_measures_it(request, mode, tmp_path):
    url, saved = f"ws://{request.getfixturevalue(mode).address}/v1/duplex", tmp_path / "load.json"
    ran = duplex("load", "--url", url, "--callers", 3, "--seconds", 10, "--json", saved)
    assert saved.exists(), ran.stdout + ran.stderr
    [run] = json.loads(saved.read_text())["runs"]
    assert run["model_leads"] == (mode == "leading")
    assert run["summary"]["replies"] > 0, ran.stdout
    assert not any(
        run["summary"][key] for key in ("broken", "refusals", "disconnections", "errors")
    )
