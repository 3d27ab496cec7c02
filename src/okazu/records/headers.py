"""Find a table's header and its separator. A title may stand above the header."""

import csv
import re
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from functools import cached_property

from okazu.catalog.fields import key_spelling
from okazu.records.shapes import FIELD_NAMES

NamesFit = Callable[[Set[str]], bool]

_SEPARATORS, WITHIN_LINES = ",;\t|", 20
_USUAL_NAMES = {*FIELD_NAMES, "text", "id", "model", "adapter", "max_tokens", "temperature"}
_PLAIN = re.compile(r"[\w -]{0,30}")
_NAME = re.compile(r"[^\W\d][^:]{0,30}")


@dataclass(frozen=True)
class Line:
    """A line near the top of a file, as one separator would split it."""

    index: int
    text: str
    separator: str

    @cached_property
    def cells(self) -> list[str]:
        cells = next(csv.reader([self.text], delimiter=self.separator, skipinitialspace=True), [])
        return [cell.strip() for cell in cells]

    @property
    def names(self) -> set[str]:
        return {key_spelling(cell) for cell in self.cells if cell}

    @property
    def is_spaced(self) -> bool:
        """As a sentence is, and as some people type a whole table."""
        return f"{self.separator} " in self.text

    @property
    def is_plain(self) -> bool:
        return len(self.names) > 1 and all(map(_PLAIN.fullmatch, self.cells))

    @property
    def is_surely_a_header(self) -> bool:
        """A word such as `question` may be a cell of data, but a whole line of them is not."""
        return len(self.names) > 1 and self.names <= _USUAL_NAMES


def starts_as_table(start: str, fits: NamesFit) -> bool:
    """Whether a file is a table in spite of its name. Excel saves a table with tabs as .txt."""
    cells = [cell.strip() for cell in re.split("[\t,;]", start.lstrip().partition("\n")[0])]
    if len(cells) > 1 and fits(set(map(key_spelling, cells))) and " " not in "".join(cells):
        return True
    plain = next((line for line in _fitting(_top(start), fits) if line.is_plain), None)
    return plain is not None and plain.separator == "\t"


def find_header(start: str, fits: NamesFit) -> Line | None:
    top = _top(start)
    if not (fitting := list(_fitting(top, fits))):
        return None
    first, plain = fitting[0], next((line for line in fitting if line.is_plain), None)
    if plain and all(map(_is_blank, top[first.index + 1 : plain.index])):
        # A title may hold a column's name too, as `Prompt` does.
        is_title = (len(first.names) == 1 or first.is_spaced) and not plain.is_spaced
        if plain.index == first.index or plain.is_surely_a_header or is_title:
            fitting.insert(0, plain)
    return next((line for line in fitting if not _may_be_data(line, top)), None)


def _top(start: str) -> list[str]:
    return start.split("\n", WITHIN_LINES)[:WITHIN_LINES]


def _fitting(top: list[str], fits: NamesFit) -> Iterator[Line]:
    lines = (Line(index, text, each) for index, text in enumerate(top) for each in _SEPARATORS)
    return (line for line in lines if fits(line.names))


def _is_blank(text: str) -> bool:
    return not text.strip(f" {_SEPARATORS}")


def _may_be_data(line: Line, top: list[str]) -> bool:
    """Whether a table has begun above this line, under other names or under none."""
    above = [(index, text) for index, text in enumerate(top[: line.index]) if not _is_blank(text)]
    if not above or line.is_surely_a_header:
        return False
    # One word above a lone name is a title. With more lines between them, it heads a column.
    is_in_a_column = above[0][0] < above[-1][0] == line.index - 1 and above[0][1].isidentifier()
    if len(line.cells) == 1 and is_in_a_column and not line.names & {"prompt", "messages"}:
        return True
    return any(
        _is_same_table(Line(index, text, each), Line(line.index, line.text, each))
        for index, text in above
        for each in _SEPARATORS
    )


def _is_same_table(upper: Line, lower: Line) -> bool:
    cells = upper.cells[: max((n for n, cell in enumerate(upper.cells, 1) if cell), default=0)]
    # The first name is blank above the index that pandas writes.
    if len(cells) < max(2, len(lower.names)) or not all(cells[1:]):
        return False
    if upper.is_spaced and not lower.is_spaced:
        return False
    is_row = upper.index == lower.index - 1 and len(upper.cells) == len(lower.cells)
    return is_row or all(_NAME.fullmatch(cell) for cell in cells if cell)
