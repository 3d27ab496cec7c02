"""Figures from log-probabilities, worked out one way for every format and engine."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from okazu.engines.session import Scores

SCALES = (0, 0.25, 0.5, 1, 2, 4, 8)
"""The multiples of an adapter's strength that PEFT is asked about."""

NO_ENCODER = -1
"""In the place of a scale: the adapter without its LoRA on the image encoder."""

IMPOSSIBLE = -9999.0
"""Stands for a log-probability that is no finite number."""

_LEAST_REST = 1e-6
# Another scale than 1 must explain what was served this much better, or noise could choose it.
_CLEARLY = 0.8


def perplexity(scores: Scores, tokens: Sequence[int]) -> float:
    mean = fmean(step.get(token, IMPOSSIBLE) for step, token in zip(scores, tokens, strict=True))
    return math.exp(min(-mean, 100))


def kl(reference: Scores, served: Scores) -> float:
    """The mean divergence over the tokens that both report, with all others as one more.

    Joining tokens can only lower a divergence, so it is a lower bound on the full one.
    """
    return fmean(_step_kl(*steps) for steps in zip(reference, served, strict=True))


def _step_kl(reference: Mapping[int, float], served: Mapping[int, float]) -> float:
    pairs = [(reference[token], served[token]) for token in reference.keys() & served.keys()]
    rests = [max(1 - sum(math.exp(pair[side]) for pair in pairs), _LEAST_REST) for side in (0, 1)]
    pairs.append((math.log(rests[0]), math.log(rests[1])))
    return max(0.0, sum(math.exp(p) * (p - q) for p, q in pairs))


def agreement(reference: Scores, served: Scores) -> float:
    """The share of steps at which both find the same token likeliest."""
    return fmean(_top(one) == _top(other) for one, other in zip(reference, served, strict=True))


def _top(step: Mapping[int, float]) -> int:
    return max(sorted(step), key=step.__getitem__)


def served_scale(adapted: Scores, base: Scores, reference: Mapping[float, Scores]) -> float:
    """The scale at which PEFT moves the logits most as the adapter does on the engine.

    Each side's own base is taken off first, which takes most of a quantizer's error with it. A
    strong adapter can undo some of that error, and then seems weaker, so the logits as they stand
    must agree.
    """
    moved = {
        s: _distance(_less(adapted, base), _less(r, reference[0])) for s, r in reference.items()
    }
    best = min(moved, key=moved.__getitem__)
    agreed = _distance(adapted, reference[best]) < _distance(adapted, reference[1])
    return best if agreed and moved[best] < _CLEARLY * moved[1] else 1


def has_encoder_lora(served: Scores, whole: Scores, text_alone: Scores) -> bool | None:
    """By which of PEFT's two it is clearly nearer to. None if rounding hides the difference."""
    gaps = _distance(served, whole), _distance(served, text_alone)
    return gaps[0] < gaps[1] if min(gaps) < _CLEARLY * max(gaps) else None


def _less(scores: Scores, other: Scores) -> Scores:
    pairs = zip(scores, other, strict=True)
    return [{t: one[t] - two[t] for t in one.keys() & two.keys()} for one, two in pairs]


def _distance(scores: Scores, other: Scores) -> float:
    """The sum of squared gaps. A shift of every logit at one step changes nothing."""
    gaps = [list(step.values()) for step in _less(scores, other) if step]
    return sum(sum(gap**2 for gap in step) - sum(step) ** 2 / len(step) for step in gaps)
