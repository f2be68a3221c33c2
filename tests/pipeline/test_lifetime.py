import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from tests import tones
from tests.caller import calling, words_of
from tests.serving import SCRIPTED, duplex, serving, wait_until


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def server():
    with serving(*SCRIPTED) as server:
        yield server


async def test_a_killed_stage_fails_the_reply_in_flight_and_is_restarted(server):
    async with calling(server.address) as caller:
        await caller.type("hang")
        await caller.next("response.created")
        victim = server.pid_of("llm")
        os.kill(victim, signal.SIGKILL)
        failed = await caller.response()
        assert "stage llm was killed by signal 9" in failed["status_details"]["error"]["message"]
        health = server.health()
        assert health.status_code == 503
        assert "stage llm" in health.json()["reason"]

        caller.microphone.say(tones.speak("hello"))
        assert words_of(await caller.response()) == "you said hang hello"
        assert server.pid_of("llm") != victim
        assert server.health().status_code == 200


async def test_no_speech_is_lost_while_the_voice_detector_restarts(server):
    async with calling(server.address) as caller:
        caller.microphone.say(tones.speak("red green blue"))
        await caller.next("input_audio_buffer.speech_started")
        os.kill(server.pid_of("vad"), signal.SIGKILL)
        assert words_of(await caller.response()) == "you said red green blue"


async def test_logs_are_json_and_carry_the_session_turn_and_epoch(server):
    async with calling(server.address) as caller:
        await caller.type("red", output_modalities=["text"])
        await caller.response()
        session = caller.events[0]["session"]["id"].removeprefix("sess_")
    [line] = [x for x in server.log if x["event"] == "response ended" and x["session"] == session]
    assert (line["turn"], line["epoch"], line["status"]) == (1, 0, "completed")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
async def test_nothing_outlives_the_server(number):
    shared = set(Path("/dev/shm").glob("*"))
    with serving(*SCRIPTED, "--set", "stages.llm.process=tts") as server:
        assert server.pid_of("llm") == server.pid_of("tts")
        async with calling(server.address) as caller:
            await caller.type("count")
            await caller.next("response.output_audio.delta")
            processes = server.processes
            server.process.send_signal(number)
            await caller.socket.wait_closed()
        assert server.process.wait(20) == (-number if number == signal.SIGKILL else 0)
        assert len(processes) == 4
        wait_until(lambda: all(map(is_gone, processes)))
    assert set(Path("/dev/shm").glob("*")) <= shared


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no model", "stage asr: no model"),
        ("abruptly", "stage asr exited with status 7 while loading"),
    ],
)
def test_a_stage_that_cannot_load_ends_the_server_with_its_reason(fault, message):
    result = duplex("serve", *SCRIPTED, "--port", 0, "--set", f"stages.asr.fails_to_load={fault}")
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, f"duplex: {message}")


def test_a_port_in_use_is_reported_before_any_stage_starts():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = duplex("serve", *SCRIPTED, "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert result.stderr.startswith("duplex: cannot listen on 127.0.0.1")
