"""Two gateways in one process hand requests to each other."""

import asyncio
import contextlib
from functools import partial

import httpx
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.routing import Route

from duplex.gateway import peers
from duplex.gateway.peers import AtHolder, Peers, serve_relayed
from duplex.ipc.streams import Door
from duplex.server.holds import Holds


def app_of(number, own):
    async def answer(request):
        return JSONResponse([number, request.headers["host"], len(await request.body())])

    at_holder = Middleware(AtHolder, own, lambda client: client.path_params["id"])
    return Starlette(routes=[Route("/{id}", answer, methods=["POST"], middleware=[at_holder])])


@pytest.fixture
async def pair():
    holds, doors = Holds(), {1: Door.create(), 2: Door.create()}
    first, second = Peers(holds, 1, doors), Peers(holds, 2, doors)
    second.hold("theirs")
    transport = httpx.ASGITransport(app_of(1, first))
    async with httpx.AsyncClient(transport=transport, base_url="http://front") as http:
        yield http, second, doors[2]
    for door in doors.values():
        door.close()


async def test_a_request_is_served_whole_by_the_gateway_that_holds_its_call(pair):
    http, second, door = pair
    async with door.answer(partial(serve_relayed, app_of(2, second))):
        assert (await http.post("/theirs", content=bytes(1 << 20))).json() == [2, "front", 1 << 20]
        assert (await http.post("/nobodys")).json()[0] == 1
        second.give_back("theirs")
        assert (await http.post("/theirs")).json()[0] == 1


async def test_a_request_waits_for_a_holder_that_has_stalled(pair, monkeypatch):
    http, second, door = pair
    monkeypatch.setattr(peers, "_ANSWER_S", 0)
    asking = asyncio.create_task(http.post("/theirs"))
    done, _ = await asyncio.wait([asking], timeout=0.05)
    assert not done
    async with door.answer(partial(serve_relayed, app_of(2, second))):
        assert (await asking).json()[0] == 2


async def test_a_holder_that_never_answers_is_a_timeout_unless_it_has_died(pair, monkeypatch):
    http, second, _ = pair
    monkeypatch.setattr(peers, "_PATIENCE_S", 0.01)
    assert (await http.post("/theirs")).status_code == 504
    second.holds.forget(2)
    assert (await http.post("/theirs")).json()[0] == 1


async def test_a_holder_that_dies_in_a_request_is_a_bad_gateway(pair):
    async def die(stream):
        with contextlib.closing(stream.writer):
            await stream.receive()

    async with pair[2].answer(die):
        assert (await pair[0].post("/theirs")).status_code == 502


def test_a_limit_is_shared_and_a_dead_gateway_gives_back_its_part():
    holds = Holds()
    assert [holds.take(gateway, "work", 2) for gateway in (1, 2, 2)] == [True, True, False]
    assert holds.spend("ticket", float("inf"))
    holds.forget(1)
    assert (holds.count("work"), holds.holder("work")) == (1, 2)
    assert not holds.spend("ticket", float("inf"))


async def test_the_gateways_take_turns_at_a_lock_and_a_dead_one_loses_it():
    holds, order = Holds(), []
    gateways = {number: Peers(holds, number) for number in (1, 2)}

    async def work(number):
        async with gateways[number].lock("recogniser"):
            order.append(number)
            await asyncio.sleep(0)
            order.append(number)

    holds.hold(3, "recogniser")
    tasks = [asyncio.create_task(work(number)) for number in (1, 1, 1, 2, 2)]
    await asyncio.sleep(0)
    assert not order
    holds.forget(3)
    await asyncio.gather(*tasks)
    assert order == [1, 1, 2, 2, 1, 1, 2, 2, 1, 1]
    assert holds.count("recogniser") == 0


async def test_a_task_that_is_cancelled_as_it_waits_for_a_lock_leaves_the_queue():
    holds = Holds()
    async with Peers(holds, 1).lock("recogniser"):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0), Peers(holds, 2).lock("recogniser"):
                pass
    assert holds.count("recogniser") == 0
