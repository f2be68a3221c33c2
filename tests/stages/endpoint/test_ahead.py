"""What is done for a turn while the caller is still speaking."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from duplex import load_config
from duplex.cli import config_options
from duplex.config.errors import ConfigError
from duplex.server.herald import Herald
from duplex.session.core import JobOutput
from duplex.session.events import AppendAudio
from duplex.stage.payloads import Activity
from tests.stages.endpoint.mock import DONE, HANG, OK, chunk, listening, says, status
from tests.stages.llm.openai_chat import HI, RULES, answer, stage_at
from tests.support.serving import SCRIPTED, until


async def connected(stage, endpoint, callers):
    for _ in range(callers):
        stage.expect()
    await until(lambda: len(endpoint.connections) == callers + 1)
    await until(lambda: not stage._primary.endpoint._connecting)


async def test_callers_find_warm_connections_after_the_server_has_closed_the_idle_ones():
    events = chunk("Hello.", "stop") + DONE
    reply = [b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(events), events)]
    async with listening(lambda _: reply, idle_s=60) as endpoint:
        await answer(stage := stage_at(endpoint))
        endpoint.hang_up_idle()
        await until(lambda: not endpoint.connections)
        await connected(stage, endpoint, callers=3)
        await asyncio.gather(*(answer(stage) for _ in range(3)))
    assert endpoint.were_warm == [False, True, True, True]


async def test_warming_requests_grow_with_the_callers_and_not_with_their_square(monkeypatch):
    async with listening() as server:
        endpoint, clock = stage_at(server)._primary.endpoint, SimpleNamespace()
        monkeypatch.setattr("duplex_stages.endpoint.http.time", clock)
        monkeypatch.setattr(endpoint, "_touch", touch := AsyncMock())
        for step in range(20):  # ten callers speak for two periods
            if step == 10:
                touch.reset_mock()
            clock.monotonic = lambda step=step: 100 + step / 4
            endpoint.connect_ahead()
            await asyncio.gather(*endpoint._connecting)
    assert touch.call_count == 2 * 11


async def test_the_request_after_a_cancelled_one_finds_a_warm_connection():
    async with listening(idle_s=60) as endpoint:
        endpoint.scripts = [[OK, HANG], says("Hello.")]
        await connected(stage := stage_at(endpoint), endpoint, callers=1)
        dropped = asyncio.create_task(answer(stage))
        await endpoint.asked.get()
        dropped.cancel()
        await endpoint.hung_up.get()
        await answer(stage)
    assert endpoint.were_warm == [True, True]


@pytest.mark.parametrize("reply", [says("Hello"), [status(503)]])
@pytest.mark.parametrize(("free", "limits"), [(False, []), (True, [1])])
async def test_only_a_free_endpoint_reads_the_history_ahead(free, limits, reply):
    async with listening(lambda _: reply) as endpoint:
        assert await answer(stage_at(endpoint, free=free), RULES, HI, max_tokens=0) == []
    assert [body["max_tokens"] for body in endpoint.bodies] == limits


def test_a_caller_is_announced_all_through_their_speech_and_never_in_silence():
    times = []
    herald = Herald(load_config(SCRIPTED[1]), lambda: times.append(now))
    for now in range(30):
        herald.note(AppendAudio(b""), now, ())
        herald.note(JobOutput(1, Activity(512, [float(10 <= now < 18)])), now, ())
    assert times == [10, 13, 16]


def test_a_local_model_cannot_be_called_free():
    with pytest.raises(ConfigError, match="--llm-free is for an endpoint"):
        config_options.load("cpu", None, {"stages.llm.free": True})
