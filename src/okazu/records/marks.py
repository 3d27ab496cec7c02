"""The marks by which a data set says that a record or an answer is not to be learnt."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from okazu.errors import OkazuError

_SWITCHES = ("train", "training", "weight", "kto_tag")
_WORDS = {"false": False, "no": False, "true": True, "yes": True}
UNCLEAR_LABEL = (
    "Its label is 0, which may mark a bad answer or name a class. Write false and true for bad and "
    "good answers, or rename the field."
)


class MarkedBad(OkazuError):
    """The record has no answer to learn, or to take as right."""


def is_bad(fields: Mapping[str, Any]) -> bool:
    """Of a record or a message. A `label` that is itself the answer has another name by now."""
    return value_of(fields.get("label")) is False or any(
        value_of(fields.get(name)) == 0 for name in _SWITCHES
    )


def is_bad_turn(fields: Mapping[str, Any]) -> bool:
    """An answer of which only a part is marked is left out whole."""
    lists = (fields.get(name) for name in ("content", "train_detail", "training_detail"))
    spans = (span for each in lists if isinstance(each, list) for span in each)
    return (
        is_bad(fields)
        or value_of(fields.get("label")) == 0
        or value_of(fields.get("loss")) is False
        or value_of(fields.get("masked")) is True
        or any(isinstance(span, dict) and value_of(span.get("train")) == 0 for span in spans)
    )


def value_of(cell: object) -> bool | float | str | None:
    """A table holds every value as a text, such as FALSE or 0.0."""
    if cell is None or isinstance(cell, bool):
        return cell
    text = str(cell).strip().lower()
    with suppress(ValueError):
        return float(text.replace(",", "."))
    return _WORDS.get(text, text)
