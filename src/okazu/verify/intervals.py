"""95% intervals on the second side's figure less the first's."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

Interval = tuple[float, float]
UNBOUNDED = -math.inf, math.inf
_Z, _LEAST, _ENOUGH_CHANGES = NormalDist().inv_cdf(0.975), 3, 10


def of_paired_rates(pairs: Sequence[tuple[float, float]]) -> Interval:
    """Newcombe's, for values of 0 and 1. It holds near 0% and 100% too."""
    count, both = len(pairs), sum(map(all, pairs))
    first, second = (round(sum(pair[side] for pair in pairs)) for side in (0, 1))
    spread = math.sqrt(first * (count - first) * second * (count - second))
    together: float = both * count - first * second
    together = max(together - count / 2, 0) if together > 0 else together
    return of_rates((first, count), (second, count), together / spread if spread else 0)


def of_rates(first: tuple[int, int], second: tuple[int, int], phi: float = 0) -> Interval:
    """Newcombe's, for so many of so many on each side. `phi` is their correlation."""
    if not first[1] or not second[1]:
        return UNBOUNDED
    (below_a, above_a), (below_b, above_b) = _wilson(*first), _wilson(*second)

    def margin(one: float, other: float) -> float:
        return math.sqrt(max(one**2 - 2 * phi * one * other + other**2, 0))

    change = second[0] / second[1] - first[0] / first[1]
    return change - margin(below_b, above_a), change + margin(above_b, below_a)


def of_paired_means(pairs: Sequence[tuple[float, float]]) -> Interval:
    """Student's, with room for one more difference that is as far out as any may be.

    Without that room it is far too narrow where few answers change, or a few change a lot.
    """
    if (count := len(pairs)) < _LEAST:
        return UNBOUNDED
    mean = fmean(changes := [b - a for a, b in pairs])
    farthest = max(abs(each - mean) for each in changes)
    if sum(map(bool, changes)) < min(count, _ENOUGH_CHANGES):  # They show little of their size.
        farthest = max(farthest, max(map(max, pairs)) - min(map(min, pairs)))
    squares = sum((each - mean) ** 2 for each in changes) + farthest**2
    half = _student(count - 1) * math.sqrt(squares / (count - 1) / count)
    return mean - half, mean + half


def of_means(first: tuple[int, float, float], second: tuple[int, float, float]) -> Interval:
    """Welch's, from each side's count, sum and sum of squares."""
    if (least := min(first[0], second[0])) < _LEAST:
        return UNBOUNDED
    variance = sum(max(sq - total**2 / n, 0) / (n - 1) / n for n, total, sq in (first, second))
    change, half = second[1] / second[0] - first[1] / first[0], _student(least - 1) * variance**0.5
    return change - half, change + half


def _wilson(passes: int, count: int) -> Interval:
    """How far Wilson's interval reaches below the rate, and above it."""
    centre = (passes + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(passes * (count - passes) / count + _Z**2 / 4) / (count + _Z**2)
    return passes / count - centre + half, centre + half - passes / count


def _student(freedom: int) -> float:
    """Fisher's expansion of its 97.5% point. It is within 1% from two degrees of freedom."""
    terms = (_Z, 2.37227, 2.82250, 2.55585, 1.58953)
    return sum(term / freedom**power for power, term in enumerate(terms))
