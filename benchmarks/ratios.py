"""How the benchmarks with goals report: the median of the rounds' ratios, with their range."""

from statistics import median


def is_met(title, ours, theirs, goal, *, at_most=False):
    ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
    met = median(ratios) <= goal if at_most else median(ratios) >= goal
    print(
        f"{title}: {median(ours):.4g} against {median(theirs):.4g}, {median(ratios):.2f} times "
        f"({ratios[0]:.2f} to {ratios[-1]:.2f}); goal {goal:.2f}, {'met' if met else 'missed'}",
        flush=True,
    )
    return met
