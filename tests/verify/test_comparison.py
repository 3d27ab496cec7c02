import json
from functools import partial
from itertools import product

import pytest
from scipy import stats

from okazu.catalog.project import Catalog
from okazu.records.reading import read_records
from okazu.verify.held_out import warn_of_overlap
from okazu.verify.questions import Question, as_questions
from okazu.verify.scores import Case, breakdown, score
from tests.harness import commands


def pairs(both, first, second, neither):
    kinds = product((True, False), repeat=2)
    return [
        kind
        for kind, count in zip(kinds, (both, first, second, neither), strict=True)
        for _ in range(count)
    ]


@pytest.mark.parametrize("table", [(36, 12, 2, 0), (20, 12, 2, 16), (1, 7, 9, 3), (11, 0, 25, 4)])
def test_the_interval_is_newcombes_from_scipys_wilson_intervals(table):
    found, columns = score("all", pairs(*table)), list(zip(*pairs(*table), strict=True))
    a, b = (stats.binomtest(sum(each), len(each)) for each in columns)
    (low_a, high_a), (low_b, high_b) = (each.proportion_ci(method="wilson") for each in (a, b))
    phi = stats.pearsonr(*(list(map(int, each)) for each in columns)).statistic
    cross = table[0] * table[3] - table[1] * table[2]
    phi *= max(1 - sum(table) / 2 / cross, 0) if cross > 0 else 1

    def margin(one, other):
        return (one**2 - 2 * phi * one * other + other**2) ** 0.5

    change = b.statistic - a.statistic
    assert found.low == pytest.approx(change - margin(b.statistic - low_b, high_a - a.statistic))
    assert found.high == pytest.approx(change + margin(high_b - b.statistic, a.statistic - low_a))


@pytest.mark.parametrize(
    "chances", [(0.8, 0.05, 0.05, 0.1), (0.3, 0.1, 0.4, 0.2), (0.9, 0.08, 0.01, 0.01)]
)
def test_the_interval_covers_the_true_difference_as_often_as_it_says(chances):
    tables = [(*each, 25 - sum(each)) for each in product(range(26), repeat=3) if sum(each) <= 25]
    scores = (score("all", pairs(*table)) for table in tables)
    covered = [each.low <= chances[2] - chances[1] <= each.high for each in scores]
    assert 0.94 < stats.multinomial.pmf(tables, 25, chances)[covered].sum() < 1


def test_scores_go_by_field_or_by_label():
    def parts(*rows):
        cases = [
            Case(Question((), right), (a, b), (a == right, b == right)) for right, a, b in rows
        ]
        return {
            each.name: tuple(mean * each.count for mean in each.means) for each in breakdown(cases)
        }

    assert parts(('{"a": 1, "b": 2}', '{"a": 1}', "[")) == {"field a": (1, 0), "field b": (0, 0)}
    assert parts(*["xxy", "xxx", "yxy", "yyy"]) == {"label x": (2, 1), "label y": (1, 2)}
    assert parts("xxy", "yyy") == {}


def test_compare_reports_what_changed_and_fails_on_a_regression(stub, fake):
    okazu = partial(commands.okazu, stub, **fake)
    (stub / "adapters/cron.yaml").write_text(
        "base: stub\nsource: ./cron.gguf\nverify: {match: contains, max_tokens: 2}"
    )
    rows = [f"<script>{number}</script>,support:" for number in range(12)]
    (stub / "examples.csv").write_text("\n".join(["prompt,completion", *rows]))
    options = "--examples", "examples.csv"
    worse = okazu(
        "compare", "support", "cron@1", *options, "--report", "out/a.html", status=1
    ).stdout
    assert "cron@1 is worse than support@1" in worse and "-100.0" in worse
    page = (stub / "out/a.html").read_text()
    assert (
        page.count('"Prompt">&lt;script&gt;') == 12 and "<script" not in page and "//" not in page
    )
    same = json.loads(okazu("compare", "stub", "stub-q4:cron", *options, "--json", status=3).stdout)
    assert same["names"] == ["stub", "stub-q4:cron@1"] and not same["regression"]
    assert "Give --examples" in okazu("compare", "stub", "cron", status=1).stderr


def test_examples_that_are_also_in_the_training_data_are_named(stub, capsys):
    (stub / "data.csv").write_text("prompt,completion\nWhere is  my LAMP?,shipping\nHello,other")
    (stub / "examples.csv").write_text("prompt,completion\nBye,other\nwhere is my lamp?,shipping")
    (stub / "adapters/router.yaml").write_text("base: stub\ntrain: ../data.csv")
    questions = as_questions(read_records(stub / "examples.csv"))
    warn_of_overlap(Catalog.load(stub).adapters["router"], questions)
    assert "1 of 2 examples are also in the training data of router" in capsys.readouterr().err
