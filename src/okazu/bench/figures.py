"""A level's timings as figures: ours, and LLMPerf's."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from okazu.bench.load import Load
from okazu.bench.sending import Timing

_QUANTILES = (25, 50, 75, 90, 95, 99)
Row = dict[str, Any]


@dataclass(frozen=True)
class Level:
    load: Load
    timings: Sequence[Timing]

    @property
    def good(self) -> list[Timing]:
        return [each for each in self.timings if not each.error]

    @property
    def errors(self) -> Counter[str]:
        return Counter(each.error for each in self.timings if each.error)

    @property
    def seconds(self) -> float:
        return max(t.began + t.ended for t in self.timings) - min(t.began for t in self.timings)

    @property
    def tokens_per_second(self) -> float:
        return sum(each.output_tokens for each in self.good) / self.seconds

    def row(self, label: str) -> Row:
        good = self.good
        series = {
            "ttft_s": [t.first for t in good],
            "itl_s": [
                (t.last - t.first) / (t.output_tokens - 1) for t in good if t.output_tokens > 1
            ],
            "latency_s": [t.ended for t in good],
            "request_tokens_per_s": [t.output_tokens / t.ended for t in good],
        }
        row: Row = {"label": label, "concurrency": self.load.concurrency, "rate": self.load.rate}
        row |= {"requests": len(self.timings), "errors": len(self.timings) - len(good)}
        row |= {"tokens_per_s": self.tokens_per_second, "requests_per_s": len(good) / self.seconds}
        for name, values in series.items():
            row |= {f"{name}_{key}": value for key, value in _statistics(values, "p").items()}
        return row

    def llmperf_summary(self, name: str) -> Row:
        """By LLMPerf's own definitions: its inter-token latency takes in the first token's."""
        good, load = self.good, self.load
        series: dict[str, Sequence[float]] = {
            "inter_token_latency_s": [t.last / max(t.output_tokens, 1) for t in good],
            "ttft_s": [t.first for t in good],
            "end_to_end_latency_s": [t.ended for t in good],
            "request_output_throughput_token_per_s": [t.output_tokens / t.ended for t in good],
            "number_input_tokens": [t.input_tokens for t in good],
            "number_output_tokens": [t.output_tokens for t in good],
        }
        results: Row = {
            f"{metric}_{key}": value
            for metric, values in series.items()
            for key, value in _statistics(values, "quantiles_p").items()
        }
        results |= {
            "num_requests_started": len(self.timings),
            "error_rate": self.errors.total() / len(self.timings),
            "number_errors": self.errors.total(),
            "error_code_frequency": str(dict(self.errors)),
            "mean_output_throughput_token_per_s": self.tokens_per_second,
            "num_completed_requests": len(good),
            "num_completed_requests_per_min": 60 * len(good) / self.seconds,
        }
        return {
            "version": "2023-08-31",
            "name": name,
            "model": ",".join(load.models),
            "mean_input_tokens": load.input.mean,
            "stddev_input_tokens": load.input.deviation,
            "mean_output_tokens": load.output.mean,
            "stddev_output_tokens": load.output.deviation,
            "num_concurrent_requests": load.concurrency,
            **{f"results_{key}": value for key, value in results.items()},
            "timestamp": int(time.time()),
        }


def _statistics(values: Sequence[float], quantile: str) -> dict[str, float | None]:
    names = [*(f"{quantile}{each}" for each in _QUANTILES), "mean", "min", "max", "stddev"]
    if not values:
        return dict.fromkeys(names)
    spread = float(numpy.std(values, ddof=1)) if len(values) > 1 else None
    found = [*numpy.percentile(values, _QUANTILES), numpy.mean(values), min(values), max(values)]
    return dict(zip(names, [*map(float, found), spread], strict=True))


def highest_within(rows: Sequence[Row], limits: dict[str, float]) -> Row | None:
    """The highest level with no error whose 95th percentiles, and all lower levels', keep these."""
    best = None
    for row in sorted(rows, key=lambda row: row["rate"] or row["concurrency"]):
        if row["errors"] or any((row[f"{name}_p95"] or 0) > most for name, most in limits.items()):
            break
        best = row
    return best
