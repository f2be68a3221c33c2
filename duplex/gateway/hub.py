"""The hub is what a server has only one of, however many gateways carry its calls."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

from duplex.config.schema import Config
from duplex.gateway.metrics import Metrics
from duplex.gateway.protocols.http.work import AudioCounts
from duplex.pipeline.host.client import PipelineClient
from duplex.pipeline.host.pipeline import Pipeline, run_pipeline
from duplex.reports.delivery import reporting
from duplex.reports.observer import Drafts
from duplex.server.admission import Admission
from duplex.server.agents import Agents
from duplex.server.holds import Holds
from duplex.server.sleep import Sleep
from duplex.session.languages.stock_phrases import cached_greetings, cached_phrases
from duplex.stage.payloads import Tool
from duplex.tools.functions import Functions
from duplex.tools.stage import ToolStage, open_tools


class Services(NamedTuple):
    """A gateway uses the hub through these: the objects themselves, or proxies for them."""

    client: PipelineClient
    admission: Admission
    metrics: Metrics
    audio_counts: AudioCounts
    drafts: Drafts
    sleep: Sleep
    tools: Mapping[str, tuple[Tool, ...]]
    """The definitions of each agent's tools."""


class Hub(NamedTuple):
    """A `Hub` has the stages, and the services for a gateway in its own process."""

    pipeline: Pipeline
    tool_stage: ToolStage
    services: Services


@asynccontextmanager
async def run_hub(
    config: Config, functions: Functions, holds: Holds, seats: int = 1
) -> AsyncIterator[Hub]:
    """Start the stages, the tools and the reports' senders. Raises `StartError`, `ConfigError`."""
    phrases = [*cached_phrases(config), *cached_greetings(config)]
    async with (
        reporting(config) as reports,
        open_tools(config, functions) as tool_stage,
        run_pipeline(config, phrases, [tool_stage], seats) as pipeline,
    ):
        sleep = Sleep(config.sleep, pipeline.supervisors)
        admission, counts = Admission(config, pipeline, sleep), AudioCounts(holds)
        metrics = Metrics(pipeline, admission, counts, reports)
        tools = {name: tool_stage.definitions(name) for name in config.agents}
        await Agents(config, tools.__getitem__).prepare(pipeline.client)
        services = Services(
            pipeline.client, admission, metrics, counts, reports.drafts, sleep, tools
        )
        async with sleep.running(lambda: len(admission) + counts.running()):
            yield Hub(pipeline, tool_stage, services)
