"""`/metrics` tells Prometheus what the sessions and stages are doing."""

import itertools
from collections.abc import Iterator, Sequence

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
)
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from duplex.pipeline.host.pipeline import Pipeline
from duplex.pipeline.meter import SharedHistogram
from duplex.pipeline.priority import Priority
from duplex.server.admission import Admission
from duplex.server.observer import Observer
from duplex.session import events
from duplex.session.core import Input
from duplex.session.effects import Effect, StartJob
from duplex.stage.payloads import Prompt

_DELAYS_S = (0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75, 1, 1.25, 1.5, 2, 3, 5, 10)
_LAGS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)
_COUNTED = {events.Opened, events.Transcribed, events.TranscriptionFailed, events.Lagging}
_COUNTED |= {events.Latency, events.ResponseEnded}


class CallMetrics(Observer):
    """`CallMetrics` is one observer for all of a gateway's sessions. It passes on what counts."""

    def __init__(self, metrics: "Metrics") -> None:
        self._metrics = metrics

    def note(self, given: Input, now: float, effects: Sequence[Effect]) -> None:
        for effect in effects:
            if type(effect) in _COUNTED:
                self._metrics.count(effect)
            elif type(effect) is StartJob and _is_speculation(effect):
                self._metrics.count_speculation()


class Metrics(Collector):
    """`Metrics` counts for all gateways, so no count is lost with one. Each app has its own."""

    def __init__(self, pipeline: Pipeline, admission: Admission, *others: Collector) -> None:
        self._pipeline = pipeline
        self._admission = admission
        self._registry = CollectorRegistry()
        self._first_audio = self._histogram(
            "first_audio", "From the end of the speech, or the request, to the first audio sent"
        )
        self._spans = self._histogram("turn_stage", "Each stage's part in that", "stage")
        self._lag = self._histogram("loop_lag", "How late the loop's timer is", buckets=_LAGS_S)
        self._sessions = self._counter("sessions_opened", "Sessions opened")
        self._turns = self._counter("turns", "Spoken turns, by their transcription", "result")
        self._responses = self._counter("responses", "Responses that have ended", "status")
        self._interruptions = self._counter("interruptions", "Replies that speech has ended")
        self._stalls = self._counter("stalled_responses", "Replies whose audio ran dry")
        self._stalled = self._counter("stalled_seconds", "How long they were dry")
        self._unheard = self._counter("unheard_seconds", "Audio dropped for a model that lags")
        self._speculations = self._counter(
            "speculations", "Answers begun before their turn had ended"
        )
        self._hits = self._counter("speculation_hits", "Those of them that were heard")
        self._stopped = self._counter("recordings_stopped", "Recordings that ended early")
        for collector in (self, *others):
            self.register(collector)

    def register(self, collector: Collector) -> None:
        self._registry.register(collector)

    def collect(self) -> Iterator[Metric]:
        """Read these figures when they are asked for, so that they cost nothing until then."""
        pipeline, sessions = self._pipeline, self._admission
        yield GaugeMetricFamily("duplex_sessions", "Open sessions", len(sessions))
        yield GaugeMetricFamily("duplex_headroom", "What is to spare, 0 to 1", sessions.headroom())
        yield GaugeMetricFamily("duplex_places", "The calls there is time for", sessions.places())
        refusals = CounterMetricFamily("duplex_refusals", "Callers turned away", labels=["limit"])
        for limit in ("sessions", "headroom", "draining", "secret", "asleep"):
            refusals.add_metric([limit], sessions.refusals[limit])
        rings = GaugeMetricFamily("duplex_ring_bytes", "Unread data", labels=["from", "to"])
        for edge, ring in pipeline.rings.items():
            rings.add_metric(edge, ring.unread_bytes())
        up = GaugeMetricFamily("duplex_stage_up", "Whether it is warm", labels=["stage"])
        deaths = CounterMetricFamily("duplex_stage_deaths", "Deaths and hangs", labels=["stage"])
        asleep = GaugeMetricFamily("duplex_stage_sleep_level", "0 if awake", labels=["stage"])
        for supervisor in pipeline.supervisors:
            for stage in supervisor.stages:
                up.add_metric([stage], supervisor.is_warm)
                asleep.add_metric([stage], supervisor.level)
                deaths.add_metric([stage], supervisor.deaths)
        sizes = HistogramMetricFamily("duplex_batch_size", "Jobs in a step", labels=["stage"])
        steps = HistogramMetricFamily("duplex_step_seconds", "A step's time", labels=["stage"])
        for stage, meter in pipeline.meters.items():
            sizes.add_metric([stage], *_buckets(meter.batch_sizes))
            steps.add_metric([stage], *_buckets(meter.step_seconds))
        yield from (refusals, rings, up, asleep, deaths, sizes, steps)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def count_lags(self, lags_s: Sequence[float]) -> None:
        for lag_s in lags_s:
            self._lag.observe(lag_s)

    def count_speculation(self) -> None:
        self._speculations.inc()

    def count_stopped_recording(self) -> None:
        self._stopped.inc()

    def count(self, effect: Effect) -> None:
        match effect:
            case events.Opened():
                self._sessions.inc()
            case events.Transcribed(text=text):
                self._turns.labels("words" if text else "empty").inc()
            case events.TranscriptionFailed():
                self._turns.labels("failed").inc()
            case events.Lagging(dropped_ms):
                self._unheard.inc(dropped_ms / 1000)
            case events.Latency(_, total_ms, spans, speculated):
                self._first_audio.observe(total_ms / 1000)
                self._hits.inc(speculated)
                for span in spans:
                    self._spans.labels(span.stage).observe((span.end_ms - span.start_ms) / 1000)
            case events.ResponseEnded(status=status, reason=reason, stalled_ms=stalled_ms):
                self._responses.labels(status).inc()
                self._interruptions.inc(reason == "turn_detected")
                self._stalls.inc(stalled_ms > 0)
                self._stalled.inc(stalled_ms / 1000)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"duplex_{name}", meaning, labels, registry=self._registry)

    def _histogram(
        self, name: str, meaning: str, *labels: str, buckets: Sequence[float] = _DELAYS_S
    ) -> Histogram:
        name = f"duplex_{name}_seconds"
        return Histogram(name, meaning, labels, registry=self._registry, buckets=buckets)


def _is_speculation(job: StartJob) -> bool:
    return isinstance(job.payload, Prompt) and job.urgency.priority is Priority.SPECULATIVE


def _buckets(histogram: SharedHistogram) -> tuple[list[tuple[str, float]], float]:
    *counts, total = histogram.cells
    bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
    return list(zip(bounds, itertools.accumulate(counts), strict=True)), total
