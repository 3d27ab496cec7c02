"""The temperature at which a classifier is as sure as it is right, by records that it never saw."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from .micro_batches import NotFinite, answer_of

Choice = tuple[Any, int]
"""The logits of what could be chosen, and the place of the right one."""
_LEAST_CHOICES = 10


def best_temperature(choices: Sequence[Choice]) -> float:
    if len(choices) < _LEAST_CHOICES:
        return 1
    tried = 2 ** torch.linspace(-8, 4, 193)
    # As in Platt's scaling: that all of a few answers are right does not make the next one certain.
    doubt, losses = 1 / (len(choices) + 2), torch.zeros(len(tried))
    for logits, right in choices:
        rival = logits.index_fill(0, torch.tensor(right), -torch.inf).argmax()
        logprobs = (logits / tried[:, None]).log_softmax(1)
        losses -= (1 - doubt) * logprobs[:, right] + doubt * logprobs[:, rival]
    if not losses.isfinite().all():
        raise NotFinite
    return float(tried[losses.argmin()])


def mean_loss(choices: Sequence[Choice]) -> float:
    return -sum(float(logits.log_softmax(0)[right]) for logits, right in choices) / len(choices)


@torch.no_grad()  # type: ignore[untyped-decorator]
def written_choices(
    trainer: Any, rows: Sequence[dict[str, Any]], every: Sequence[dict[str, Any]]
) -> list[Choice]:
    """One for each token of an answer at which labels part, as `engines/labels.py` asks them."""
    after: dict[tuple[int, ...], set[int]] = defaultdict(set)
    for answer in set(map(answer_of, every)):
        for depth, token in enumerate(answer):
            after[answer[:depth]].add(token)
    choices = []
    for row in rows:
        answer, steps = answer_of(row), trainer.answer_logits(row).cpu()
        for depth, token in enumerate(answer):
            if len(ids := sorted(after[answer[:depth]])) > 1:
                choices.append((steps[depth, ids], ids.index(token)))
    return choices
