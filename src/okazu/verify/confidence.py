"""What a classifier's probabilities are good for, by its answers to examples."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

ACCURACIES = (95, 99)
_SHOWN_CONFUSIONS = 5


def unreviewed(cases: Sequence[tuple[float, bool]]) -> dict[str, float]:
    """For each accuracy, the lowest threshold that reaches it, and the share of cases at or above.

    A case is an answer's probability, and whether that answer is right.
    """
    figures, count, right = {f"unreviewed_{each}": 0.0 for each in ACCURACIES}, 0, 0
    for probability, same in groupby(sorted(cases, reverse=True), lambda case: case[0]):
        verdicts = [is_right for _, is_right in same]
        count, right = count + len(verdicts), right + sum(verdicts)
        for accuracy in (each for each in ACCURACIES if 100 * right >= each * count):
            figures[f"unreviewed_{accuracy}"] = count / len(cases)
            figures[f"threshold_{accuracy}"] = probability
    return figures


def unreviewed_text(figures: Mapping[str, float]) -> str:
    def part(accuracy: int) -> str:
        text = f"{figures[f'unreviewed_{accuracy}']:.0%} at {accuracy}% accuracy"
        if (least := figures.get(f"threshold_{accuracy}")) is None:
            return text
        return f"{text} (probability {int(1000 * least) / 1000:.3f} or more)"

    return ", ".join(map(part, ACCURACIES))


def confusions(wrong: Iterable[tuple[str, str]]) -> list[tuple[str, str, int]]:
    """Each expected label with the one that was given for it, the commonest first."""
    counts = Counter((expected.strip(), given) for expected, given in wrong)
    return [(*pair, count) for pair, count in counts.most_common()]


def confusions_text(found: Sequence[Sequence[object]]) -> str:
    shown = [f"{count} {right} as {given}" for right, given, count in found[:_SHOWN_CONFUSIONS]]
    rest = len(found) - len(shown)
    return ", ".join(shown) + f", and {rest} more" * bool(rest) or "none"
