"""The rows of a file of prompts, one at a time. A bad row is a row too."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from okazu.api.bodies import MAX_BODY_BYTES
from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError
from okazu.prepare.records import files

PROMPTS = ("prompt", "instruction", "question", "query", "text", "input")
_KEYS = {*PROMPTS, "messages", "body"}
_NOT_UTF8 = "It is not UTF-8 text. Save the file as UTF-8; Excel calls that CSV UTF-8."


@dataclass(frozen=True)
class Row:
    line: int
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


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
    if suffix in (".csv", ".tsv"):
        return _table(path, file)
    is_json = suffix in (".json", ".jsonl", ".ndjson")
    is_record = first.startswith("{") and bool(_KEYS & _parsed(0, first).fields.keys())
    if is_json and not is_record and (suffix == ".json" or first in ("[", "{")):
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
    return Row(line, {key_spelling(k): v for k, v in value.items() if v is not None and v != ""})


def _table(path: Path, file: TextIO) -> Iterator[Row]:
    found = files.find_header(file, lambda cells: bool(_KEYS & set(map(key_spelling, cells))))
    if not found:
        raise OkazuError(
            f"{path}: no header names a prompt column. Start it with the line `prompt` or "
            "`prompt,model`, or name it .txt for one prompt a line."
        )
    separator, skipped = found
    file.seek(0)
    reader = csv.reader(
        islice(file, skipped, None), delimiter=separator, skipinitialspace=True, strict=True
    )
    header = [key_spelling(name) or f"column_{n}" for n, name in enumerate(next(reader), 1)]
    if len(set(header)) < len(header):
        raise OkazuError(f"{path}: two columns have the same name. Rename one.")
    while True:
        line = skipped + reader.line_num + 1
        try:
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells, but the header has {len(header)}")
        except csv.Error as error:
            last = skipped + reader.line_num
            where = f"Lines {line} to {last} are" if last > line else "It is"
            fix = f"Quote a cell that holds {separator!r} or quotes, and double those inside."
            yield Row(line, problem=f"{where} no CSV row ({error}). {fix}")
            continue
        if any(cell.strip() for cell in cells):
            yield _row(line, dict(zip(header, cells, strict=False)))
