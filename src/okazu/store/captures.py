"""Captured requests and their feedback, in files of JSON lines that keep within a size."""

import logging
import os
import queue
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic_core import from_json, to_json

from okazu.errors import OkazuError
from okazu.store.private import ignore

Kind = Literal["requests", "feedback"]

_log = logging.getLogger("bentoml.okazu")
_NAME = re.compile(r"(requests|feedback)-\d{20}-[0-9a-f]{8}\.jsonl")
_SHARES = {"requests": 0.9, "feedback": 0.1}
_FILES, _MOST_WAITING_BYTES, _QUIET_SECONDS = 20, 2**25, 60


def is_captured(file: Path) -> bool:
    return bool(_NAME.fullmatch(file.name))


def check_folder(folder: Path) -> None:
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OkazuError(f"OKAZU_CAPTURE is {folder}, which is no folder that may be written.")


def read_captured(folder: Path, kind: Kind) -> Iterator[dict[str, Any]]:
    """The oldest file first. A line that a full disk or a kill has cut is left out."""
    for file in _files(folder, kind):
        with suppress(FileNotFoundError), file.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    yield from_json(line)


def _files(folder: Path, kind: str) -> list[Path]:
    return sorted(filter(is_captured, folder.glob(f"{kind}-*")))


class CaptureWriter:
    """A thread of its own writes. If the disk cannot keep up, records are dropped and logged."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._lines: queue.SimpleQueue[tuple[Kind, bytes] | None] = queue.SimpleQueue()
        self._given = self._done = 0
        self._open: dict[str, Path] = {}
        self._quiet_until = 0.0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def put(self, kind: Kind, record: object) -> bool:
        line = to_json(record) + b"\n"
        if self._given - self._done > _MOST_WAITING_BYTES or len(line) > self._room(kind) / 2:
            self._complain("the disk is too slow, or OKAZU_CAPTURE_MB too low")
            return False
        self._given += len(line)
        self._lines.put((kind, line))
        return True

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(5)

    def _room(self, kind: Kind) -> float:
        return self._most_bytes * _SHARES[kind]

    def _run(self) -> None:
        while item := self._lines.get():
            try:
                self._append(*item)
            except OSError as error:
                self._open.pop(item[0], None)  # Its last line may be cut.
                self._complain(error)
            self._done += len(item[1])

    def _append(self, kind: Kind, line: bytes) -> None:
        file, each = self._open.get(kind), self._room(kind) / _FILES
        if not file or not file.exists() or file.stat().st_size + len(line) > each:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            ignore(self._folder, f"/{kind}-*.jsonl")
            self._make_room(kind, self._room(kind) - max(each, len(line)))
            name = f"{kind}-{time.time_ns():020}-{secrets.token_hex(4)}.jsonl"
            file = self._open[kind] = self._folder / name
            file.touch(0o600)
        with file.open("ab") as opened:
            opened.write(line)

    def _make_room(self, kind: Kind, room: float) -> None:
        """It keeps the newest files. Other replicas may be doing the same in this folder."""
        for file in reversed(_files(self._folder, kind)):
            with suppress(FileNotFoundError):
                room -= (size := file.stat().st_size)
                if room < 0 or not size:
                    file.unlink()

    def _complain(self, cause: object) -> None:
        if (now := time.monotonic()) > self._quiet_until:
            self._quiet_until = now + _QUIET_SECONDS
            _log.warning("Some requests are not captured: %s.", cause)
