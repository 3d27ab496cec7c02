"""Open a user's file as text."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from okazu.errors import OkazuError

MAX_BYTES = 500_000_000
"""The most that is ever read into memory at once."""
NOT_UTF8 = "The text is not UTF-8. Save the file as UTF-8, which Excel calls CSV UTF-8."
# A legacy code page cannot be told from its bytes, and a wrong guess would be trained on. So each
# byte that is not UTF-8 is read as one of these characters, and reported where it stands.
UNDECODED = re.compile("[\udc80-\udcff]")


def existing_file(path: Path) -> Path:
    if not path.is_file():
        raise OkazuError(
            f"{path} is not a file. Check the path. In a declaration, a relative path starts at "
            "the declaration's own folder."
        )
    return path


def small_file(path: Path) -> Path:
    if existing_file(path).stat().st_size > MAX_BYTES:
        raise OkazuError(f"{path} is larger than {MAX_BYTES // 10**6} MB. Use a part of it.")
    return path


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            if "\0" in start_of(file):
                raise OkazuError(f"{path} is not a text file. Save it as JSONL, CSV or .xlsx.")
            yield file
    except UnicodeDecodeError:
        raise OkazuError(f"{path}: {NOT_UTF8}") from None


def start_of(file: TextIO) -> str:
    """Enough of a file to tell its format. The file is left at its start."""
    start = file.read(2**16)
    file.seek(0)
    return start


def read_text(path: Path) -> str:
    with opened(small_file(path)) as file:
        text = file.read()
    if byte := UNDECODED.search(text):
        line = text.count("\n", 0, byte.start()) + 1
        raise OkazuError(f"{path}:{line}: {NOT_UTF8}")
    return text
