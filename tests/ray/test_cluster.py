"""The server on a real Ray cluster, with scripted stages."""

import asyncio
import contextlib
import csv
import json
import random
import socket
from importlib.util import find_spec
from pathlib import Path

import httpx
import psutil
import pytest
from websockets.asyncio.client import connect

import duplex
from duplex import events
from tests.ray.cluster import ADDRESS, KEY, cluster, deploy, get, is_confined, replicas
from tests.support.serving import SCRIPTED, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:ray"),
    pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra"),
    pytest.mark.skipif(not is_confined(), reason="runs only under tests/ray/loopback-only"),
]
ONE_PROCESS = {f"stages.{name}.process": "all" for name in ("vad", "asr", "llm", "tts")}
SMALL = ONE_PROCESS | {"server.max_sessions": 2, "server.min_headroom": 0}
TWO = {"min_replicas": 2, "max_replicas": 2}


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    with cluster(
        # On a slow machine, Ray would give up on its proxy as that starts.
        RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S="60",
        RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S="60",
        RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S="1",
        RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S="1",
    ):
        yield


@pytest.fixture
def pair():
    """Two idle replicas with two places each. Those of the last test will do, if it left two."""
    if len(replicas()) != 2:
        redeploy(SMALL, **TWO)
    wait_until(lambda: in_rotation() == 2 and sessions() == [0, 0], 180)
    return replicas()


def redeploy(overrides, **autoscaling):
    from ray import serve

    if replicas():
        serve.delete("default")
    wait_until(lambda: not replicas())
    deploy(SCRIPTED[1], overrides, **autoscaling)


def sessions(addresses=None):
    return [get(address, "/health").json()["sessions"] for address in addresses or replicas()]


def in_rotation():
    """How many replicas HAProxy would send a caller to."""
    with socket.socket(socket.AF_UNIX) as admin:
        admin.connect(str(next(Path.home().glob("*/SOCKET_PATH"))))
        admin.sendall(b"show stat\n")
        rows = [row for row in csv.DictReader(admin.makefile()) if row["type"] == "2"]
    return sum(row["act"] == "1" and row["status"].startswith("UP") for row in rows)


async def until(condition):
    return await asyncio.to_thread(wait_until, condition, 180)


async def calling(stack, address=ADDRESS):
    return await stack.enter_async_context(duplex.connect(address, api_key=KEY))


async def refusal(**options):
    with pytest.raises(duplex.CallError) as refused:
        async with duplex.connect(ADDRESS, **options):
            pass
    return refused.value


async def first(call, kind):
    while not isinstance(event := await anext(call), kind):
        pass
    return event


async def answer(call, text):
    await call.send_text(text)
    async with asyncio.timeout(60):
        return await first(call, events.ResponseEnded)


async def is_answered(call):
    return (await answer(call, "red")).status == "completed"


def realtime(address, key=KEY):
    subprotocols = ["realtime", f"openai-insecure-api-key.{key}"]
    return connect(f"ws://{address}/v1/realtime", subprotocols=subprotocols, max_size=None)


async def test_callers_are_spread_and_a_full_cluster_refuses_the_next(pair):
    async with contextlib.AsyncExitStack() as stack:
        calls = [await calling(stack) for _ in range(2)]
        assert sessions() == [1, 1]
        calls += [await calling(stack) for _ in range(2)]
        assert sessions() == [2, 2]
        await until(lambda: in_rotation() == 0)
        async with asyncio.timeout(60):
            # On a starved machine Ray's standby proxy can be down too, and HAProxy answers 500.
            while "HTTP 500" in str(refused := await refusal(api_key=KEY)):
                await asyncio.sleep(0.1)
        assert refused.code == "server_full"
        assert all(await asyncio.gather(*map(is_answered, calls)))


async def test_callers_go_to_the_replica_with_room_whatever_haproxy_has_counted(pair):
    full, other = pair
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(2):
            await calling(stack, full)
        await until(lambda: in_rotation() == 1)
        for _ in range(2):
            await calling(stack)
        assert sessions([full, other]) == [2, 2]


@pytest.mark.parametrize("chars", [20, 90_000])
async def test_a_secret_minted_on_one_replica_opens_its_preset_on_the_other(pair, chars):
    minting, other = pair
    text = random.Random(0).randbytes(chars // 2).hex()
    tools = [{"type": "function", "name": f"t{n}"} for n in range(128)]
    order = {"session": {"type": "realtime", "instructions": text, "tools": tools}}
    async with httpx.AsyncClient(headers={"api-key": KEY}, timeout=30) as client:
        minted = await client.post(f"http://{minting}/v1/realtime/client_secrets", json=order)
    for address in other, ADDRESS:
        async with realtime(address, minted.json()["value"]) as link:
            session = json.loads(await link.recv())["session"]
        assert (session["instructions"], len(session["tools"])) == (text, 128)


async def test_a_caller_with_no_key_is_refused(pair):
    assert (await refusal()).code == "invalid_api_key"


async def test_sockets_and_stages_are_set_up_as_by_duplex_serve(pair):
    async with realtime(ADDRESS) as link:
        assert not link.protocol.extensions
        await link.recv()
        await link.send(json.dumps({"type": "input_audio_buffer.clear"}) + " " * (17 << 20))
        assert json.loads(await link.recv())["type"] == "input_audio_buffer.cleared"
    for replica in pair.values():
        assert replica.nice() == psutil.Process().nice()
        assert not any("OMP_NUM_THREADS" in stage.environ() for stage in replica.children())


async def test_a_dropped_call_is_kept_for_resuming(pair):
    async with duplex.connect(next(iter(pair)), api_key=KEY) as call:
        call._socket.transport.abort()
        assert await is_answered(call)
        assert sum(sessions()) == 1


async def test_calls_go_on_when_another_replica_is_killed_and_ray_replaces_it(pair):
    async with realtime(ADDRESS) as lost, contextlib.AsyncExitStack() as stack:
        await lost.recv()
        doomed = next(pair[address] for address in pair if sessions([address]) == [1])
        call = await calling(stack)
        stages = doomed.children()
        doomed.kill()
        await lost.wait_closed()
        assert await is_answered(call)
        await until(lambda: len(replicas()) == 2 and in_rotation() == 2)
        assert await is_answered(call)
        assert not any(stage.is_running() and stage.status() != "zombie" for stage in stages)


async def test_a_native_call_goes_on_at_the_other_replica_with_its_history(pair):
    async with duplex.connect(ADDRESS, api_key=KEY) as call, asyncio.timeout(180):
        await answer(call, "blue")
        await until(lambda: b"you said blue" in call._restore_point.snapshot)
        doomed, other = sorted(pair, key=lambda address: sessions([address]), reverse=True)
        pair[doomed].kill()
        restored = await first(call, events.Restored)
        assert [item.text for item in restored.items] == ["blue", "you said blue"]
        assert sessions([other]) == [1]
        assert await is_answered(call)
        await until(lambda: len(replicas()) == 2)


async def test_a_replica_in_a_crash_loop_gets_no_callers_and_is_replaced(pair):
    (address, sick), (healthy, _) = pair.items()

    def kill_stages():
        with contextlib.suppress(psutil.NoSuchProcess):
            # The last one killed may be reaped between these two questions.
            if get(address, "/health").is_success and (stages := sick.children()):
                stages[0].kill()
        return "crash loop" in get(address, "/health").text

    await until(kill_stages)
    await until(lambda: in_rotation() == 1)
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(2):
            await calling(stack)
        assert sessions([healthy]) == [2]
    await until(lambda: len(now := replicas()) == 2 and sick not in now.values())


async def test_replicas_come_with_sessions_and_go_with_them():
    def leads_to_the_empty_one():
        """Between one replica and the other, HAProxy may have nowhere to send a request."""
        return (reply := get(ADDRESS, "/health")).is_success and reply.json()["sessions"] == 0

    quick = {"upscale_delay_s": 0, "downscale_delay_s": 0, "look_back_period_s": 2}
    await asyncio.to_thread(redeploy, SMALL, max_replicas=2, metrics_interval_s=1, **quick)
    assert len(replicas()) == 1
    async with contextlib.AsyncExitStack() as stack:
        calls = [await calling(stack) for _ in range(2)]
        await until(lambda: len(replicas()) == 2 and in_rotation() == 1)
        await until(leads_to_the_empty_one)
        calls += [await calling(stack) for _ in range(2)]
        assert sessions() == [2, 2]
        assert all(await asyncio.gather(*map(is_answered, calls)))
    await until(lambda: len(replicas()) == 1)


async def test_a_rolling_update_lets_calls_finish_and_gives_new_ones_the_new_config(pair):
    def draining():
        return [each for each in calls if "shutting down" in get(each, "/health").text]

    async with contextlib.AsyncExitStack() as stack:
        lines = {
            each: await stack.enter_async_context(contextlib.AsyncExitStack()) for each in pair
        }
        calls = {each: await calling(lines[each], each) for each in pair}
        changed = SMALL | {"session.instructions": "Be new."}
        updating = asyncio.create_task(asyncio.to_thread(deploy, SCRIPTED[1], changed, **TWO))
        while calls:
            address, *_ = await until(draining)
            await until(in_rotation)
            async with duplex.connect(ADDRESS, api_key=KEY) as newcomer:
                assert await is_answered(newcomer)
            assert await is_answered(calls.pop(address))
            assert pair[address].is_running()
            await lines[address].aclose()
        await updating
    await until(lambda: not any(each.is_running() for each in pair.values()))
    async with realtime(ADDRESS) as link:
        assert json.loads(await link.recv())["session"]["instructions"] == "Be new."


async def test_a_call_that_outlasts_the_drain_is_closed_with_1012():
    from ray import serve

    await asyncio.to_thread(redeploy, SMALL | {"server.drain_s": 1})
    async with realtime(ADDRESS) as link:
        await link.recv()
        await asyncio.to_thread(serve.delete, "default")
        await link.wait_closed()
    assert link.close_code == 1012
