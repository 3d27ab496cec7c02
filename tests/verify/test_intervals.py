"""In seeded simulations, each 95% interval covers the truth that often."""

import math
import random
from collections import Counter
from statistics import fmean

import pytest
from scipy import stats

from okazu.project.traffic import Live
from okazu.store.reports import timed
from okazu.verify.intervals import _student, of_means, of_paired_means, of_paired_rates, of_rates

RUNS = 1500
# Two standard errors of the simulation below 95%.
LEAST = 0.95 - 2 * math.sqrt(0.95 * 0.05 / RUNS)


def coverage(interval, truth):
    draw = random.Random(0)
    return fmean(low <= truth <= high for low, high in (interval(draw) for _ in range(RUNS)))


def losses(draw):
    hardness = draw.lognormvariate(0, 0.5)
    return hardness, hardness * draw.lognormvariate(-0.1, 0.3)


def overlaps(draw):
    return draw.betavariate(2, 5), draw.betavariate(3, 4)


def few_changes(draw):
    first = draw.betavariate(4, 2)
    return first, first * (draw.random() > 0.06)


@pytest.mark.parametrize("count", [10, 50])
@pytest.mark.parametrize(
    ("pair", "truth"),
    [(losses, math.exp(0.125) * math.expm1(-0.055)), (overlaps, 1 / 7), (few_changes, -0.04)],
)
def test_paired_means(pair, truth, count):
    found = coverage(lambda draw: of_paired_means([pair(draw) for _ in range(count)]), truth)
    assert LEAST < found < (1 if pair is few_changes else 0.99) + 1e-9


@pytest.mark.parametrize("chances", [(0.3, 0.5, 0.2), (0.02, 0.1, 0.88), (0.5, 0.5, 0)])
def test_a_judges_wins(chances):
    def interval(draw):
        return of_paired_rates(draw.choices([(1, 0), (0, 1), (0, 0)], chances, k=40))

    assert LEAST < coverage(interval, chances[1] - chances[0]) < 0.995


@pytest.mark.parametrize(("rates", "counts"), [((0.05, 0.6), (19, 21)), ((0.01, 0.01), (900, 100))])
def test_the_rates_of_a_canary(rates, counts):
    def interval(draw):
        sides = zip(rates, counts, strict=True)
        return of_rates(*((sum(draw.random() < p for _ in range(n)), n) for p, n in sides))

    assert LEAST < coverage(interval, rates[1] - rates[0]) < 0.995


def test_the_latency_of_a_canary():
    def interval(draw):
        sides = Counter(), Counter()
        for side, typical, count in zip(sides, (0.2, 0.3), (90, 12), strict=True):
            for _ in range(count):
                side.update(timed(typical * draw.lognormvariate(0, 1)))
        return of_means(*(Live(side).times for side in sides))

    assert LEAST < coverage(interval, math.log(1.5)) < 0.98


@pytest.mark.parametrize("freedom", [2, 3, 9, 199])
def test_students_point_is_scipys(freedom):
    assert _student(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=0.01)
