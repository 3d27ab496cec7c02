"""One row of a file, whatever the file's format."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from okazu.catalog.fields import key_spelling
from okazu.images import Image
from okazu.records.files import NOT_UTF8, UNDECODED


@dataclass(frozen=True)
class Row:
    number: int
    """Its first line, or its position among the records if `counted`."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The cells that have a value, under names in lower case."""
    problem: str | None = None
    given: dict[str, Any] = field(default_factory=dict)
    """All of the cells, under the names as the file spells them."""
    counted: bool = False
    images: tuple[Image, ...] = ()
    """Of a row of prompts."""

    def place(self, path: Path) -> str:
        return f"{path}, record {self.number}" if self.counted else f"{path}:{self.number}"


def row_of(number: int, value: object) -> Row:
    """A bare text is a prompt, and a bare list is a chat."""
    if isinstance(value, str | list):
        value = {"prompt" if isinstance(value, str) else "messages": value}
    if not isinstance(value, dict):
        return Row(number, problem='This is not a record. Write an object, as {"prompt": "Hi"}.')
    if UNDECODED.search(json.dumps(value, ensure_ascii=False)):
        return Row(number, problem=NOT_UTF8)
    fields = {key_spelling(name): cell for name, cell in value.items() if not is_empty(cell)}
    return Row(number, fields, given=value)


def too_long(number: int, limit: int) -> Row:
    return Row(number, problem=f"This row is larger than {limit // 2**20} MB. Shorten it.")


def is_empty(cell: object) -> bool:
    return cell is None or cell == "" or is_nan(cell)


def is_nan(cell: object) -> bool:
    """NaN is what an empty cell of pandas becomes in `json.dumps`."""
    return isinstance(cell, float) and math.isnan(cell)


def is_message(value: object) -> bool:
    names = set(map(key_spelling, value)) if isinstance(value, dict) else set()
    return bool(
        names & {"role", "from"} and (names & {"content", "value", "parts"} or len(names) == 1)
    )
