"""A server is put to sleep and woken over HTTP."""

import asyncio
import os
import signal

import psutil
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

import duplex
from duplex.gateway.app import Gateway
from tests.support.drowsy import Switch, serving_drowsily
from tests.support.native_caller import calling_natively
from tests.support.serving import SCRIPTED, SCRIPTED_LEAD, hosting, wait_until

KEY = "sesame"
SPEECH = {"model": "tts-1", "input": "red", "voice": "alloy", "response_format": "pcm"}
SEVERAL = pytest.param(2, marks=pytest.mark.slow)


@pytest.fixture(scope="module", params=[1, SEVERAL])
def server(request):
    keys = f"server.gateways={request.param}", "server.open_metrics=true"
    with serving_drowsily(*keys, "pipeline.hang_timeout_s=3", key=KEY) as server:
        yield server
        assert not any(server.metric("stage_deaths_total"))


@pytest.fixture
async def switch(server):
    yield server.switch
    assert (await server.switch.wake()).is_success


def levels(reply):
    assert reply.json()["status"] == "SUCCESS", reply.text
    return {ack["stage"]: ack["level"] for ack in reply.json()["acks"]}


def code(reply):
    return reply.status_code, reply.json()["error"]["code"]


async def answer(caller, text):
    await caller.call.send_text(text)
    return (await caller.next("response_ended"))["text"]


async def check_that_it_answers(server):
    async with calling_natively(server.address, api_key=KEY, speak=False) as caller:
        assert await answer(caller, "red") == "you said red"


async def test_level_1_keeps_the_processes_and_refuses_everyone_until_the_wakeup(server, switch):
    pid = server.pid_of("llm")
    await check_that_it_answers(server)
    for _ in range(2):
        assert levels(await switch.sleep(level=1)) == {"vad": 1, "asr": 1, "llm": 1, "tts": 1}
    health = await switch.health()
    assert (health["code"], health["sleep"]) == (503, "asleep")
    with pytest.raises(duplex.CallError, match="/v1/omni/wakeup") as refusal:
        await check_that_it_answers(server)
    assert refusal.value.code == "server_asleep"
    speech = await switch.request("POST", "/v1/audio/speech", json=SPEECH)
    assert code(speech) == (503, "server_asleep")
    assert server.metric("stage_sleep_level") == [1] * 4

    assert set(levels(await switch.wake()).values()) == {0}
    assert (await switch.wake()).json()["status"] == "SKIPPED"
    assert (await switch.until("awake"))["code"] == 200
    await check_that_it_answers(server)
    assert server.pid_of("llm") == pid


async def test_level_2_ends_the_named_stages_process_and_loads_it_anew(server, switch):
    pid, other = server.pid_of("llm"), server.pid_of("vad")
    await switch.sleep(stage_ids=["llm"], level=1)
    reply = await switch.sleep(stage_ids=[2])
    assert reply.json()["acks"][0] == {
        "status": "SUCCESS",
        "stage_id": 1,
        "stage": "asr",
        "level": 2,
    }
    assert levels(await switch.sleep(stage_ids=["tts"], level=1)) == {"asr": 2, "llm": 2, "tts": 2}
    assert (psutil.pid_exists(pid), psutil.pid_exists(other)) == (False, True)
    assert (await switch.wake(stage_ids=["vad"])).json()["status"] == "SKIPPED"
    for reply in await asyncio.gather(switch.wake(stage_ids=["asr"]), switch.wake(stage_ids=[3])):
        assert levels(reply) == {"asr": 0, "llm": 0, "tts": 0}
    await check_that_it_answers(server)


async def test_sleep_waits_for_a_call_and_a_wakeup_calls_it_off(server, switch):
    async with calling_natively(server.address, api_key=KEY, speak=False) as caller:
        called_off = asyncio.create_task(switch.sleep(level=1))
        await switch.until("draining")
        assert (await switch.wake()).is_success
        assert code(await called_off) == (409, "superseded")

        sleeping = asyncio.create_task(switch.sleep(level=1))
        assert (await switch.until("draining"))["code"] == 503
        with pytest.raises(duplex.CallError, match="put to sleep"):
            await check_that_it_answers(server)
        assert await answer(caller, "green") == "you said green"
        assert not sleeping.done()
    assert set(levels(await sleeping).values()) == {1}


async def test_a_call_that_outlasts_the_drain_is_told_why_it_ends(server, switch):
    async with duplex.connect(server.address, api_key=KEY) as call:
        await call.send_text("hang")
        assert set(levels(await switch.sleep(level=1, drain_s=0.1)).values()) == {1}
        async for event in call:
            if isinstance(event, duplex.events.Rejected):
                break
        assert event.code == "server_asleep"


@pytest.mark.slow
async def test_a_failed_wakeup_gives_its_cause_and_can_be_tried_again(server, switch):
    await switch.sleep(stage_ids=["vad"], level=1)
    with switch.waking("broken"):
        reply = await switch.wake()
        assert code(reply) == (503, "wake_failed")
        assert "stage vad: the GPU is taken" in reply.text
        health = await switch.health()
        assert health["code"] == 503
        assert "GPU" not in health["reason"]
        async with duplex.connect(server.address, api_key=KEY) as call:
            assert "could not be woken" in (await anext(call)).message
    assert (await switch.wake()).is_success
    await check_that_it_answers(server)


@pytest.mark.slow
async def test_a_process_that_is_killed_in_its_sleep_is_loaded_anew(server, switch):
    await switch.sleep(stage_ids=["vad"], level=1)
    os.kill(server.pid_of("vad"), signal.SIGKILL)
    wait_until(lambda: 2 in server.metric("stage_sleep_level"))
    assert levels(await switch.wake(stage_ids=["vad"])) == {"vad": 0}
    await check_that_it_answers(server)


async def test_only_the_key_itself_will_do(switch):
    secret = (await switch.request("POST", "/v1/realtime/client_secrets", json={})).json()["value"]
    for path in "/v1/omni/sleep", "/v1/omni/wakeup":
        for headers in {}, {"Authorization": f"Bearer {secret}"}:
            reply = await switch.request("POST", path, headers=headers)
            assert code(reply) == (401, "invalid_api_key")
    assert "sleep" not in await switch.health()


async def test_a_bad_request_names_its_fault_and_puts_nothing_to_sleep(switch):
    for body, named in [
        ({"stage_ids": ["vad", "tools"]}, "no stage 'tools'; this server has vad (0), asr (1)"),
        ({"stage_ids": [-1]}, "no stage -1"),
        ({"stage_ids": [True]}, "stage_ids"),
        ({"stage_ids": []}, "stage_ids"),
        ({"stage_id": [0]}, "stage_id"),
        ({"level": 0}, "level"),
        ({"drain_s": -1}, "drain_s"),
    ]:
        reply = await switch.sleep(**body)
        assert reply.is_client_error
        assert named in reply.json()["error"]["message"]
    assert "sleep" not in await switch.health()


@pytest.mark.slow
async def test_in_a_mounted_app_with_no_key_no_page_may_ask_and_plain_replicas_are_unloaded():
    keys = {"server.allowed_origins": ["*"], "stages.model.replicas": [{}, {}]}
    app = duplex.create_app(duplex.load_config(SCRIPTED_LEAD[1], keys))
    service = Starlette(routes=[Mount("/voice", app)], lifespan=app.router.lifespan_context)
    async with hosting(service) as address:
        switch = Switch(f"{address}/voice")
        for origin in "https://example.com", f"http://{address}", "null":
            reply = await switch.request("POST", "/v1/omni/sleep", headers={"Origin": origin})
            assert code(reply) == (403, "origin_not_allowed")
        assert levels(await switch.sleep(level=1)) == {"model[0]": 2, "model[1]": 2}
        reply = await switch.request("POST", "/v1/omni/wakeup")
        assert levels(reply) == {"model[0]": 0, "model[1]": 0}


async def test_where_the_routes_are_off_they_say_why():
    gateway = Gateway(duplex.load_config(SCRIPTED[1]), no_sleep_routes="scale down instead")
    async with hosting(Starlette(routes=[Mount("", gateway.app())])) as address:
        reply = await Switch(address).sleep()
    assert code(reply) == (501, "sleep_not_supported")
    assert "scale down instead" in reply.text


@pytest.mark.slow
@pytest.mark.parametrize("gateways", [1, 2])
async def test_a_shutdown_leaves_no_process_and_answers_a_wakeup_under_way(gateways):
    with serving_drowsily(f"server.gateways={gateways}") as server:
        switch = server.switch
        await switch.sleep(level=1)
        processes = server.processes
        with switch.waking("held"):
            waking = asyncio.create_task(switch.wake(stage_ids=["vad"]))
            await asyncio.to_thread(wait_until, lambda: "asked to wake" in str(server.log))
            server.process.terminate()
            assert code(await waking) == (503, "server_draining")
            assert server.process.wait(30) == 0
        assert not any(each.is_running() for each in processes)
        assert [line for line in server.log if line["level"] == "error"] == []
