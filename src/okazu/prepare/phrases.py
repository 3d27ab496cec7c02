"""The phrases that are common to many of an adapter's answers."""

import heapq
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

_LEAST_ANSWERS, _LEAST_SHARE = 10, 0.02
_MOST_ANSWERS, _MOST_UNITS = 1000, 500
# Each request carries them to the engine.
_MOST_PHRASES, _MOST_CHARACTERS = 64, 4000
# A phrase neither starts nor ends within a word, a number or a run of one character.
_UNIT = re.compile(r"([A-Za-z]+|[0-9]+|(.)\2*)", re.DOTALL)

_Places = list[tuple[int, int]]
"""Each is the index of an answer, and that of a unit in it."""


def common_phrases(answers: Sequence[str]) -> dict[str, int]:
    """The commonest, with how often each comes. One that is always part of a longer is left out.

    So any common text comes as often as the commonest phrase that holds it.
    """
    sample = answers[:: -(-len(answers) // _MOST_ANSWERS) or 1]
    texts = [["", *(m[0] for m in islice(_UNIT.finditer(a), _MOST_UNITS)), ""] for a in sample]
    least = max(_LEAST_ANSWERS, _LEAST_SHARE * len(texts))
    waiting: list[tuple[int, str, int, _Places]] = []

    def units(places: _Places, offset: int) -> set[str]:
        return {texts[answer][at + offset] for answer, at in places}

    def branch(phrase: str, length: int, places: _Places) -> None:
        groups: dict[str, _Places] = defaultdict(list)
        for answer, at in places:
            groups[texts[answer][at + length]].append((answer, at))
        for unit, group in groups.items():
            if unit and len({answer for answer, _ in group}) >= least:
                before = units(group, -1)
                if len(before) > 1 or "" in before:
                    heapq.heappush(waiting, (-len(group), phrase + unit, length + 1, group))

    branch("", 0, [(i, at) for i, text in enumerate(texts) for at in range(1, len(text) - 1)])
    found, room = dict[str, int](), _MOST_CHARACTERS
    while waiting and len(found) < _MOST_PHRASES:
        _, phrase, length, places = heapq.heappop(waiting)
        while len(after := units(places, length)) == 1 and "" not in after:
            phrase, length = phrase + after.pop(), length + 1
        if len(phrase) > 1:
            if len(phrase) > room:
                return found or {phrase[:room]: len(places)}
            found[phrase], room = len(places), room - len(phrase)
        branch(phrase, length, places)
    return found
