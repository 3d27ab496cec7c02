"""Two lists of answers to the same examples, as pass rates and their paired difference."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

from okazu.verify.questions import Question, matches

_Z = NormalDist().inv_cdf(0.975)
_MOST_GROUPS, _LONGEST_LABEL = 50, 60


@dataclass(frozen=True)
class Case:
    question: Question
    answers: tuple[str, str]
    passed: tuple[bool, bool]


@dataclass(frozen=True)
class Score:
    name: str
    count: int
    passes: tuple[int, int]
    low: float
    high: float
    """The 95% interval of the second's pass rate less the first's."""

    @property
    def rates(self) -> tuple[float, float]:
        return self.passes[0] / self.count, self.passes[1] / self.count

    @property
    def difference(self) -> float:
        return (self.passes[1] - self.passes[0]) / self.count


def score(name: str, pairs: Sequence[tuple[bool, bool]]) -> Score:
    """The interval is Newcombe's for paired proportions, which holds near 0% and 100% too."""
    count, both = len(pairs), sum(map(all, pairs))
    first, second = (sum(pair[side] for pair in pairs) for side in (0, 1))
    spread = math.sqrt(first * (count - first) * second * (count - second))
    together: float = both * count - first * second
    together = max(together - count / 2, 0) if together > 0 else together
    phi = together / spread if spread else 0
    (below_a, above_a), (below_b, above_b) = _wilson(first, count), _wilson(second, count)

    def margin(one: float, other: float) -> float:
        return math.sqrt(max(one**2 - 2 * phi * one * other + other**2, 0))

    change = (second - first) / count
    low, high = change - margin(below_b, above_a), change + margin(above_b, below_a)
    return Score(name, count, (first, second), low, high)


def _wilson(passes: int, count: int) -> tuple[float, float]:
    """How far Wilson's interval reaches below the rate, and above it."""
    centre = (passes + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(passes * (count - passes) / count + _Z**2 / 4) / (count + _Z**2)
    return passes / count - centre + half, centre + half - passes / count


def breakdown(cases: Sequence[Case]) -> list[Score]:
    """By field where the right answers are JSON objects, and by label where they repeat."""
    groups: dict[str, list[tuple[bool, bool]]] = defaultdict(list)
    for case in cases:
        first, second = (dict(_fields(each)) for each in case.answers)
        for name, value in _fields(case.question.expected or ""):
            same = (
                name in each and matches(each[name], value, "exact") for each in (first, second)
            )
            groups[f"field {name}"].append((next(same), next(same)))
    if not groups:
        for case in cases:
            groups[f"label {(case.question.expected or '').strip()}"].append(case.passed)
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
