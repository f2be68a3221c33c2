"""This measures the processor time and memory of a server's processes."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.race.servers import Served


@dataclass
class Peak:
    """A `Peak` is the most memory held. RSS counts a shared page in each process, and PSS once."""

    rss_gb: float = 0.0
    pss_gb: float = 0.0


def core_seconds(served: Served) -> Counter[str]:
    """Return the user and system time so far of each process."""
    return Counter({name: sum(each.cpu_times()[:2]) for name, each in served.processes.items()})


@contextlib.contextmanager
def peak_memory(served: Served) -> Iterator[Peak]:
    """Sample in a thread, so that no caller's frame waits. PSS is slow, so it is read at peaks."""
    peak, done, processes = Peak(), threading.Event(), served.processes.values()

    def sample() -> None:
        weighed_at_gb = 0.0
        while not done.wait(0.25):
            rss_gb = sum(each.memory_info().rss for each in processes) / 1e9
            peak.rss_gb = max(peak.rss_gb, rss_gb)
            if rss_gb > 1.01 * weighed_at_gb:
                pss_gb = sum(each.memory_full_info().pss for each in processes) / 1e9
                peak.pss_gb, weighed_at_gb = max(peak.pss_gb, pss_gb), rss_gb

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()


def stage_totals(served: Served) -> Counter[tuple[str, str]]:
    """Return the sums and counts so far in `/metrics`, by metric and stage."""
    if not served.has_metrics:
        return Counter()
    text = httpx.get(f"http://{served.address}/metrics", trust_env=False).raise_for_status().text
    return Counter(
        {
            (sample.name.removeprefix("duplex_"), sample.labels["stage"]): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if "stage" in sample.labels and sample.name.endswith(("_sum", "_count"))
        }
    )
