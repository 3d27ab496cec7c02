from hypothesis import given
from hypothesis import strategies as st

from okazu.verify.confidence import ACCURACIES, confusions, confusions_text, unreviewed


@given(
    st.lists(
        st.tuples(st.sampled_from([0.3, 0.6, 0.9, 1]), st.booleans(), st.integers(1, 200)),
        min_size=1,
    )
)
def test_the_share_is_the_largest_that_any_threshold_keeps_at_that_accuracy(groups):
    cases = [(probability, right) for probability, right, count in groups for _ in range(count)]
    figures = unreviewed(cases)
    for accuracy in ACCURACIES:
        kept = {least: [right for p, right in cases if p >= least] for least, _ in set(cases)}
        good = [least for least, some in kept.items() if 100 * sum(some) >= accuracy * len(some)]
        assert figures.get(f"threshold_{accuracy}") == min(good, default=None)
        assert figures[f"unreviewed_{accuracy}"] == len(kept[min(good)] if good else []) / len(
            cases
        )


def test_the_commonest_confusions_come_first():
    found = confusions([("a", "b"), *[("c ", "a")] * 2, *((str(n), "a") for n in range(5))])
    assert confusions_text(found).startswith("2 c as a, 1 a as b")
    assert confusions_text(found).endswith(", and 2 more") and confusions_text([]) == "none"
