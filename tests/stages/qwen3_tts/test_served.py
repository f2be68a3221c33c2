"""`duplex serve` with Qwen3-TTS's stages, on random weights, as the voice of a scripted cascade."""

import asyncio
import base64
import json
import re

import httpx
import numpy as np
import pytest
from openai import AsyncOpenAI

from duplex.audio.files import read_audio, write_wav
from duplex.audio.formats import from_pcm16
from duplex.session import events
from tests.recording.recorded import recording_of
from tests.stages.qwen3_tts import speaking
from tests.stages.qwen3_tts.speaking import CLIP, TRANSCRIPT, said, voiced
from tests.support import tones
from tests.support.native_caller import calling_natively
from tests.support.serving import duplex, serving
from tests.support.turnless_callers import calling_live

pytestmark = pytest.mark.slow

CONFIG = """
extends = "qwen3-tts-dummy"
server = { seed = 1, min_headroom = 0 }
session = { turn_detection = "silence", holding_phrase = "", apology = "" }

[stages]
vad.kind = "tests.support.scripted:Vad"
asr.kind = "tests.support.scripted:Asr"
llm.kind = "tests.support.scripted:Llm"
tts = { task_type = "Base", seed = 3, voices.ada.clip = "CLIP" }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3-tts")
    write_wav(folder / "ada.wav", tones.speak("hello ada thank you"), 24_000)
    (folder / "config.toml").write_text(CONFIG.replace("CLIP", str(folder / "ada.wav")))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving("--config", folder / "config.toml", "--record", folder / "calls") as server:
        yield server


@pytest.fixture(scope="module")
def expected(folder):
    """What the stages say by themselves, with nothing else in their batch."""
    talker = speaking.talker(
        task_type="Base", seed=3, voices={"ada": {"clip": str(folder / "ada.wav")}}
    )
    codec = speaking.codec()
    return lambda text, **voice: (
        voiced(codec, said(talker, text, speaking.Voice(**voice)).outputs).sound
    )


async def next_reply(caller):
    ended = await caller.next("response_ended")
    deltas = [d for d in caller.all("audio_delta") if d["response_id"] == ended["response_id"]]
    return ended | {"audio": from_pcm16(b"".join(delta["audio"] for delta in deltas))}


async def test_callers_who_ask_together_each_hear_their_own_voice_and_language(server, expected):
    async def call(clip=b"", transcript="", language=None):
        async with calling_natively(server.address, language=language) as caller:
            if clip:
                await caller.call.send(events.CloneVoice(clip, transcript))
            await caller.call.send(events.AddItem("user", "red green blue please"))
            await caller.call.send(events.Respond())
            return await next_reply(caller)

    voices = [{}, {"language": "de"}, {"clip": CLIP}, {"clip": CLIP, "transcript": TRANSCRIPT}]
    replies = await asyncio.gather(*(call(**voice) for voice in voices))
    assert len({reply["audio"].tobytes() for reply in replies}) == len(voices)
    for reply, voice in zip(replies, voices, strict=True):
        assert reply["status"] == "completed"
        assert "red green blue please" in reply["text"]
        np.testing.assert_allclose(reply["audio"], expected(reply["text"], **voice), atol=2e-4)


async def test_a_realtime_client_gives_a_clip_with_its_transcript(server, folder, expected):
    write_wav(path := folder / "mine.wav", from_pcm16(CLIP), 24_000)
    voice = {"audio": base64.b64encode(path.read_bytes()).decode(), "transcript": TRANSCRIPT}
    client = AsyncOpenAI(api_key="none", websocket_base_url=f"ws://{server.address}/v1")
    audio = text = None
    async with asyncio.timeout(60), client, client.realtime.connect(model="any") as link:
        await link.session.update(
            session={"type": "realtime", "audio": {"output": {"voice": voice}}}
        )
        content = [{"type": "input_text", "text": "red"}]
        await link.conversation.item.create(
            item={"type": "message", "role": "user", "content": content}
        )
        await link.response.create()
        async for event in link:
            if event.type == "response.output_audio.delta":
                audio = (audio or b"") + base64.b64decode(event.delta)
            elif event.type == "response.done":
                text = event.response.output[0].content[0].transcript
                break
    np.testing.assert_allclose(
        from_pcm16(audio), expected(text, clip=CLIP, transcript=TRANSCRIPT), atol=2e-4
    )


async def test_a_live_client_gives_a_clip_with_its_transcript(server, folder, expected):
    write_wav(path := folder / "live.wav", from_pcm16(CLIP), 24_000)
    voice = {"audio": base64.b64encode(path.read_bytes()).decode(), "transcript": TRANSCRIPT}
    async with calling_live(server.address) as caller:
        await caller.start(audio={"output": {"voice": voice}})
        await caller.say("red")
        await caller.until(lambda: caller.text.endswith("red"))
        sound = np.concatenate(caller.frames)
    wanted = expected(caller.text.strip(), clip=CLIP, transcript=TRANSCRIPT)
    np.testing.assert_allclose(np.trim_zeros(sound)[:960], np.trim_zeros(wanted)[:960], atol=2e-4)


def test_the_call_command_gives_a_clip_with_its_transcript(server, folder, expected):
    write_wav(folder / "clip.wav", from_pcm16(CLIP), 24_000)
    write_wav(folder / "in.wav", tones.speak("red"), 24_000)
    voice = "--voice-clip", "clip.wav", "--voice-transcript", TRANSCRIPT
    ran = duplex("call", "in.wav", "--url", f"ws://{server.address}", *voice, cwd=folder)
    [text] = re.findall("Agent: +(.+)", ran.stdout)
    wanted = expected(text, clip=CLIP, transcript=TRANSCRIPT)
    np.testing.assert_allclose(read_audio(folder / "reply.wav", 24_000), wanted, atol=3e-4)


def test_the_speech_route_streams_it(server, expected):
    body = {"input": "Good morning.", "voice": "ada", "speed": 1.25, "response_format": "pcm"}
    answer = httpx.post(
        f"http://{server.address}/v1/audio/speech", json=body, trust_env=False, timeout=60
    )
    wanted = expected("Good morning.", speed=1.25)
    np.testing.assert_allclose(from_pcm16(answer.content), wanted, atol=2e-4)


async def test_a_barge_in_keeps_what_was_heard_and_the_call_replays(server, folder):
    text = "This reply is so long that nobody would wait for the end of it. " * 3
    async with calling_natively(server.address) as caller:
        session = (await caller.next("opened"))["session_id"]
        await caller.call.send(events.Respond(say=text))
        await caller.next("audio_delta")
        caller.microphone.say(tones.speak("red green blue please"))
        first, second = await next_reply(caller), await next_reply(caller)
    assert (first["status"], second["status"]) == ("cancelled", "completed")
    assert text.startswith(first["text"])
    assert len(first["text"]) < len(text) / 2
    assert np.abs(second["audio"]).max() > 0.01
    path = await recording_of(session, folder / "calls")
    assert "did the same" in duplex("replay", path, "--check").stdout


def test_load_measures_it(server, folder):
    (questions := folder / "questions").mkdir()
    write_wav(questions / "red.wav", tones.speak("red"), 24_000)
    url, saved = f"ws://{server.address}/v1/duplex", folder / "load.json"
    ran = duplex(
        "load", "--url", url, "--callers", 3, "--seconds", 6, "--audio", questions, "--json", saved
    )
    assert saved.exists(), ran.stdout + ran.stderr
    [run] = json.loads(saved.read_text())["runs"]
    assert run["summary"]["replies"] > 0, ran.stdout
    assert not any(run["summary"][key] for key in ("refusals", "disconnections", "errors"))


def test_check_passes_its_stages(folder):
    # The scripted recogniser hears only tones, and this one hears a question in any sound.
    keys = "--set", "server.max_sessions=2", "--set", "stages.asr.kind=benchmarks.instant:Asr"
    ran = duplex("check", "--config", folder / "config.toml", *keys, "--out", folder / "check.md")
    assert ran.returncode == 0, ran.stdout
    for check in "tts +batch", "codec +batch", "pipeline +call":
        assert re.search(f"^ok +{check}", ran.stdout, re.MULTILINE), ran.stdout
