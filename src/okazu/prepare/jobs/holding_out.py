"""Which records a training holds out. It needs no torch, since drafts must avoid the same ones."""

import random
from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")


def split(records: Sequence[Item], share: float, seed: int) -> tuple[list[Item], list[Item]]:
    """Those to learn from, and those held out."""
    shuffled, count = list(records), int(len(records) * share)
    random.Random(seed).shuffle(shuffled)
    return shuffled[count:], shuffled[:count]
