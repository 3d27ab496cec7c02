"""The rows of JSON: values one after another, within a list or not, on one line each or not."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from okazu.errors import OkazuError, about
from okazu.records.files import MAX_BYTES, start_of
from okazu.records.frames import frame_records
from okazu.records.row import Row, is_message, row_of, too_long

_BETWEEN, _BLANKS = re.compile(r"[\s,]*"), re.compile(r"(?:[^\S\n]|,)*")
_REST_OF_LINE = re.compile(r"[^\n]*")
# A list at the top, or as the one value of an object, as in {"data": [...]}.
_LIST = re.compile(r'\s*(\{\s*"(?:data|records|examples|rows|train)"\s*:\s*)?\[\s*(?=[]["{]|\Z)')
_OPENS_A_MESSAGE = re.compile(r'\{\s*"(role|from|content)"')
_DECODER = json.JSONDecoder()
_CHUNK = 2**16
_LONGEST_TOKEN = 16
"""A number or an escape this close to the end of a chunk may go on in the next one."""


class _Broken(Exception):
    def __init__(self, cause: str) -> None:
        super().__init__(f"This is not valid JSON ({cause.removesuffix(' at')}). Correct it.")


class _TooLong(Exception):
    pass


class _Scanner:
    """A position in a file. It holds little more of the file than the value that it reads."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self.line = file, "", 0, 1

    def skip(self, pattern: re.Pattern[str]) -> str:
        """Pass a run of characters, and return the next one, which is empty at the end."""
        while True:
            if run := pattern.match(self._text, self._at):
                self._move_to(run.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def advance(self, count: int) -> None:
        while self._at + count > len(self._text) and self._read_more():
            pass
        self._move_to(self._at + count)

    def value(self, limit: int) -> Any:
        """After a failure, the position is still at the value's start."""
        while True:
            value = cause = None
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cause = error.msg.removesuffix(" starting at")
                end = len(self._text) if cause == "Unterminated string" else error.pos
            except RecursionError:
                raise _Broken("it is nested too deeply") from None
            except ValueError:
                raise _Broken("a number has too many digits") from None
            if end - self._at > limit:
                raise _TooLong
            if len(self._text) - end > _LONGEST_TOKEN or not self._read_more():
                if cause == "Invalid control character at" and self._text[end] == "\n":
                    cause = "a string is not closed on its line"
                if cause:
                    raise _Broken(cause[0].lower() + cause[1:])
                self._move_to(end)
                return value

    def _move_to(self, at: int) -> None:
        self.line += self._text.count("\n", self._at, at)
        self._at = at

    def _read_more(self) -> bool:
        # Doubling keeps the work on a large value in proportion to its size.
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def json_rows(path: Path, file: TextIO, limit: int) -> Iterator[Row]:
    """Rows are counted where lines do not tell them apart, and in a list of texts."""
    start, scanner = start_of(file), _Scanner(file)
    if opening := _list_opening(start):
        scanner.advance(opening.end())
        rows = _listed(path, scanner, "]}" if opening[1] else "]")
    else:
        rows = _unlisted(path, scanner, limit, is_indented=opens_indented(start))
    first = list(islice(rows, 2))
    of_texts = opening and not opening[1] and start.startswith('"', opening.end())
    counted = of_texts or (len(first) == 2 and first[0].number == first[1].number)
    for number, row in enumerate(chain(first, rows), 1):
        yield replace(row, number=number, counted=True) if counted else row


def opens_indented(start: str) -> bool:
    return start.lstrip().partition("\n")[0].strip() in ("[", "{")


def first_names(start: str) -> set[str]:
    """The names in the first record, if the text starts with one."""
    opening = _list_opening(start)
    value = _first_value(start[opening.end() :] if opening else start.lstrip().partition("\n")[0])
    return set(row_of(0, value).fields) if isinstance(value, dict) else set()


def _first_value(text: str) -> object:
    with suppress(_Broken):
        scanner = _Scanner(io.StringIO(text))
        value = scanner.value(MAX_BYTES)
        return value if scanner.skip(_BLANKS) in "\n{[]" else None
    return None


def _list_opening(start: str) -> re.Match[str] | None:
    """Where the list of rows opens. A list may also be one row, such as a chat, or part of one."""
    if not (opening := _LIST.match(start)):
        return None
    first = _first_value(start[opening.end() :])
    is_chat = is_message(first) if first else _OPENS_A_MESSAGE.match(start, opening.end())
    if is_chat:
        return None
    line, _, rest = start.lstrip().partition("\n")
    whole = _first_value(line)
    is_one_row = rest.strip() or (isinstance(whole, dict) and len(whole) > 1)
    return None if whole is not None and is_one_row else opening


def _listed(path: Path, scanner: _Scanner, closing: str) -> Iterator[Row]:
    count = line = 0
    while (ahead := scanner.skip(_BETWEEN)) and ahead != "]":
        count, is_shared, line = count + 1, line == scanner.line, scanner.line
        try:
            value = scanner.value(MAX_BYTES)
        except (_Broken, _TooLong) as error:
            place = Row(count if is_shared else line, counted=is_shared).place(path)
            raise OkazuError(f"{place}: {_problem(error, line, MAX_BYTES).problem}") from None
        yield row_of(line, value)
    if not ahead:
        raise OkazuError(f"{path}: The list is never closed. Check that the file is complete.")
    for bracket in closing:
        if scanner.skip(_BETWEEN) == bracket:
            scanner.advance(1)
    if scanner.skip(_BETWEEN):
        raise OkazuError(
            f"{path}:{scanner.line}: The file goes on after its list of records. Put all of the "
            "records in one list, and remove the rest."
        )


def _unlisted(path: Path, scanner: _Scanner, limit: int, *, is_indented: bool) -> Iterator[Row]:
    is_first = True
    while scanner.skip(_BETWEEN):
        line = scanner.line
        # The first value may be the whole file, as a table that is stored by columns is.
        may_be_all = is_first and path.suffix.lower() == ".json"
        most = MAX_BYTES if may_be_all else limit
        try:
            value = scanner.value(most)
            if scanner.skip(_BLANKS) not in ("\n{[" if isinstance(value, dict | list) else "\n"):
                raise _Broken("more text follows the value")
        except (_Broken, _TooLong) as error:
            row = _problem(error, line, most)
            if is_indented or may_be_all:  # The next line may be a part of the same record.
                raise OkazuError(f"{row.place(path)}: {row.problem}") from None
            scanner.skip(_REST_OF_LINE)
            yield row
        else:
            with about(path):
                records = frame_records(value, is_alone=is_first and not scanner.skip(_BETWEEN))
            yield from (row_of(line, each) for each in ([value] if records is None else records))
        is_first = False


def _problem(error: Exception, line: int, limit: int) -> Row:
    return too_long(line, limit) if isinstance(error, _TooLong) else Row(line, problem=str(error))
