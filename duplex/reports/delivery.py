"""While the server runs, each agent that has a `report_url` has a sender."""

import asyncio
import contextlib
import hashlib
import re
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import httpx
import structlog
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from duplex.config.errors import ConfigError
from duplex.config.schema import Config
from duplex.recording.privacy import private_folder
from duplex.reports.observer import Drafts
from duplex.reports.outbox import Outbox, default_folder
from duplex.reports.report import Report
from duplex.reports.sender import ReportSender
from duplex.reports.signature import signing_key
from duplex.tools.http import open_client

# As the server stops, it waits this long for the disk, and then this long for the receivers.
_LAST_WRITE_S = 10
_LAST_TRY_S = 2
_OWN_NAME = re.compile(r"secret|.+-[0-9a-f]{12}")


class Reports(Collector):
    """`Reports` gives each finished draft to its sender, and gives the metrics of delivery."""

    def __init__(self, senders: list[ReportSender]) -> None:
        self._senders = {sender.agent: sender for sender in senders}
        self.drafts = Drafts(self._send)

    def collect(self) -> Iterator[Metric]:
        pending = GaugeMetricFamily("duplex_reports_pending", "In the outbox", labels=["agent"])
        ended = CounterMetricFamily("duplex_reports", "By their fate", labels=["agent", "result"])
        failed = CounterMetricFamily("duplex_report_failures", "Failed tries", labels=["agent"])
        for agent, sender in self._senders.items():
            pending.add_metric([agent], sender.pending)
            failed.add_metric([agent], sender.counts["failed"])
            for result in ("delivered", "abandoned", "lost"):
                ended.add_metric([agent, result], sender.counts[result])
        yield from (pending, ended, failed) if self._senders else ()

    def _send(self, report: Report) -> None:
        began = re.sub(r"\D", "", report.started_at)[:14]
        self._senders[report.agent or ""].send(f"{began}-{report.session_id}", report.encode())


@contextlib.asynccontextmanager
async def reporting(config: Config) -> AsyncIterator[Reports]:
    """Run the senders that the agents ask for, maybe none. Raises `ConfigError`."""
    if not any(agent.report_url for agent in config.agents.values()):
        yield Reports([])
        return
    senders = await asyncio.to_thread(_senders, config)
    async with open_client() as client:
        tasks = [asyncio.create_task(sender.run(client)) for sender in senders]
        try:
            yield Reports(senders)
        finally:
            for wait, limit_s in (
                (ReportSender.written, _LAST_WRITE_S),
                (ReportSender.tried, _LAST_TRY_S),
            ):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(asyncio.gather(*map(wait, senders)), limit_s)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


def _senders(config: Config) -> list[ReportSender]:
    """Each address has its own folder, so no server sends another's reports to its receiver."""
    name = config.server.outbox or default_folder()
    root = private_folder(name, "server.outbox", "keep reports in", _OWN_NAME)
    senders = []
    try:
        for name, agent in config.agents.items():
            if url := agent.report_url:
                _check_url(url, f"agents.{name}.report_url")
                outbox = Outbox(root / f"{name}-{hashlib.sha256(url.encode()).hexdigest()[:12]}")
                key = signing_key(name, agent.report_secret_env, root)
                senders.append(ReportSender(name, url, key, outbox))
                structlog.get_logger(agent=name).info("outbox open", folder=str(outbox.folder))
        _warn_of_strays(root, {sender.outbox.folder for sender in senders})
    except OSError as error:
        raise ConfigError(f"server.outbox: cannot keep reports in {root}: {error}") from error
    return senders


def _check_url(url: str, key: str) -> None:
    try:
        is_sound = httpx.URL(url).host and (httpx.URL(url).port or 0) <= 65535
    except (httpx.InvalidURL, ValueError):
        is_sound = False
    if not is_sound:
        raise ConfigError(f"{key}: its host or its port is not valid")


def _warn_of_strays(root: Path, served: set[Path]) -> None:
    for folder in {path.parent for path in root.glob("*/*.json")} - served:
        structlog.get_logger().warning("reports wait for another report_url", folder=str(folder))
