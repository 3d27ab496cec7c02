import math
import random

import pytest

from okazu.verify import measures
from okazu.verify.questions import matches


def scores(rows):
    totals = [math.log(sum(map(math.exp, row))) for row in rows]
    return [
        {i: v - total for i, v in enumerate(row)} for row, total in zip(rows, totals, strict=True)
    ]


def logits(draw, spread):
    return [[draw.gauss(0, spread) for _ in range(30)] for _ in range(40)]


def added(*terms):
    """The sum of (weight, rows) terms."""
    return [[sum(w * rows[s][i] for w, rows in terms) for i in range(30)] for s in range(40)]


def test_the_figures_are_those_of_their_definitions():
    reference = [{0: math.log(0.5), 1: math.log(0.25)}]
    served = [{0: math.log(0.125), 1: math.log(0.75)}]
    expected = 0.5 * math.log(4) + 0.25 * math.log(1 / 3) + 0.25 * math.log(2)
    assert measures.kl(reference, served) == pytest.approx(expected)
    assert measures.perplexity(reference * 2, [0, 1]) == pytest.approx(math.sqrt(8))
    assert measures.agreement(reference * 2, served + reference) == 0.5


@pytest.mark.parametrize("seed", range(5))
def test_kl_over_the_likeliest_tokens_is_a_lower_bound_of_the_full_one(seed):
    draw = random.Random(seed)
    reference, served = scores(logits(draw, 2)), scores(logits(draw, 2))
    top = [dict(sorted(step.items(), key=lambda pair: -pair[1])[:10]) for step in served]
    assert 0 < measures.kl(reference, top) < measures.kl(reference, served)
    assert measures.kl(served, top) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("scale", measures.SCALES)
def test_an_adapters_scale_is_found_under_a_quantizers_larger_error(scale):
    draw = random.Random(0)
    base, effect, error = logits(draw, 2), logits(draw, 0.5), logits(draw, 1)
    reference = {s: scores(added((1, base), (s, effect))) for s in measures.SCALES}
    served = [scores(added((1, base), (1, error), (s, effect))) for s in (scale, 0)]
    assert measures.served_scale(*served, reference) == scale


@pytest.mark.parametrize(
    ("answer", "expected", "how", "passes"),
    [
        (" 0 9 * * *\n", "0 9 * * *", "exact", True),
        ('{"b":1,"a":null}', '{"a": null, "b": 1}', "exact", True),
        ('{"a": true}', '{"a": 1}', "exact", False),
        ("<think>\n\n</think>\n\nParis", "Paris", "exact", True),
        ("It is Paris.", "paris", "exact", False),
        ("It is Paris.", "paris", "contains", True),
    ],
)
def test_an_answer_matches_by_its_words_or_its_json(answer, expected, how, passes):
    assert matches(answer, expected, how) == passes
