"""Counts by model and adapter, in Prometheus's text format. No label comes from a request."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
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

_BOUNDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_LABELS = ("model", "adapter")


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(_BOUNDS) + 1))
    total: float = 0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.total += seconds


@dataclass
class Tally:
    """Of one adapter, or of the base."""

    queue_depth: int = 0
    running: int = 0
    requests: int = 0
    cold_requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    queue_wait_seconds: Histogram = field(default_factory=Histogram)
    time_to_first_token_seconds: Histogram = field(default_factory=Histogram)


@dataclass
class Usage:
    """Of one adapter, or of the base, by one key."""

    requests: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass
class ModelTally:
    adapters: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally, {"": Tally()}))
    usage: dict[tuple[str, str], Usage] = field(default_factory=lambda: defaultdict(Usage))
    restarts: Counter[str] = field(default_factory=Counter)
    up: bool = False
    resident: int = 0


def metrics_text(models: Mapping[str, ModelTally]) -> str:
    # prometheus_client's own counters would go to BentoML's files, which no other host reads.
    return exposition(_Tallies(models).collect())


def storage_text(is_away: bool, behind: int) -> str:
    up = GaugeMetricFamily("okazu_storage_up", "1 while shared storage answers.", not is_away)
    text = "Adapters that could not follow shared storage."
    return exposition([up, GaugeMetricFamily("okazu_storage_behind", text, behind)])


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
    is_own = labels.get("key", caller.key) == caller.key
    return is_own and caller.may_use(labels["model"], labels["adapter"])


class _Tallies:
    def __init__(self, models: Mapping[str, ModelTally]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        rows = [
            ([name, key], t) for name, m in self._models.items() for key, t in m.adapters.items()
        ]
        for kind, name, text in (
            (GaugeMetricFamily, "queue_depth", "Sequences that wait for their turn."),
            (GaugeMetricFamily, "running", "Sequences in the engine."),
            (CounterMetricFamily, "requests", "Requests, with those that failed."),
            (CounterMetricFamily, "cold_requests", "Requests whose adapter was not loaded."),
            (CounterMetricFamily, "prompt_tokens", "Tokens read, for finished sequences."),
            (CounterMetricFamily, "completion_tokens", "Tokens written, for finished sequences."),
            (CounterMetricFamily, "drafted_tokens", "Tokens guessed ahead for the model to check."),
            (CounterMetricFamily, "accepted_tokens", "Drafted tokens that were right."),
        ):
            family = kind(f"okazu_{name}", text, labels=_LABELS)
            for labels, tally in rows:
                family.add_metric(labels, getattr(tally, name))
            yield family
        for name, text in (
            ("queue_wait_seconds", "From a sequence's arrival to its turn."),
            ("time_to_first_token_seconds", "From a sequence's arrival to its first output."),
        ):
            times = HistogramMetricFamily(f"okazu_{name}", text, labels=_LABELS)
            for labels, tally in rows:
                histogram: Histogram = getattr(tally, name)
                buckets = zip(
                    [*map(str, _BOUNDS), "+Inf"], accumulate(histogram.counts), strict=True
                )
                times.add_metric(labels, list(buckets), histogram.total)
            yield times
        errors = CounterMetricFamily("okazu_errors", "Failed requests.", labels=[*_LABELS, "code"])
        for labels, tally in rows:
            for code, count in tally.errors.items():
                errors.add_metric([*labels, code], count)
        yield errors
        for each in fields(Usage):
            text = "Since the server's start, by the caller's key."
            usage = CounterMetricFamily(f"okazu_key_{each.name}", text, labels=["key", *_LABELS])
            for name, model in self._models.items():
                for (key, adapter), used in model.usage.items():
                    usage.add_metric([key, name, adapter], getattr(used, each.name))
            yield usage
        yield from self._engines()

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
