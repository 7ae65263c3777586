"""/metrics. The engines and Redis do the counting, so every web worker gives the same answer."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flask import Response
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from headrace.bridge.errors import HeadraceError
from headrace.bridge.messages import EngineStatus, Histogram, Totals
from headrace.gateway.calls.served_models import ServedModel

if TYPE_CHECKING:
    from headrace.bridge.redis.jobs import JobCounts

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# A metric's kind, name and meaning, and the field that holds it.
_OF_REPLICAS = (
    (GaugeMetricFamily, "requests_waiting", "Requests that wait in an engine.", "waiting"),
    (GaugeMetricFamily, "requests_running", "Requests in the batch.", "running"),
    (GaugeMetricFamily, "kv_blocks_used", "KV blocks that open requests hold.", "kv_blocks_used"),
    (GaugeMetricFamily, "kv_blocks_capacity", "KV blocks in the pool.", "kv_blocks_total"),
    (CounterMetricFamily, "preemptions", "Times that a request lost its KV blocks to another.", "preemptions"),
    (CounterMetricFamily, "worker_restarts", "Times that the workers were replaced.", "restarts"),
    (CounterMetricFamily, "steps", "Forward passes.", "steps"),
    (CounterMetricFamily, "step_requests", "Requests in each forward pass, added up.", "step_requests"),
    (CounterMetricFamily, "drafted_tokens", "Tokens guessed ahead.", "drafted_tokens"),
    (CounterMetricFamily, "accepted_draft_tokens", "Guesses that were right.", "accepted_draft_tokens"),
)
_HISTOGRAMS = {
    "queue_time": "From a request's submission to its first step.",
    "time_to_first_token": "From a request's submission to its first token.",
    "token_gap": "Between two tokens of an answer.",
}


def metrics_response(served: list[ServedModel]) -> Response:
    scrape = _Scrape([_read(served_model) for served_model in served])
    return Response(generate_latest(scrape), content_type=CONTENT_TYPE)


@dataclass
class _Model:
    name: str
    engines: dict[str, list[EngineStatus]] = field(default_factory=dict)  # the replicas of each
    queue_depth: int | None = None  # unknown while nothing answers
    jobs: "JobCounts | None" = None


def _read(served_model: ServedModel) -> _Model:
    model = _Model(served_model.model_name)
    with contextlib.suppress(HeadraceError):  # which `headrace_up` shows
        if served_model.has_jobs:
            store = served_model.job_store()
            registry, model.jobs = store.registry(), store.counts()
            engines, num_unclaimed = list(registry.consumers.values()), registry.num_unclaimed
        else:
            engines, num_unclaimed = [served_model.transport.status()], 0
        model.engines = _by_name([replicas for replicas in engines if replicas])
        model.queue_depth = num_unclaimed + sum(each.waiting for some in model.engines.values() for each in some)
    return model


def _by_name(engines: list[list[EngineStatus]]) -> dict[str, list[EngineStatus]]:
    """Redis lists a killed engine for a moment beside its successor, and one that rejoined beside itself."""

    def recency(replicas: list[EngineStatus]) -> tuple[float, int]:
        return totals.started if (totals := replicas[0].totals) else 0.0, sum(replica.steps for replica in replicas)

    named: dict[str, list[EngineStatus]] = {}
    seen = set()
    for replicas in sorted(engines, key=recency, reverse=True):
        first = replicas[0]
        if totals := first.totals:
            if (process := (totals.name, totals.started)) not in seen:
                seen.add(process)
                named[first.consumer or "" if totals.name in named else totals.name] = replicas
        elif first.consumer or first.is_serving:  # of an earlier release, rather than one that has yet to answer
            named[first.consumer or str(first.pid)] = replicas
    return named


class _Scrape(Collector):
    def __init__(self, models: list[_Model]) -> None:
        self._models = models
        self._engines = [
            ([model.name, name], replicas) for model in models for name, replicas in sorted(model.engines.items())
        ]

    def collect(self) -> Iterator[Metric]:
        yield from self._of_models()
        yield from self._of_engines()
        yield from self._of_replicas()

    def _of_models(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("headrace_up", "1 while requests can be served.", labels=["model"])
        depth = GaugeMetricFamily("headrace_queue_depth", "Requests waiting in engines and Redis.", labels=["model"])
        jobs = GaugeMetricFamily("headrace_jobs", "Jobs and batch lines in Redis.", labels=["model", "state"])
        ended = CounterMetricFamily("headrace_jobs_finished", "Jobs that ended.", labels=["model", "status"])
        for model in self._models:
            up.add_metric([model.name], any(each.is_serving for some in model.engines.values() for each in some))
            if model.queue_depth is not None:
                depth.add_metric([model.name], model.queue_depth)
            if model.jobs:
                for state, count in model.jobs.by_state.items():
                    jobs.add_metric([model.name, state], count)
                for status, count in model.jobs.finished.items():
                    ended.add_metric([model.name, status], count)
        yield from (up, depth, jobs, ended)

    def _of_engines(self) -> Iterator[Metric]:
        names = ["model", "engine"]
        started = GaugeMetricFamily("headrace_engine_start_time_seconds", "When its process began.", labels=names)
        requests = CounterMetricFamily("headrace_requests", "Requests that ended.", labels=[*names, "outcome"])
        prompt = CounterMetricFamily("headrace_prompt_tokens", "Tokens of the prompts that were run.", labels=names)
        cached = CounterMetricFamily("headrace_cached_prompt_tokens", "Those that were cached.", labels=names)
        generated = CounterMetricFamily("headrace_generated_tokens", "Tokens of answers.", labels=names)
        histograms = {
            name: HistogramMetricFamily(f"headrace_{name}_seconds", meaning, labels=names)
            for name, meaning in _HISTOGRAMS.items()
        }
        for labels, (first, *_) in self._engines:
            totals: Totals | None = first.totals
            if not totals:
                continue
            started.add_metric(labels, totals.started)
            for outcome, count in totals.outcomes.items():
                requests.add_metric([*labels, outcome], count)
            prompt.add_metric(labels, first.prompt_tokens)
            cached.add_metric(labels, totals.cached_tokens)
            generated.add_metric(labels, first.generated_tokens)
            for name, family in histograms.items():
                histogram: Histogram = getattr(totals, name)
                bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
                buckets = zip(bounds, itertools.accumulate(histogram.counts), strict=True)
                family.add_metric(labels, list(buckets), histogram.sum)
        yield from (started, requests, prompt, cached, generated, *histograms.values())

    def _of_replicas(self) -> Iterator[Metric]:
        for kind, name, meaning, source in _OF_REPLICAS:
            family = kind(f"headrace_{name}", meaning, labels=["model", "engine", "replica"])
            for labels, replicas in self._engines:
                for replica in replicas:
                    family.add_metric([*labels, str(replica.replica)], getattr(replica, source))
            yield family
