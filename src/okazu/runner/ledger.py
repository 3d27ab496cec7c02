"""A server's counts by day, kept until they are in shared storage."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta

from okazu.store.reports import Report, Row, Subject

_DAYS = 30
Counts = dict[Subject, Counter[str]]


def today() -> date:
    return datetime.now(UTC).date()


def first_day() -> date:
    """Of those that are summed."""
    return today() - timedelta(_DAYS - 1)


class Ledger:
    def __init__(self) -> None:
        self._days: dict[date, Counts] = {}
        self.unwritten: set[date] = set()

    def add(self, subject: Subject, counts: Mapping[str, int]) -> None:
        if (day := today()) not in self._days:
            self.forget_past()
            self._days[day] = defaultdict(Counter)
        self._days[day][subject].update(counts)
        self.unwritten.add(day)

    def report(self, day: date) -> Report:
        rows = self._days.get(day, {}).items()
        return Report(rows=[Row(subject=subject, counts=counts) for subject, counts in rows])

    def totals(self) -> Counts:
        """Of a server that has no shared storage, and so keeps each day until it is too old."""
        counts: Counts = defaultdict(Counter)
        for subject, own in (each for day in self._days.values() for each in day.items()):
            counts[subject].update(own)
        return counts

    def forget_past(self) -> None:
        """Yesterday stays, for a clock that is set back."""
        self.unwritten = {day for day in self.unwritten if day >= first_day()}
        for day in self._days.keys() - self.unwritten:
            if day < today() - timedelta(1):
                del self._days[day]
