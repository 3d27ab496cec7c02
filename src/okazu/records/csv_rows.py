"""The rows of a table, below its header."""

import csv
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice, tee
from pathlib import Path
from typing import TextIO

from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError
from okazu.records.files import MAX_BYTES
from okazu.records.headers import Line
from okazu.records.row import Row, row_of

csv.field_size_limit(MAX_BYTES)


def csv_rows(path: Path, file: TextIO, header: Line, limit: int) -> Iterator[Row]:
    rows = _parsed(file, header, limit)
    line, _, cells = next(rows)
    names = column_names(cells or header.cells, f"{path}:{line}")
    fix = (
        f"Put quotes around each cell that holds {header.separator!r}, a line end or a quote, and "
        "double the quotes inside it."
    )
    for line, text, cells in rows:
        if cells is None:
            yield Row(line, problem=f"A quote in this row is not closed where its cell ends. {fix}")
        elif not any(cell.strip() for cell in cells):
            continue
        elif len(names) == 1 < len(cells):  # With one column, nothing tells the separator.
            yield row_of(line, {names[0]: text.removesuffix("\n")})
        elif any(cell.strip() for cell in cells[len(names) :]):
            cause = f"This row has {len(cells)} cells, but the header has {len(names)}."
            yield Row(line, problem=f"{cause} {fix}")
        else:
            yield row_of(line, dict(zip(names, cells, strict=False)))


def _parsed(file: TextIO, header: Line, limit: int) -> Iterator[tuple[int, str, list[str] | None]]:
    """Each row's line, text and cells. A row with a bad quote has no cells, and takes one line."""
    lines: Iterator[str] = islice(file, header.index, None)
    line = header.index + 1
    # A cell's leading blanks are its own, as in code, unless the header has them too.
    parse = partial(csv.reader, delimiter=header.separator, skipinitialspace=header.is_spaced)
    while True:
        lines, ahead = tee(lines)
        reader = parse(_up_to(limit, ahead), strict=True)
        try:
            cells, count = next(reader, None), reader.line_num
        except csv.Error:
            cells, count = None, 1
        if not count:
            return
        yield line, "".join(islice(lines, count)), cells
        line += count


def _up_to(size: int, lines: Iterator[str]) -> Iterator[str]:
    while size >= 0 and (text := next(lines, "")):
        size -= len(text)
        yield text


def column_names(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(cells, 1)]
    [(name, count)] = Counter(map(key_spelling, names)).most_common(1)
    if count > 1:
        raise OkazuError(f"{place}: Two columns are named {name}. Rename one of them.")
    return names
