"""How an adapter's versions do on live requests, from the servers' counts."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from okazu.runner.ledger import first_day
from okazu.store.history import History
from okazu.store.reports import LOG_SCALE, Row
from okazu.store.shared import Storage
from okazu.verify.intervals import Interval, of_means, of_rates


@dataclass(frozen=True)
class Live:
    counts: Counter[str]

    @property
    def errors(self) -> tuple[int, int]:
        """So many of so many, not counting bad requests. One may fail on the day after it came."""
        return min(self.counts["faults"], self.counts["requests"]), self.counts["requests"]

    @property
    def bad(self) -> tuple[int, int]:
        """A rating may take back one that is too old to be counted."""
        bad, good = (max(self.counts[rating], 0) for rating in ("bad", "good"))
        return bad, bad + good

    @property
    def times(self) -> tuple[int, float, float]:
        """The count, the sum and the sum of squares, of the logarithms of the seconds."""
        counts = self.counts
        return counts["timed"], counts["log_time"] / LOG_SCALE, counts["log_time_2"] / LOG_SCALE**2

    def figures(self) -> dict[str, Any]:
        count, total, _ = self.times
        figures = {"requests": self.errors[1], "errors": self.errors[0]}
        figures |= {"rated": self.bad[1], "rated_bad": self.bad[0]}
        return {**figures, "seconds": math.exp(total / count) if count else None}


def stored_rows(storage: Storage) -> tuple[list[Row], int]:
    """With the number of reports that cannot be read."""
    reports = [report for _, report in storage.reports(first_day(), {}).values()]
    return [row for report in reports if report for row in report.rows], reports.count(None)


def live_figures(history: History, rows: Sequence[Row], served: Sequence[str]) -> dict[str, Any]:
    """By each version's id. Of two that are served, only the hours in which both were count."""
    pairs = [" ".join(served), " ".join(served[::-1])] if len(served) > 1 else []
    by_id: dict[str, Counter[str]] = defaultdict(Counter)
    rows = [row for row in rows if not pairs or row.subject.canary in pairs]
    for subject, counts in ((row.subject, row.counts) for row in rows):
        if subject.adapter == history.name and subject.version_id in history.versions:
            by_id[subject.version_id].update(counts)
    found = {id: Live(counts).figures() for id, counts in by_id.items()}
    if pairs and by_id.keys() >= set(served):
        stable, canary = sorted(served, key=history.traffic.stable.__ne__)
        if history.traffic.shares.keys() != set(served):  # Another clone has decided since.
            stable, canary = rows[0].subject.canary.split()
        against = _differences(Live(by_id[stable]), Live(by_id[canary]))
        found[canary]["against"] = against | {"version": history.label(stable)}
    return found


def _differences(stable: Live, canary: Live) -> dict[str, Any]:
    """95% intervals: on the canary's rates less the stable version's, and on its time over that."""

    def bounded(interval: Interval) -> Interval | None:
        return interval if math.isfinite(interval[0]) else None

    times = bounded(of_means(stable.times, canary.times))
    return {
        "error_rate": bounded(of_rates(stable.errors, canary.errors)),
        "bad_rate": bounded(of_rates(stable.bad, canary.bad)),
        "time_ratio": times and tuple(map(math.exp, times)),
    }
