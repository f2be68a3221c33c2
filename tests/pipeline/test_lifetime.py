import asyncio
import json
import os
import signal
import socket
from pathlib import Path
from unittest import mock

import psutil
import pytest
from websockets.asyncio.client import connect

from tests.support import tones
from tests.support.caller import calling, words_of
from tests.support.drowsy import Switch
from tests.support.serving import SCRIPTED, duplex, serving, wait_until


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A test can hold up the loading of its language model."""
    folder = tmp_path_factory.mktemp("gate")
    with (
        mock.patch.dict(os.environ, DROWSY_FOLDER=str(folder)),
        serving(*SCRIPTED, "--set=stages.llm.kind=tests.support.drowsy:Llm") as server,
    ):
        server.switch = Switch(server.address, folder)
        yield server


async def test_a_killed_stage_fails_the_reply_in_flight_and_is_restarted(server):
    async with calling(server.address) as caller:
        await caller.type("hang")
        await caller.next("response.created")
        victim = server.pid_of("llm")
        with server.switch.waking("held"):  # or it might be back before health is asked
            os.kill(victim, signal.SIGKILL)
            await caller.next("response.output_audio.delta")  # of the apology
            health = server.health()
        assert health.status_code == 503
        assert "stage llm" in health.json()["reason"]
        failed = await caller.response()
        assert "stage llm was killed by signal 9" in failed["status_details"]["error"]["message"]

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


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


@pytest.mark.parametrize("lanes", [pytest.param(1, marks=pytest.mark.slow), 2])
async def test_a_stage_that_is_stuck_in_a_step_is_restarted(lanes):
    options = ["pipeline.hang_timeout_s=2", "stages.tts.kind=tests.pipeline.stuck:Tts"]
    options += [f"stages.{stage}.lanes={lanes}" for stage in ("asr", "tts")]
    with serving(*SCRIPTED, *(f"--set={option}" for option in options)) as server:
        victim, bystander = server.pid_of("tts"), server.pid_of("vad")
        async with calling(server.address) as caller, calling(server.address) as other:
            await other.type("count")  # with two callers at work, steps run in the lanes
            await other.next("response.output_audio.delta")
            await caller.type("stick")
            failed = await caller.response()
            assert "tts hung for 2 s" in failed["status_details"]["error"]["message"]
            await caller.type("red", output_modalities=["text"])
            assert words_of(await caller.response()).endswith("red")
        await until(lambda: server.health().status_code == 200)
        assert server.pid_of("tts") != victim
        assert not psutil.pid_exists(victim)
        assert server.pid_of("vad") == bystander


async def test_a_crash_loop_keeps_health_at_503_though_the_stage_is_warm():
    with serving(*SCRIPTED) as server:
        for _ in range(3):
            await until(lambda: server.health().status_code == 200)
            os.kill(victim := server.pid_of("llm"), signal.SIGKILL)
            await until(lambda victim=victim: server.pid_of("llm") != victim)
        health = server.health()
        assert health.status_code == 503
        assert "crash loop, with 3 deaths in a row: stage llm was killed" in health.json()["reason"]
        async with calling(server.address) as caller:
            await caller.type("red")
            assert words_of(await caller.response()) == "you said red"


async def test_sigterm_refuses_newcomers_and_waits_for_the_calls_to_end():
    with serving(*SCRIPTED) as server:
        async with calling(server.address) as caller:
            server.process.terminate()
            await until(lambda: server.health().status_code == 503)
            assert server.health().json()["reason"] == "the server is shutting down"
            async with connect(f"ws://{server.address}/v1/realtime", proxy=None) as refused:
                assert json.loads(await refused.recv())["error"]["code"] == "server_draining"
                await refused.wait_closed()
            assert refused.close_code == 1013
            caller.microphone.say(tones.speak("hello"))
            assert words_of(await caller.response()) == "you said hello"
        assert server.process.wait(20) == 0
        assert [line["sessions_cut"] for line in server.log if line["event"] == "drained"] == [0]


@pytest.mark.slow
async def test_a_second_sigterm_does_not_wait():
    with serving(*SCRIPTED) as server:
        async with calling(server.address) as caller:
            server.process.terminate()
            await until(lambda: server.health().status_code == 503)
            server.process.terminate()
            await asyncio.wait_for(caller.socket.wait_closed(), 20)
        assert server.process.wait(20) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
async def test_nothing_outlives_the_server(number):
    shared = set(Path("/dev/shm").glob("*"))
    with serving(*SCRIPTED, "--set=stages.llm.process=tts", "--set=server.drain_s=0.2") as server:
        assert server.pid_of("llm") == server.pid_of("tts")
        async with calling(server.address) as caller:
            await caller.type("count")
            await caller.next("response.output_audio.delta")
            processes = server.processes
            server.process.send_signal(number)
            await caller.socket.wait_closed()
        assert caller.socket.close_code == (1006 if number == signal.SIGKILL else 1012)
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
