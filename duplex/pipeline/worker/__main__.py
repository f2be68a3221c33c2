"""A stage process reads its plan from standard input, and reports on standard output."""

import asyncio
import gc
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import structlog
import uvloop

from duplex.config.kinds import find_kind
from duplex.ipc.board import Board
from duplex.logs import configure_logs
from duplex.memory import give_back_memory
from duplex.pipeline.plan import PULSE, PULSE_S, SLEEP, ProcessPlan, StagePlan
from duplex.pipeline.worker.batch_actor import BatchActor
from duplex.pipeline.worker.scheduler import Scheduler
from duplex.pipeline.worker.stage_actor import StageActor
from duplex.pipeline.worker.stream_actor import StreamActor
from duplex.stage.contract import BatchStage, StageError, StreamStage


def _take_orders(obey: Callable[[bytes], object]) -> None:
    """Standard input ends when the server does, however it ends and whatever we are busy with."""
    while order := os.read(sys.stdin.fileno(), 1):
        obey(order)
    # The supervisor made this process a group's leader. An engine's processes are in the group.
    os.killpg(os.getpid(), signal.SIGKILL)


def _crash(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """An error outside a step leaves the actor's state in doubt: let the supervisor start anew."""
    log = structlog.get_logger()
    log.error("stage process crashed", cause=context["message"], exc_info=context.get("exception"))
    os._exit(1)


async def _start(
    own: StagePlan, plan: ProcessPlan, board: Board, scheduler: Scheduler
) -> StageActor:
    kind = find_kind(own.config["kind"])
    config: Any = msgspec.convert(own.config, kind.Config)
    stage = kind(config)
    await stage.warm(plan.opening)
    if isinstance(stage, BatchStage):
        actor = BatchActor(
            own.name, stage, own.wiring, board, config, plan.reserve_s, scheduler.wake
        )
        scheduler.actors.append(actor)
        return actor
    assert isinstance(stage, StreamStage)
    return StreamActor(own.name, stage, own.wiring, board)


async def _change(
    actors: list[StageActor], change: Callable[[StageActor], Awaitable[None]]
) -> str | None:
    """Put each stage to sleep, or wake it. Return why one cannot, and the process is then ended."""
    for actor in actors:
        try:
            await change(actor)
        except StageError as error:
            return f"stage {actor.name}: {error}"
        except Exception as error:
            structlog.get_logger().exception("stage raised", stage=actor.name)
            return f"stage {actor.name} raised {error!r}"
    give_back_memory()
    return None


async def _serve(plan: ProcessPlan, report_fd: int) -> None:
    def report(error: str | None = None) -> None:
        os.write(report_fd, msgspec.json.encode(error) + b"\n")

    loop, orders = asyncio.get_running_loop(), asyncio.Queue[bytes]()

    def obey(order: bytes) -> None:
        loop.call_soon_threadsafe(orders.put_nowait, order)

    threading.Thread(target=_take_orders, args=[obey], daemon=True).start()
    loop.set_exception_handler(_crash)
    board = Board(plan.board)
    scheduler, actors = Scheduler(plan.lanes), []
    for stage in plan.stages:
        try:
            actors.append(await _start(stage, plan, board, scheduler))
        except StageError as error:
            report(f"stage {stage.name}: {error}")
            return
        except Exception as error:
            structlog.get_logger().exception("stage failed to load", stage=stage.name)
            report(f"stage {stage.name} failed to load: {error!r}")
            return
    give_back_memory()  # loading leaves hundreds of megabytes
    gc.freeze()  # or a full collection would walk every library's objects in mid-reply
    report()
    while True:
        busy_since = scheduler.busy_since
        try:  # a step that is stuck outside the lanes holds this loop too
            async with asyncio.timeout(PULSE_S):
                order = await orders.get()
        except TimeoutError:
            if scheduler.busy_since != busy_since:
                os.write(report_fd, PULSE)
            continue
        assert order == SLEEP
        report(await _change(actors, StageActor.sleep))
        await orders.get()
        report(await _change(actors, StageActor.wake))


def main() -> None:
    # Whatever a library prints belongs with the logs, not in the report.
    report_fd = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    plan = msgspec.json.decode(sys.stdin.buffer.readline(), type=ProcessPlan)
    os.nice(plan.nice)
    configure_logs(plan.log_level)
    uvloop.run(_serve(plan, report_fd))


if __name__ == "__main__":
    main()
