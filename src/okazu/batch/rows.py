"""The rows of a file of prompts, one at a time. A bad row is a row too."""

import csv
import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from okazu.api.bodies import MAX_BODY_BYTES
from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError
from okazu.records import files

PROMPTS = ("prompt", "instruction", "question", "query", "text", "input")
_KEYS = {*PROMPTS, "messages", "body"}
_NOT_UTF8 = "It is not UTF-8 text. Save the file as UTF-8; Excel calls that CSV UTF-8."


@dataclass(frozen=True)
class Row:
    line: int
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    given: dict[str, Any] = field(default_factory=dict)
    """With the names as the file spells them, and the empty cells."""


def read_rows(path: Path) -> Iterator[Row]:
    if not path.is_file():
        raise OkazuError(f"{path} is no file. Give a file of prompts.")
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            yield from _rows(path, file)
    except UnicodeError:
        raise OkazuError(f"{path}: {_NOT_UTF8}") from None


def _rows(path: Path, file: TextIO) -> Iterator[Row]:
    start, suffix = file.read(2**16), path.suffix.lower()
    file.seek(0)
    first = start.lstrip().partition("\n")[0].strip()
    if "\0" in start:
        raise OkazuError(f"{path} is not a text file. Save it as JSONL, CSV or text, in UTF-8.")
    # Excel saves a table with tabs as .txt.
    cells = re.split("[\t,;]", first)
    is_table = (
        len(cells) > 1 and _names_a_prompt(cells) and not any(" " in c.strip() for c in cells)
    )
    plain = files.find_header(start.split("\n"), _is_plain_header)
    if suffix in (".csv", ".tsv") or is_table or (plain and plain[0] == "\t"):
        return _table(path, file)
    is_json = suffix in (".json", ".jsonl", ".ndjson")
    is_record = first.startswith("{") and bool(_KEYS & _parsed(0, first).fields.keys())
    if not is_record and (suffix == ".json" or first in ("[", "{")):
        return (_row(line, value) for line, value in _document(path))
    if is_json or is_record:
        return (
            row if row.problem else _parsed(row.line, row.fields["prompt"]) for row in _lines(file)
        )
    return _lines(file)


def _lines(file: TextIO) -> Iterator[Row]:
    number = 0
    while text := file.readline(MAX_BODY_BYTES):
        number += 1
        if len(text) == MAX_BODY_BYTES and not text.endswith("\n"):
            while text and not text.endswith("\n"):
                text = file.readline(MAX_BODY_BYTES)
            yield Row(number, problem=f"It is over {MAX_BODY_BYTES // 2**20} MB. Shorten it.")
        elif text.strip():
            yield _row(number, text.removesuffix("\n"))


def _document(path: Path) -> Iterator[tuple[int, object]]:
    """One JSON list, which has no rows to read until it is whole in memory."""
    text = files.read_text(path)
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        whole = None
    is_texts = isinstance(whole, list) and all(isinstance(each, str) for each in whole)
    return enumerate(whole, 1) if is_texts else files.rows(path, text)


def _parsed(line: int, text: str) -> Row:
    try:
        return _row(line, json.loads(text.strip().removesuffix(",")))
    except (ValueError, RecursionError) as error:
        return Row(line, problem=f"It is not valid JSON ({getattr(error, 'msg', 'too deep')}).")


def _row(line: int, value: object) -> Row:
    if isinstance(value, str | list):
        value = {"prompt" if isinstance(value, str) else "messages": value}
    if not isinstance(value, dict):
        return Row(line, problem='It is no record. Write {"prompt": "..."}.')
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return Row(line, problem=_NOT_UTF8)
    fields = {key_spelling(k): v for k, v in value.items() if v is not None and v != ""}
    return Row(line, fields, given=value)


def _names_a_prompt(cells: list[str]) -> bool:
    return bool(_KEYS & set(map(key_spelling, cells)))


def _is_plain_header(cells: list[str]) -> bool:
    are_names = all(re.fullmatch(r"[\w -]{0,30}", cell.strip()) for cell in cells)
    return are_names and sum(map(bool, cells)) > 1 and _names_a_prompt(cells)


def _header(file: TextIO) -> tuple[str, int] | None:
    """A lone word such as `Prompt` is a title if a header of several columns comes next."""
    top = file.read(2**16).split("\n")
    file.seek(0)
    first, plain = (files.find_header(top, fits) for fits in (_names_a_prompt, _is_plain_header))
    if first and plain and not "".join(top[first[1] + 1 : plain[1]]).strip(" ,;\t|"):
        return plain
    return first


class _Lines:
    """Lines for csv.reader, which can be given back after a quote that never closes."""

    def __init__(self, file: TextIO) -> None:
        self._file, self.number = file, 0
        self._again: deque[str] = deque()
        self.start_row()

    def start_row(self) -> None:
        self.taken: list[str] = []
        self._size = 0

    def give_back(self) -> None:
        self._again.extendleft(reversed(self.taken[1:]))
        self.number -= len(self.taken[1:])

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if self._size > MAX_BODY_BYTES:
            raise csv.Error("a quote is not closed")
        self.taken.append(self._again.popleft() if self._again else next(self._file))
        self.number, self._size = self.number + 1, self._size + len(self.taken[-1])
        return self.taken[-1]


def _table(path: Path, file: TextIO) -> Iterator[Row]:
    if not (found := _header(file)):
        raise OkazuError(
            f"{path}: no header names a prompt column. Start it with the line `prompt` or "
            "`prompt,model`, or name it .txt for one prompt a line."
        )
    (separator, skipped), lines = found, _Lines(file)
    *_, first = islice(lines, skipped + 1)
    parse = partial(csv.reader, **files.dialect(first, separator))
    header = [name.strip() or f"column_{n}" for n, name in enumerate(next(parse([first])), 1)]
    if len(set(map(key_spelling, header))) < len(header):
        raise OkazuError(f"{path}: two columns have the same name. Rename one.")
    while True:
        line = lines.number + 1
        lines.start_row()
        try:
            if (cells := next(parse(lines, strict=True), None)) is None:
                return
            if len(header) == 1 < len(cells):  # With one column, nothing tells the separator.
                cells = ["".join(lines.taken).removesuffix("\n")]
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells, but the header has {len(header)}")
        except csv.Error as error:
            if not str(error).startswith("it has"):
                lines.give_back()
            fix = f"Quote a cell that holds {separator!r} or quotes, and double those inside."
            yield Row(line, problem=f"It is no CSV row ({error}). {fix}")
            continue
        if any(cell.strip() for cell in cells):
            yield _row(line, dict(zip(header, cells, strict=False)))
