"""A stage's loop and the pipeline client, joined by real rings within one process."""

import asyncio
import os
import time
from collections import defaultdict
from types import SimpleNamespace

import pytest

from duplex import BatchStage, BatchStageConfig
from duplex.config.replicas import replicate
from duplex.ipc.board import Board, BoardWriter
from duplex.ipc.ring import Ring
from duplex.pipeline.chunks import End, Failed
from duplex.pipeline.host.client import PipelineClient
from duplex.pipeline.host.occupancy import Occupancy
from duplex.pipeline.meter import Meter
from duplex.pipeline.plan import Wiring
from duplex.pipeline.priority import Priority, Urgency
from duplex.pipeline.worker.batch_actor import BatchActor
from duplex.pipeline.worker.scheduler import Scheduler
from duplex.stage.payloads import Message, Prompt, Text

RAISED = "stage speller raised an error, which is in the server's log"


class Speller(BatchStage):
    """Gives its prompt back a letter a step."""

    takes = (Prompt,)
    gives = (Text,)

    def __init__(self):
        self.steps, self.closed, self.left = [], [], []

    def open(self, job):
        [message] = job.inbox.popleft().messages
        return list(message.text)

    def is_ready(self, job):
        return True

    def step(self, jobs):
        self.steps.append("".join(job.state[0] for job in jobs))
        for job in jobs:
            job.emit(Text(job.state.pop(0)))
            if not job.state:
                job.finish()

    def close(self, job):
        self.closed.append("".join(job.state))

    def leave(self, session):
        self.left.append(session)


class Bench:
    def __init__(self, rings, board, meter):
        self.stage = Speller()
        self.meter = meter
        self.board = Board(board.fd)
        self.wiring = Wiring(
            {"session": rings[0]}, {"session": rings[1]}, {"Text": ["session"]}, meter.fd
        )
        self.configure(batch_size=2)
        routes = {"session": {"Prompt": "speller"}, "speller": {"Text": "session"}}
        edges = {("session", "speller"): rings[0], ("speller", "session"): rings[1]}
        replicas = replicate({"speller": BatchStageConfig(kind="")})
        occupancy = Occupancy(fd := Occupancy.create(replicas))
        os.close(fd)
        self.client = PipelineClient(routes, edges, board, replicas, occupancy)
        self.got = defaultdict(list)
        self.connection = self.connect()

    def configure(self, **options):
        config = BatchStageConfig(kind="speller", **options)
        scheduler = Scheduler(lanes=1)
        scheduler.actors.append(
            BatchActor("speller", self.stage, self.wiring, self.board, config, 0.6, scheduler.wake)
        )

    def connect(self):
        return self.client.connect(0, lambda job, outcome: self.got[job].append(outcome))

    def start(self, job, *texts, connection=None, deadline=0.0, **urgency):
        prompt = Prompt([Message("user", text) for text in texts])
        self.client.start(
            connection or self.connection,
            job,
            prompt,
            Urgency(deadline, **urgency),
            turn=0,
            epoch=0,
        )

    async def until(self, condition):
        async with asyncio.timeout(10):
            while not condition():
                await asyncio.sleep(0)

    async def outcome(self, job):
        await self.until(lambda: self.got[job] and isinstance(self.got[job][-1], End | Failed))
        return self.got[job][-1]


@pytest.fixture
async def bench():
    rings, board = [Ring.create(512), Ring.create(256)], BoardWriter.create(4)
    bench = Bench(rings, board, Meter.create())
    yield bench
    loop = asyncio.get_running_loop()
    for ring in rings:
        for fd in ring.fds:
            loop.remove_reader(fd)
        ring.close()
    os.close(board.fd)
    os.close(bench.meter.fd)


async def test_the_earliest_deadlines_fill_the_batch(bench):
    for job, (text, deadline) in enumerate([("cc", 3), ("aa", 1), ("bb", 2)]):
        bench.start(job, text, deadline=deadline)
    assert await bench.outcome(0) == End()
    assert bench.stage.steps == ["ab", "ab", "c", "c"]


@pytest.mark.parametrize(("due_in_s", "steps"), [(0, ["r", "r", "s"]), (60, ["sr", "r"])])
async def test_a_speculation_shares_a_step_only_with_work_that_is_not_urgent(
    bench, due_in_s, steps
):
    bench.start(1, "s", priority=Priority.SPECULATIVE)
    bench.start(2, "rr", deadline=time.monotonic() + due_in_s)
    assert [await bench.outcome(1), await bench.outcome(2)] == [End(), End()]
    assert bench.stage.steps == steps


@pytest.mark.parametrize(("in_hand_s", "order"), [(0.2, "pon"), (60, "onp")])
async def test_new_answers_go_oldest_first_and_yield_only_to_a_reply_that_is_running_out(
    bench, in_hand_s, order
):
    bench.configure(batch_size=1)
    now = time.monotonic()
    bench.start(1, "n", deadline=now - 1, priority=Priority.INTERACTIVE)
    bench.start(2, "o", deadline=now - 2, priority=Priority.INTERACTIVE)
    bench.start(3, "p", deadline=now + in_hand_s)
    await bench.until(lambda: len(bench.stage.steps) == 3)
    assert "".join(bench.stage.steps) == order


async def test_past_max_streams_a_job_waits_for_one_that_is_under_way(bench):
    bench.configure(max_streams=2)
    for job, text in enumerate(["aaa", "b", "c"]):
        bench.start(job, text, deadline=job)
    await bench.outcome(0)
    assert bench.stage.steps == ["ab", "ac", "a"]


@pytest.mark.parametrize(("priority", "part"), [(Priority.INTERACTIVE, 1 / 8), (Priority.IDLE, 0)])
async def test_empty_rows_and_idle_work_take_up_no_room(bench, monkeypatch, priority, part):
    bench.configure(batch_size=8)
    steps = bench.stage.steps  # each takes a second, of which other programs have half
    clock = SimpleNamespace(monotonic=lambda: len(steps), thread_time=lambda: len(steps) / 2)
    monkeypatch.setattr("duplex.pipeline.worker.batch_actor.time", clock)
    bench.start(1, "abc", priority=priority)
    await bench.outcome(1)
    assert (bench.meter.demand_s, bench.meter.cpu_demand_s) == (3 * part, 1.5 * part)


@pytest.mark.parametrize(("batch_size", "crowded"), [(1, True), (2, False)])
async def test_a_step_is_crowded_if_it_leaves_another_caller_waiting(bench, batch_size, crowded):
    bench.configure(batch_size=batch_size)
    bench.start(1, "a")
    bench.start(2, "b", connection=bench.connect(), deadline=1)
    await bench.until(lambda: bench.meter.batch_sizes.cells[-1] == 2)
    assert (bench.meter.crowded_s > 0) == crowded


async def test_a_job_without_credit_waits_without_holding_up_others(bench):
    bench.start(1, "held", credit_ms=0)
    bench.start(2, "free")
    await bench.outcome(2)
    assert not bench.got[1]
    bench.client.steer(bench.connection, 1, Urgency(0))
    await bench.outcome(1)
    assert bench.got[1] == [*map(Text, "held"), End()]


async def test_a_cancel_overtakes_queued_work_and_a_running_job_is_closed(bench):
    bench.start(1, "queued")
    bench.client.cancel(bench.connection, 1)
    bench.start(2, "x" * 100_000)
    await bench.until(lambda: bench.got[2])
    bench.client.disconnect(bench.connection)
    steps, delivered = len(bench.stage.steps), len(bench.got[2])
    await bench.until(lambda: bench.stage.left)
    assert bench.stage.steps == ["x"] * steps
    assert bench.stage.closed == ["x" * (100_000 - steps)]
    assert (bench.got[1], len(bench.got[2])) == ([], delivered)


async def test_a_job_that_cannot_be_opened_fails_alone(bench):
    bench.start(1, "one", "too many")
    bench.start(2, "fine")
    assert (await bench.outcome(1)).message == RAISED
    assert await bench.outcome(2) == End()


async def test_a_step_that_raises_fails_its_batch_and_the_stage_goes_on(bench):
    for job, text in enumerate(["", "beside", "after"]):
        bench.start(job, text, deadline=job)
    for job in (0, 1):
        assert (await bench.outcome(job)).message == RAISED
    assert await bench.outcome(2) == End()


async def test_a_gap_in_a_jobs_chunks_fails_it(bench):
    bench.start(1, "never run", credit_ms=0)
    bench.connection.jobs[1].sent += 1
    bench.client.feed(bench.connection, 1, Prompt([]))
    assert "chunk 2 of a job arrived where chunk 1 was due" in (await bench.outcome(1)).message


async def test_a_full_board_fails_the_job_that_does_not_fit(bench):
    for job in range(5):
        bench.start(job, "held", credit_ms=0)
    assert list(bench.got) == [4]
    assert "too many jobs" in bench.got[4][0].message


async def test_a_session_that_floods_a_stage_leaves_room_for_another(bench, monkeypatch):
    monkeypatch.setattr("duplex.pipeline.host.client._MAX_BACKLOG_BYTES", 20_000)
    for job in range(30):
        bench.start(job, "x" * 1000)
        bench.client.cancel(bench.connection, job)
    assert bench.got[29] == [Failed("stage speller is not keeping up")]
    bench.start(30, "other", connection=bench.connect())
    assert await bench.outcome(30) == End()
    bench.start(31, "later")
    assert await bench.outcome(31) == End()


@pytest.fixture
def clock(monkeypatch):
    """For the stage and its scheduler, time stands still until a test moves it."""
    clock = SimpleNamespace(now=time.monotonic())
    clock.monotonic = clock.thread_time = lambda: clock.now
    for module in ("batch_actor", "scheduler", "stage_actor"):
        monkeypatch.setattr(f"duplex.pipeline.worker.{module}.time", clock)
    return clock


def step_slowly(bench, clock, step_s):
    """Each step is of one job, and takes `step_s`."""
    step = bench.stage.step

    def slow_step(jobs):
        step(jobs)
        clock.now += step_s

    bench.stage.step = slow_step
    bench.configure(batch_size=1)


def start_bulk(bench, kind):
    """Give the first session bulk work, which spells only "b"."""
    if kind == "flood":
        for job in range(3):
            bench.start(job, "bbb", priority=Priority.INTERACTIVE)
    elif kind == "is_bulk":
        bench.stage.is_bulk = lambda job: job.state[0] == "b"
        bench.start(0, "bbb", priority=Priority.INTERACTIVE)
    else:
        bench.start(0, "bbb", priority=Priority.BULK)


@pytest.mark.parametrize("kind", ["flood", "is_bulk", "priority"])
async def test_bulk_work_stands_aside_until_another_callers_turn_is_over(bench, clock, kind):
    start_bulk(bench, kind)
    bench.start(3, "ooo", connection=bench.connect(), deadline=1, priority=Priority.INTERACTIVE)
    assert await bench.outcome(3) == End()
    assert bench.stage.steps == ["o", "o", "o"]
    clock.now += 0.1
    assert await bench.outcome(0) == End()


@pytest.mark.parametrize("kind", ["flood", "is_bulk"])
async def test_bulk_work_gets_a_step_every_two_seconds_however_busy_the_stage(bench, clock, kind):
    step_slowly(bench, clock, 0.75)
    start_bulk(bench, kind)
    bench.start(3, "o" * 7, connection=bench.connect(), deadline=1, priority=Priority.INTERACTIVE)
    assert await bench.outcome(3) == End()
    assert "".join(bench.stage.steps).startswith("oooboobo")


async def test_sessions_take_turns_at_bulk_work(bench, clock):
    step_slowly(bench, clock, 0.01)
    bench.start(1, "aaaa", priority=Priority.BULK)
    bench.start(2, "bbbb", connection=bench.connect(), priority=Priority.BULK)
    assert [await bench.outcome(1), await bench.outcome(2)] == [End(), End()]
    assert "ababab" in "".join(bench.stage.steps)
