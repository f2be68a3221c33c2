"""Two gateways share one stage."""

import asyncio
import os
from collections import defaultdict

import pytest

from duplex.config.replicas import replicate
from duplex.ipc.board import Board, BoardWriter
from duplex.ipc.ring import Ring
from duplex.pipeline.chunks import End
from duplex.pipeline.host.client import PipelineClient
from duplex.pipeline.host.occupancy import Occupancy
from duplex.pipeline.meter import Meter
from duplex.pipeline.plan import Wiring
from duplex.pipeline.priority import Urgency
from duplex.pipeline.seat import Seat
from duplex.pipeline.worker.batch_actor import BatchActor
from duplex.pipeline.worker.scheduler import Scheduler
from duplex.stage.contract import BatchStageConfig
from duplex.stage.payloads import Message, Prompt
from tests.pipeline.test_stage_actor import Speller

ROUTES = {"session": {"Prompt": "speller"}, "speller": {"Text": "session"}}
CONFIG = BatchStageConfig(kind="")
REPLICAS = replicate({"speller": CONFIG})


class Seats:
    def __init__(self):
        self.stage, self.board, self.meter = Speller(), BoardWriter.create(2, 2), Meter.create()
        inbound, outbound = ({Seat(n).end: Ring.create(256) for n in range(2)} for _ in range(2))
        self.rings = {(end, "speller"): ring for end, ring in inbound.items()}
        self.rings |= {("speller", end): ring for end, ring in outbound.items()}
        wiring = Wiring(inbound, outbound, {"Text": ["session"]}, self.meter.fd)
        scheduler, board = Scheduler(lanes=1), Board(self.board.fd)
        actor = BatchActor("speller", self.stage, wiring, board, CONFIG, 0.6, scheduler.wake)
        scheduler.actors.append(actor)
        self.got, self.occupancy = defaultdict(list), Occupancy.create(REPLICAS, 2)

    def client(self, seat):
        board = BoardWriter(self.board.fd, seat.gateway, 2, seat.numbers.start)
        occupancy = Occupancy(self.occupancy, seat.gateway, 2)
        return PipelineClient(ROUTES, self.rings, board, REPLICAS, occupancy, seat=seat)

    def start(self, client, text):
        connection = client.connect(0, lambda _, outcome: self.got[text].append(outcome))
        client.start(connection, 1, Prompt([Message("user", text)]), Urgency(0), turn=0, epoch=0)
        return connection.session

    async def spell(self, client, text):
        self.start(client, text)
        await until(lambda: End() in self.got[text])
        return "".join(each.text for each in self.got[text][:-1])

    async def freeze(self, client, text):
        """Start a job, and stop reading until its ring is full."""
        session = self.start(client, text)
        client.hurry()
        client.close()
        await until(lambda: self.rings["speller", client.seat.end].unread_bytes() == 256)
        return session


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0)


@pytest.fixture
async def seats():
    yield (seats := Seats())
    for ring in seats.rings.values():
        for fd in ring.fds:
            asyncio.get_running_loop().remove_reader(fd)
        ring.close()
    os.close(seats.board.fd)
    os.close(seats.meter.fd)
    os.close(seats.occupancy)


async def test_a_full_ring_holds_only_the_jobs_that_send_to_it(seats):
    await seats.freeze(seats.client(Seat(1)), "x" * 100)
    assert await seats.spell(seats.client(Seat(0)), "y" * 100) == "y" * 100
    assert 0 < "".join(seats.stage.steps).count("x") < 20


async def test_a_dead_gateways_work_is_freed_and_none_reaches_its_successor(seats):
    supervisor = seats.client(Seat(0))
    assert await seats.spell(supervisor, "stays") == "stays"
    dead = await seats.freeze(seats.client(Seat(1, 1)), "x" * 100)
    BoardWriter(seats.board.fd, 1, 2).clear()
    supervisor.announce_death(Seat(1, 1))
    successor = seats.client(Seat(1, 2))
    assert await seats.spell(successor, "fresh") == "fresh"
    assert seats.stage.left == [dead]
    assert seats.stage.closed[1].startswith("xxx")
    assert seats.start(successor, "other") not in Seat(1, 1).numbers


def test_a_session_goes_to_the_replica_that_is_emptiest_over_all_gateways():
    fd = Occupancy.create({"llm": {"llm[0]": CONFIG, "llm[1]": CONFIG}}, seats=2)
    one, other = (Occupancy(fd, gateway, 2) for gateway in range(2))
    os.close(fd)
    assert [one.enter(), one.enter()] == [0, 1]
    one.leave(0)
    assert other.enter() == 0  # by its own sessions alone, it would take 1
    one.clear()
    assert [other.enter(), one.enter()] == [1, 0]
