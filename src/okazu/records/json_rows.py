"""The rows of JSONL, and of a JSON document. The standard library parses both."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from okazu.errors import OkazuError, about
from okazu.records.files import MAX_BYTES, numbered_lines, start_of
from okazu.records.frames import frame_records
from okazu.records.row import Row, is_message, row_of, too_long

# A list at the top, or as the one value of an object, as in {"data": [...]}.
_LIST = re.compile(r'\s*(\{\s*"(?:data|records|examples|rows|train)"\s*:\s*)?\[\s*(?=[]["{]|\Z)')
_OPENS_A_MESSAGE = re.compile(r'\{\s*"(role|from|content)"')
_NEXT_VALUE = re.compile(r"[^\s,]|\Z")
_DECODER = json.JSONDecoder()
_CHUNK = 2**16
_LONGEST_TOKEN = 16
"""A number or an escape this close to the end of a chunk may go on in the next one."""


class _Decoded(NamedTuple):
    value: object
    end: int
    """How far the decoder read."""
    cause: str | None = None


def json_rows(path: Path, file: TextIO, limit: int) -> Iterator[Row]:
    """Rows are counted where lines do not tell them apart, and in a list of texts."""
    start = start_of(file)
    opening = _list_opening(start)
    is_document = path.suffix.lower() == ".json" and _decode_line(_first_line(start)).cause
    if opening or is_document or opens_indented(start):
        values = _document_values(path, file, opening)
    else:
        values = _line_values(file, limit)
    rows = (row_of(*pair) for pair in values) if opening else _unlisted_rows(path, values)
    first = list(islice(rows, 2))
    of_texts = opening and not opening[1] and start.startswith('"', opening.end())
    counted = of_texts or (len(first) == 2 and first[0].number == first[1].number)
    for number, row in enumerate(chain(first, rows), 1):
        yield replace(row, number=number, counted=True) if counted else row


def opens_indented(start: str) -> bool:
    return _first_line(start) in ("[", "{")


def first_names(start: str) -> set[str]:
    """The names in the first record, if the text starts with one."""
    opening = _list_opening(start)
    text = start[opening.end() :] if opening else _first_line(start)
    value, end, _ = _decode(text)
    is_record = isinstance(value, dict) and text[end:].lstrip(" \t,")[:1] in "\n{[]"
    return set(row_of(0, value).fields) if is_record else set()


def _first_line(start: str) -> str:
    return start.lstrip().partition("\n")[0].strip()


def _list_opening(start: str) -> re.Match[str] | None:
    """Where the list of rows opens. A list may also be one row, such as a chat, or part of one."""
    if not (opening := _LIST.match(start)):
        return None
    first = _decode(start, opening.end()).value
    is_chat = is_message(first) if first else _OPENS_A_MESSAGE.match(start, opening.end())
    whole, _, cause = _decode_line(_first_line(start))
    is_one_row = "\n" in start.strip() or (isinstance(whole, dict) and len(whole) > 1)
    return None if is_chat or (is_one_row and not cause) else opening


def _decode(text: str, at: int = 0) -> _Decoded:
    try:
        return _Decoded(*_DECODER.raw_decode(text, at))
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string"):
            return _Decoded(None, len(text), "a string is not closed")
        return _Decoded(None, error.pos, error.msg[0].lower() + error.msg[1:].removesuffix(" at"))
    except RecursionError:
        return _Decoded(None, at, "it is nested too deeply")
    except ValueError:
        return _Decoded(None, at, "a number has too many digits")


def _decode_line(line: str) -> _Decoded:
    decoded = _decode(text := line.strip().strip(", \t"))
    if decoded.cause or decoded.end == len(text):
        return decoded
    return _Decoded(None, decoded.end, "more text follows the value")


def _line_values(file: TextIO, limit: int) -> Iterator[tuple[int, object]]:
    """A bad line's value is its Row."""
    for line, text in numbered_lines(file, limit):
        if text is None:
            yield line, too_long(line, limit)
        elif text.replace(",", "").strip():
            value, _, cause = _decode_line(text)
            if text[0].isspace() and isinstance(value, str | list):
                cause = "it is indented, as a part of a record is"
            fix = "Correct it, and keep one whole record on each line."
            problem = f"This is not valid JSON ({cause}). {fix}"
            yield line, Row(line, problem=problem) if cause else value


def _document_values(
    path: Path, file: TextIO, opening: re.Match[str] | None
) -> Iterator[tuple[int, object]]:
    """The values in a list, or else at the top. It holds little more than one of them at a time."""
    line = 1 + file.read(opening.end() if opening else 0).count("\n")
    text, at, count, last_line = "", 0, 0, 0
    while True:
        begin = next(_NEXT_VALUE.finditer(text, at)).start()
        line, at = line + text.count("\n", at, begin), begin
        value, end, cause = _decode(text, at)
        if end - at > MAX_BYTES:
            raise OkazuError(f"{path}:{line}: {too_long(line, MAX_BYTES).problem}")
        # Doubling keeps the work on a large value in proportion to its size.
        if len(text) - end <= _LONGEST_TOKEN and (more := file.read(max(_CHUNK, len(text) - at))):
            text, at = text[at:] + more, 0
        elif cause or not (opening or isinstance(value, dict | list)):
            break
        else:
            yield line, value
            count, last_line, line, at = count + 1, line, line + text.count("\n", at, end), end
    rest = text[at:] + file.read(_CHUNK)
    if opening and not rest:
        raise OkazuError(f"{path}: The list is never closed. Check that the file is complete.")
    if opening and (closing := re.match(r"][\s,]*}?[\s,]*" if opening[1] else r"][\s,]*", rest)):
        line += closing[0].count("\n")
        if rest != closing[0] or file.read(1):
            raise OkazuError(
                f"{path}:{line}: The file goes on after its list of records. Put all of the "
                "records in one list, and remove the rest."
            )
    elif rest:
        row = Row(count + 1, counted=True) if opening and line == last_line else Row(line)
        cause = cause or "expecting an object"
        raise OkazuError(f"{row.place(path)}: This is not valid JSON ({cause}). Correct it.")


def _unlisted_rows(path: Path, values: Iterator[tuple[int, object]]) -> Iterator[Row]:
    """A value outside a list may be a whole table."""
    first = list(islice(values, 2))
    for line, value in chain(first, values):
        with about(path):
            records = frame_records(value, is_alone=len(first) == 1)
        for record in [value] if records is None else records:
            yield record if isinstance(record, Row) else row_of(line, record)
