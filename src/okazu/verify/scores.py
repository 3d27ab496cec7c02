"""Two sides' values on the same examples, as means with their paired difference, and a verdict."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from okazu.verify.intervals import of_paired_means, of_paired_rates
from okazu.verify.questions import Question, matches

Unit = Literal["passes", "wins", "share", "bits", "number"]
"""With `passes` and `wins`, each value is 0 or 1. Only `bits` are better when they are fewer."""
Outcome = Literal["better", "worse", "same", "unclear", "unranked"]
"""For the second side. A measure cannot rank an answer against its own yardstick."""
_MOST_GROUPS, _LONGEST_LABEL, _FLOOR = 50, 60, 0.1


@dataclass(frozen=True)
class Case:
    question: Question
    answers: tuple[str, str]
    values: tuple[float, float] | None
    """By the first measure, unless that failed on this case."""


@dataclass(frozen=True)
class Score:
    name: str
    unit: Unit
    count: int
    means: tuple[float, float]
    low: float
    high: float
    """The 95% interval of the second's mean less the first's."""
    blind: str = ""
    """Why it cannot tell the two apart, whatever their worth."""

    @property
    def difference(self) -> float:
        return self.means[1] - self.means[0]

    @property
    def sign(self) -> int:
        return -1 if self.unit == "bits" else 1

    @property
    def outcome(self) -> Outcome:
        if self.low > 0 or self.high < 0:
            return "better" if self.sign * self.difference > 0 else "worse"
        return "unclear" if self.blind else "same"

    def shown(self, value: float, sign: str = "") -> str:
        is_share = self.unit not in ("bits", "number")
        return f"{100 * value:{sign}.1f}{'%' * (not sign)}" if is_share else f"{value:{sign}.3f}"

    @property
    def cells(self) -> tuple[str, ...]:
        """Both means, the difference and its interval. Shares differ in points."""
        ends = " to ".join(self.shown(each, "+") for each in (self.low, self.high))
        interval = ends if math.isfinite(self.low) else "too few"
        return *map(self.shown, self.means), self.shown(self.difference, "+"), interval


def score(
    name: str, pairs: Sequence[tuple[float, float]], unit: Unit = "passes", blind: str = ""
) -> Score:
    means = fmean(pair[0] for pair in pairs), fmean(pair[1] for pair in pairs)
    is_binary = unit in ("passes", "wins")
    low, high = of_paired_rates(pairs) if is_binary else of_paired_means(pairs)
    if unit == "passes" and max(means) < _FLOOR:
        blind = "hardly any answer of either passes"
    elif not math.isfinite(low):
        blind = "there are too few examples"
    elif not is_binary and len({value for pair in pairs for value in pair}) == 1:
        blind = f"{name} gives every answer the same score"
    return Score(name, unit, len(pairs), means, low, high, blind)


def outcome_of(scores: Sequence[Score]) -> tuple[Outcome, str]:
    """With the cause, if it is unclear."""
    by = {each.outcome: each for each in scores}
    if "better" in by and "worse" in by:
        return "unclear", f"{by['better'].name} and {by['worse'].name} disagree"
    for outcome in ("worse", "better", "same"):
        if outcome in by:
            return outcome, ""
    return "unclear", by["unclear"].blind


def breakdown(cases: Sequence[Case]) -> list[Score]:
    """By field where the right answers are JSON objects, and by label where they repeat."""
    groups: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for case in cases:
        first, second = (dict(_fields(each)) for each in case.answers)
        for name, value in _fields(case.question.expected or ""):
            same = (
                name in each and matches(each[name], value, "exact") for each in (first, second)
            )
            groups[f"field {name}"].append((next(same), next(same)))
    if not groups:
        for case in cases:
            groups[f"label {(case.question.expected or '').strip()}"].append(case.values or (0, 0))
        if (
            len(groups) > min(len(cases) / 2, _MOST_GROUPS)
            or max(map(len, groups)) > _LONGEST_LABEL
        ):
            return []
    return [score(name, pairs) for name, pairs in sorted(groups.items())[:_MOST_GROUPS]]


def _fields(text: str) -> Iterator[tuple[str, str]]:
    try:
        found = json.loads(text)
        if isinstance(found, dict):
            yield from [(name, json.dumps(value)) for name, value in found.items()]
    except (ValueError, RecursionError):
        return
