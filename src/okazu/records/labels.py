"""Records whose answers are labels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache

from okazu.errors import OkazuError
from okazu.generation import Message
from okazu.records.reading import Record

_MOST, _LONGEST, _LEAST_EACH = 200, 60, 3
_REPEATED = 0.9


def label_for(answer: str, labels: tuple[str, ...]) -> str | None:
    """The one that is meant, whatever its case and its blanks."""
    return answer.strip() if answer.strip() in labels else _spellings(labels).get(_bare(answer))


def labels_in(records: Sequence[Record]) -> tuple[str, ...]:
    """If the answers are a small set of short texts, each in its commonest spelling."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        for answer in _answers(record).values():
            text = answer.content.strip()
            is_short = 0 < len(text) <= _LONGEST and "\n" not in text and text[0] not in "{["
            if not is_short or answer.tool_calls or answer.reasoning or record.tools:
                return ()
            spellings[_bare(text)][text] += 1
    counts = [each.total() for each in spellings.values()]
    is_few = 2 <= len(counts) <= min(_MOST, sum(counts) / _LEAST_EACH)
    if not is_few or sum(count for count in counts if count > 1) < _REPEATED * sum(counts):
        return ()
    return tuple(sorted(each.most_common(1)[0][0] for each in spellings.values()))


def spelt_as_labels(records: Sequence[Record], labels: tuple[str, ...]) -> list[Record]:
    """With each answer as its label is written."""
    spelt = []
    for record in records:
        messages = list(record.messages)
        for index, answer in _answers(record).items():
            if answer.tool_calls or (label := label_for(answer.content, labels)) is None:
                raise OkazuError(
                    f"{record.place}: its answer, {answer.content[:_LONGEST]!r}, is none of the "
                    "declared labels. Correct it, add it to them, or train with --no-labels."
                )
            messages[index] = Message("assistant", label)
        spelt.append(Record(record.place, tuple(messages), bad=record.bad))
    return spelt


def _answers(record: Record) -> dict[int, Message]:
    turns = enumerate(record.messages)
    return {i: turn for i, turn in turns if turn.role == "assistant" and i not in record.bad}


@lru_cache(maxsize=16)
def _spellings(labels: tuple[str, ...]) -> dict[str, str]:
    return {_bare(label): label for label in labels}


def _bare(text: str) -> str:
    return " ".join(text.casefold().split())
