"""A server with two gateways loses one, or its supervisor, or is told to stop."""

import asyncio
import contextlib
import json
import signal
import ssl

import psutil
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

import duplex
from duplex import events
from duplex.recording.reader import read_recording
from tests.support.caller import calling, words_of
from tests.support.certificates import self_signed
from tests.support.receiver import receiving
from tests.support.serving import SCRIPTED, serving, wait_until

pytestmark = pytest.mark.slow

TWO = (*SCRIPTED, "--set=server.gateways=2")


async def next_of(call, kind):
    async with asyncio.timeout(60):
        return await anext(event async for event in call if isinstance(event, kind))


async def ask(call, text):
    await call.send_text(text)
    return await next_of(call, events.ResponseEnded)


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def have_ended(processes):
    with contextlib.suppress(psutil.NoSuchProcess):
        return all(not each.is_running() or each.status() == "zombie" for each in processes)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_gateway_takes_only_its_own_calls_which_are_reported_and_restored(tmp_path, blow):
    async with receiving() as receiver, contextlib.AsyncExitStack() as stack:
        keys = f"--set=agents.desk.report_url={receiver.url}", f"--set=server.outbox={tmp_path}/o"
        server = stack.enter_context(serving(*TWO, *keys))
        async with duplex.connect(server.address, model="desk", speak=False) as call:
            await ask(call, "my name is ada")
            await until(lambda: b"ada" in (call._restore_point.snapshot or b""))
            victim = server.gateway_of(call._socket.transport)
            victim.send_signal(signal.SIGSTOP)
            async with calling(server.address) as spared:
                victim.send_signal(blow)
                restored = await next_of(call, events.Restored)
                assert restored.items[0].text == "my name is ada"
                assert (await ask(call, "red")).text == "you said red"
                await spared.type("blue")
                assert words_of(await spared.response()) == "you said blue"
                cut = (await receiver.next()).report
                assert cut["ended"] == "server_error"
                assert cut["transcript"][0]["text"] == "my name is ada"
                await until(lambda: server.metric("gateway_up") == [1, 1])
                assert sorted(server.metric("gateway_deaths_total")) == [0, 1]
                assert server.metric("sessions") == [2]
                assert server.metric("sessions_opened_total") == [3]
        assert (await receiver.next()).report["ended"] == "caller_hung_up"
        await until(lambda: server.metric("reports_pending") == [0])
        assert receiver.deliveries.empty()


async def test_a_stages_death_reaches_every_gateway_and_nothing_outlives_the_supervisor():
    with serving(*TWO) as server:
        async with duplex.connect(server.address) as one, duplex.connect(server.address) as other:
            for call in (one, other):
                await call.send_text("hang")
                await next_of(call, events.ResponseStarted)
            psutil.Process(server.pid_of("llm")).kill()
            for call in (one, other):
                assert "killed by signal 9" in (await next_of(call, events.ResponseEnded)).reason
        processes = server.processes
        psutil.Process(server.gateways[1]).suspend()
        server.process.kill()
        await until(lambda: have_ended(processes))


async def test_all_gateways_drain_together_and_finish_their_recordings(tmp_path):
    with serving(*TWO, "--record", tmp_path / "calls") as server:
        processes = server.processes
        async with duplex.connect(server.address, speak=False) as call:
            server.process.terminate()
            await until(lambda: server.health().status_code == 503)
            with pytest.raises(duplex.CallError, match="shutting down"):
                async with duplex.connect(server.address):
                    pass
            assert (await ask(call, "red")).text == "you said red"
        assert await asyncio.to_thread(server.process.wait, 30) == 0
        assert have_ended(processes)
        assert [line for line in server.log if line["level"] == "error"] == []
    [path] = (tmp_path / "calls").iterdir()
    assert read_recording(path).steps[-1].input["type"] == "close"


async def test_gateways_serve_tls_and_say_goodbye_at_ctrl_c(tmp_path):
    cert, key = self_signed(tmp_path)
    with serving(*TWO, "--tls-cert", cert, "--tls-key", key) as server:
        trust, url = ssl.create_default_context(cafile=cert), f"wss://{server.address}/v1/realtime"
        with pytest.raises(Exception, match=r"HTTP response|reset"):
            await connect(url.replace("wss", "ws"), proxy=None)
        async with connect(url, ssl=trust, proxy=None) as socket:
            assert json.loads(await socket.recv())["type"] == "session.created"
            server.process.send_signal(signal.SIGINT)
            with pytest.raises(ConnectionClosed, match="1012"):
                await socket.recv()
        assert await asyncio.to_thread(server.process.wait, 30) == 0
        assert [line for line in server.log if line["level"] == "error"] == []
