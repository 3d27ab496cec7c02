"""Counts by model, adapter and version, in Prometheus's text format.

No label comes from a request.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import cast

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from okazu.runner.callers import CALLER, Caller
from okazu.runner.routing import Route, Routes
from okazu.store.reports import COUNTS

_WAITS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_DURATIONS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_TOKEN_TIMES = (0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2.5)
_LABELS = ("model", "adapter")
_VERSION_LABELS = (*_LABELS, "version")


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self._counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self.total += seconds

    def buckets(self) -> list[tuple[str, int]]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))


@dataclass
class Tally:
    """Of one version of an adapter, or of the base."""

    requests: int = 0
    cold_requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    feedback: Counter[str] = field(default_factory=Counter)
    queue_wait_seconds: Histogram = field(default_factory=partial(Histogram, _WAITS))
    time_to_first_token_seconds: Histogram = field(default_factory=partial(Histogram, _WAITS))
    request_duration_seconds: Histogram = field(default_factory=partial(Histogram, _DURATIONS))
    time_per_output_token_seconds: Histogram = field(
        default_factory=partial(Histogram, _TOKEN_TIMES)
    )


@dataclass
class AdapterTally:
    """The base counts as an adapter with an empty name, and one version with an empty name."""

    queue_depth: int = 0
    running: int = 0
    versions: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))


def _base_alone() -> dict[str, AdapterTally]:
    return defaultdict(AdapterTally, {"": AdapterTally(versions={"": Tally()})})


@dataclass
class ModelTally:
    adapters: dict[str, AdapterTally] = field(default_factory=_base_alone)
    usage: dict[tuple[str, str], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """By key and adapter. It outlasts the versions."""
    restarts: Counter[str] = field(default_factory=Counter)
    up: bool = False
    resident: int = 0

    def keep_only(self, routes: Iterable[Route]) -> None:
        """The series of other versions end. To add them to another's would show as a burst."""
        served = {"", *(route.version for route in routes)}
        for adapter in self.adapters.values():
            for version in adapter.versions.keys() - served:
                del adapter.versions[version]


def metrics_text(models: Mapping[str, ModelTally]) -> str:
    # prometheus_client's own counters would go to BentoML's files, which no other host reads.
    return exposition(_Tallies(models).collect())


def traffic_text(routes: Routes) -> str:
    shares: dict[tuple[str, str, str], float] = defaultdict(float)
    for listed in routes.listed:
        for route, share in routes.traffic(listed) if listed.adapter else ():
            shares[route.model, route.adapter_name, route.version] += share
    text = "The part of an adapter's requests that goes to this version."
    family = GaugeMetricFamily("okazu_traffic_share", text, labels=_VERSION_LABELS)
    for labels, share in shares.items():
        family.add_metric(labels, share)
    return exposition([family])


def storage_text(*, is_up: bool, last_read: float, behind: Collection[str]) -> str:
    text = "1 for an adapter whose decision in shared storage could not be applied."
    unapplied = GaugeMetricFamily("okazu_storage_unapplied", text, labels=["adapter"])
    for name in behind:
        unapplied.add_metric([name], 1)
    gauges = (
        ("up", "1 while shared storage answers.", is_up),
        ("last_read_timestamp_seconds", "When it last answered, or 0.", last_read),
        ("behind", "Adapters that could not follow shared storage.", len(behind)),
    )
    families = (GaugeMetricFamily(f"okazu_storage_{n}", text, value) for n, text, value in gauges)
    return exposition([*families, unapplied])


def reporting_text(*, is_failing: bool) -> str:
    text = "0 while this server's counts cannot be written to shared storage."
    return exposition([GaugeMetricFamily("okazu_storage_reporting", text, not is_failing)])


def exposition(families: Iterable[Metric]) -> str:
    """A limited key sees its own usage, and the series of what it may use."""
    if (caller := CALLER.get()).names is not None:
        families = list(families)
        for family in families:
            family.samples = [each for each in family.samples if _is_for(caller, each.labels)]
    return generate_latest(cast(Collector, SimpleNamespace(collect=lambda: families))).decode()


def _is_for(caller: Caller, labels: Mapping[str, str]) -> bool:
    if "adapter" not in labels:  # The engine's own series would count the others' adapters.
        return False
    return caller.may_see(labels.get("key", caller.key), labels.get("model", ""), labels["adapter"])


class _Tallies:
    def __init__(self, models: Mapping[str, ModelTally]) -> None:
        self._models = models
        self._adapters = [
            ([name, adapter], tally)
            for name, model in models.items()
            for adapter, tally in model.adapters.items()
        ]
        self._versions = [
            ([*labels, version], tally)
            for labels, adapter in self._adapters
            for version, tally in adapter.versions.items()
        ]

    def collect(self) -> Iterator[Metric]:
        for part in (self._queues, self._counts, self._times, self._usage, self._engines):
            yield from part()

    def _queues(self) -> Iterator[Metric]:
        for name, text in (
            ("queue_depth", "Sequences that wait for their turn."),
            ("running", "Sequences in the engine."),
        ):
            family = GaugeMetricFamily(f"okazu_{name}", text, labels=_LABELS)
            for labels, adapter in self._adapters:
                family.add_metric(labels, getattr(adapter, name))
            yield family

    def _counts(self) -> Iterator[Metric]:
        for name, text in (
            ("requests", "Requests, with those that failed."),
            ("cold_requests", "Requests whose adapter was not loaded."),
            ("prompt_tokens", "Tokens read, for finished sequences."),
            ("completion_tokens", "Tokens written, for finished sequences."),
            ("drafted_tokens", "Tokens guessed ahead for the model to check."),
            ("accepted_tokens", "Drafted tokens that were right."),
        ):
            family = CounterMetricFamily(f"okazu_{name}", text, labels=_VERSION_LABELS)
            for labels, tally in self._versions:
                family.add_metric(labels, getattr(tally, name))
            yield family
        names = [*_VERSION_LABELS, "code"]
        errors = CounterMetricFamily("okazu_errors", "Failed requests.", labels=names)
        for labels, tally in self._versions:
            for code, count in tally.errors.items():
                errors.add_metric([*labels, code], count)
        yield errors
        text = "Answers that got this rating. A correction counts as bad."
        feedback = CounterMetricFamily("okazu_feedback", text, labels=[*_VERSION_LABELS, "rating"])
        for labels, tally in self._versions:
            for rating in ("good", "bad"):
                feedback.add_metric([*labels, rating], tally.feedback[rating])
        yield feedback

    def _times(self) -> Iterator[Metric]:
        for name, text in (
            ("queue_wait_seconds", "From a sequence's arrival to its turn."),
            ("time_to_first_token_seconds", "From a sequence's arrival to its first output."),
            ("request_duration_seconds", "From a request's arrival to the end of a whole answer."),
            ("time_per_output_token_seconds", "A sequence's mean, after its first token."),
        ):
            family = HistogramMetricFamily(f"okazu_{name}", text, labels=_VERSION_LABELS)
            for labels, tally in self._versions:
                histogram: Histogram = getattr(tally, name)
                family.add_metric(labels, histogram.buckets(), histogram.total)
            yield family

    def _usage(self) -> Iterator[Metric]:
        for count in COUNTS:
            text = "Since the server's start, by the caller's key."
            family = CounterMetricFamily(f"okazu_key_{count}", text, labels=["key", *_LABELS])
            for name, model in self._models.items():
                for (key, adapter), used in model.usage.items():
                    family.add_metric([key, name, adapter], used[count])
            yield family

    def _engines(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("okazu_engine_up", "1 while it is well.", labels=["model"])
        resident = GaugeMetricFamily("okazu_resident_adapters", "Loaded now.", labels=["model"])
        restarts = CounterMetricFamily("okazu_restarts", "Of engines.", labels=["model", "cause"])
        for name, model in self._models.items():
            up.add_metric([name], model.up)
            resident.add_metric([name], model.resident)
            for cause in ("died", "hung", "adapters"):
                restarts.add_metric([name, cause], model.restarts[cause])
        yield from (up, resident, restarts)
