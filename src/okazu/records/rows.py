"""The rows of a file in any format that okazu reads, one at a time. A bad row is a row too."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from okazu.errors import OkazuError
from okazu.records import tables
from okazu.records.csv_rows import csv_rows
from okazu.records.files import MAX_BYTES, opened, start_of
from okazu.records.headers import NamesFit, find_header, starts_as_table
from okazu.records.json_rows import first_names, json_rows, opens_indented
from okazu.records.row import Row, row_of, too_long

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *tables.SUFFIXES)
_OPENS_A_RECORD = re.compile(r'[\s[]*\{\s*"')


@dataclass(frozen=True)
class Layout:
    """What one use of the reader expects of a file."""

    fits: NamesFit
    """Whether these column names include the ones that it needs."""
    no_header: str
    """The error for a table in which no header fits."""
    text_lines: bool = False
    """Whether a file that is neither JSON nor a table has one prompt on each line."""
    max_row: int = MAX_BYTES


def read_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """It raises an OkazuError only where the rows can no longer be told apart."""
    if path.suffix.lower() in tables.SUFFIXES:
        yield from tables.table_rows(path, layout.fits, layout.no_header)
        return
    with opened(path) as file:
        start, suffix = start_of(file), path.suffix.lower()
        is_table = starts_as_table(start, layout.fits)
        if not is_table and _is_json(start, suffix, layout):
            yield from json_rows(path, file, layout.max_row)
        elif not is_table and suffix not in TABLE_SUFFIXES and layout.text_lines:
            yield from _text_rows(file, layout.max_row)
        elif header := find_header(start, layout.fits):
            yield from csv_rows(path, file, header, layout.max_row)
        else:
            raise OkazuError(f"{path}: {layout.no_header}")


def _is_json(start: str, suffix: str, layout: Layout) -> bool:
    if suffix in JSON_SUFFIXES:
        return True
    if suffix in TABLE_SUFFIXES or not layout.text_lines:
        return bool(_OPENS_A_RECORD.match(start))
    # A prompt may itself be JSON.
    return opens_indented(start) or layout.fits(first_names(start))


def _text_rows(file: TextIO, limit: int) -> Iterator[Row]:
    number = 0
    while text := file.readline(limit):
        number += 1
        if len(text) == limit and not text.endswith("\n"):
            while text and not text.endswith("\n"):
                text = file.readline(limit)
            yield too_long(number, limit)
        elif text.strip():
            yield row_of(number, text.removesuffix("\n"))
