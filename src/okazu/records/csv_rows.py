"""The rows of a table, below its header."""

import csv
from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self, TextIO

from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError
from okazu.records.files import MAX_BYTES
from okazu.records.headers import Line
from okazu.records.row import Row, row_of

csv.field_size_limit(MAX_BYTES)


class _Lines:
    """Lines for csv.reader, which can be given back after a quote that never closes."""

    def __init__(self, file: TextIO, limit: int) -> None:
        self._file, self._limit, self.number = file, limit, 0
        self._again: deque[str] = deque()
        self.start_row()

    def start_row(self) -> None:
        self.taken: list[str] = []
        self._size = 0

    def give_back(self) -> None:
        """Keep only the row's first line."""
        self._again.extendleft(reversed(self.taken[1:]))
        self.number -= len(self.taken[1:])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if self._size > self._limit:
            raise csv.Error
        self.taken.append(self._again.popleft() if self._again else next(self._file))
        self.number, self._size = self.number + 1, self._size + len(self.taken[-1])
        return self.taken[-1]


def csv_rows(path: Path, file: TextIO, header: Line, limit: int) -> Iterator[Row]:
    lines = _Lines(file, limit)
    deque(islice(lines, header.index), maxlen=0)
    # A cell's leading blanks are its own, as in code, unless the header has them too.
    parse = partial(csv.reader, delimiter=header.separator, skipinitialspace=header.is_spaced)
    lines.start_row()
    try:
        names = next(parse(lines, strict=True))
    except csv.Error:
        lines.give_back()
        names = next(parse([header.text]))
    names = column_names(names, f"{path}:{header.index + 1}")
    fix = (
        f"Put quotes around each cell that holds {header.separator!r}, a line end or a quote, and "
        "double the quotes inside it."
    )
    while True:
        line = lines.number + 1
        lines.start_row()
        try:
            if (cells := next(parse(lines, strict=True), None)) is None:
                return
        except csv.Error:
            lines.give_back()
            yield Row(line, problem=f"A quote in this row is not closed where its cell ends. {fix}")
            continue
        if not any(cell.strip() for cell in cells):
            continue
        if len(names) == 1 < len(cells):  # With one column, nothing tells the separator.
            cells = ["".join(lines.taken).removesuffix("\n")]
        if any(cell.strip() for cell in cells[len(names) :]):
            cause = f"This row has {len(cells)} cells, but the header has {len(names)}."
            yield Row(line, problem=f"{cause} {fix}")
        else:
            yield row_of(line, dict(zip(names, cells, strict=False)))


def column_names(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(cells, 1)]
    [(name, count)] = Counter(map(key_spelling, names)).most_common(1)
    if count > 1:
        raise OkazuError(f"{place}: Two columns are named {name}. Rename one of them.")
    return names
