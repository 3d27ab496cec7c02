"""From a JSONL, JSON or CSV file to its rows, each with its line."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from okazu.errors import OkazuError
from okazu.records.shapes import is_header

MAX_BYTES = 500_000_000
_HEADER_WITHIN = 20
_BETWEEN = re.compile(r"[\s,]*")
# A list at the top, or as the one value of an object, as in {"data": [...]}.
_LIST = re.compile(
    r'\s*(\[)\s*(?=[{[\]])|\s*\{\s*"(?:data|records|examples|rows|train)"\s*:\s*(\[)'
)
_LIST_END = re.compile(r"\]\s*\}?\s*\Z")
_CHAT_A_LINE = re.compile(r'\s*\[\s*\{\s*"(role|from|content)"')

csv.field_size_limit(MAX_BYTES)


def existing_file(path: Path) -> Path:
    if not path.is_file():
        raise OkazuError(
            f"{path} is no file. In a declaration, a relative path starts at its own folder."
        )
    return path


def read_text(path: Path) -> str:
    if existing_file(path).stat().st_size > MAX_BYTES:
        raise OkazuError(f"{path} is over {MAX_BYTES // 10**6} MB. Give a part of it.")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        # A legacy code page cannot be told from its bytes, and a wrong guess would be trained on.
        line = data.count(b"\n", 0, error.start) + 1
        raise OkazuError(
            f"{path}:{line}: it is not UTF-8 text. Save it as JSONL or CSV in UTF-8; Excel calls "
            "that CSV UTF-8."
        ) from None
    if "\0" in text:
        raise OkazuError(f"{path} is not a text file. Save it as JSONL or CSV, in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def rows(path: Path, text: str) -> Iterator[tuple[int, object]]:
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r"\s*[{[]", text)
    return _json_rows(path, text) if is_json else _table_rows(path, text)


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, object]]:
    """Values one after another, within a list or not, on one line each or not."""
    listed = _LIST.match(text)
    within = listed if listed and not _CHAT_A_LINE.match(text) else None
    at = within.end() if within else 0
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (at := _BETWEEN.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if within and _LIST_END.match(text, at):
            return
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise OkazuError(f"{path}:{line}: it is not valid JSON ({cause}). Mend it.") from None
        yield line, value
    if within:
        raise OkazuError(f"{path}: its list is never closed. Check that the file is whole.")


def _table_rows(path: Path, text: str) -> Iterator[tuple[int, object]]:
    separator, skipped = _header(path, text)
    lines = islice(io.StringIO(text), skipped, None)
    first = next(lines)
    reader = csv.reader(chain([first], lines), strict=True, **dialect(first, separator))
    line = skipped + 1
    try:
        header = [name.strip().lower() for name in next(reader)]
        if twice := next((name for name in header if name and header.count(name) > 1), None):
            raise OkazuError(f"{path}:{line}: two columns are named {twice}. Rename one.")
        while True:
            line = skipped + reader.line_num + 1
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells, but the header has {len(header)}")
            if any(cell.strip() for cell in cells):
                yield line, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise OkazuError(
            f"{path}:{line}: {error}. Put quotes around each cell that holds {separator!r}, a line "
            "end or a quote, and double the quotes inside."
        ) from None


def dialect(header: str, separator: str) -> dict[str, Any]:
    """A cell's leading blanks are its own, as in code, unless the header has them too."""
    return {"delimiter": separator, "skipinitialspace": f"{separator} " in header}


def find_header(lines: Iterable[str], fits: Callable[[list[str]], bool]) -> tuple[str, int] | None:
    """The separator, and how many lines, such as a title, stand above the header."""
    for index, line in enumerate(islice(lines, _HEADER_WITHIN)):
        for separator in ",;\t|":
            if fits(next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])):
                return separator, index
    return None


def _header(path: Path, text: str) -> tuple[str, int]:
    if found := find_header(io.StringIO(text), is_header):
        return found
    raise OkazuError(
        f"{path}: no header names its columns. Start it with the line `prompt,completion`, or "
        "`instruction,input,output`, or save it as JSONL."
    )
