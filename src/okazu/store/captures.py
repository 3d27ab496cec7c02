"""Captured requests and their feedback, in files of JSON lines that keep within a size."""

import logging
import os
import queue
import re
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic_core import from_json, to_json

from okazu.errors import OkazuError
from okazu.store.private import ignore

Kind = Literal["requests", "feedback", "corrections"]
"""Feedback is ratings, and in an earlier okazu's files also corrections."""

_log = logging.getLogger("bentoml.okazu")
_NAME = re.compile(r"(requests|feedback|corrections)-\d{20}-[0-9a-f]{8}\.jsonl")
_SHARES = {"requests": 0.8, "feedback": 0.1, "corrections": 0.1}
_FILES, _MOST_WAITING_BYTES, _QUIET_SECONDS = 20, 2**25, 60
_BLOCK_BYTES = 2**20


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


def captured_for(
    folder: Path, kind: Kind, id: str, index: int, since: float = 0
) -> Iterator[dict[str, Any]]:
    """The lines about one answer, the newest file first, in the files written `since` then."""
    start = to_json({"id": id})[:-1]
    for file in reversed(_files(folder, kind)):
        with suppress(FileNotFoundError), file.open("rb") as opened:
            if os.fstat(opened.fileno()).st_mtime < since:
                continue
            while block := opened.read(_BLOCK_BYTES) + opened.readline():
                for line in block.splitlines() if start in block else ():
                    with suppress(ValueError):
                        if line.startswith(start) and (found := from_json(line))["index"] == index:
                            yield found


def _files(folder: Path, kind: str) -> list[Path]:
    return sorted(filter(is_captured, folder.glob(f"{kind}-*")))


class CaptureWriter:
    """A thread of its own writes requests. If the disk cannot keep up, they are dropped."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder, self._most_bytes = folder, most_bytes
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._given = self._done = 0
        self._open: dict[str, Path] = {}
        self._quiet_until = 0.0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def put(self, request: object) -> None:
        line = to_json(request) + b"\n"
        if self._given - self._done > _MOST_WAITING_BYTES or len(line) > self._room("requests") / 2:
            self._complain("the disk is too slow, or OKAZU_CAPTURE_MB too low")
            return
        self._given += len(line)
        self._lines.put(line)

    def keep(self, kind: Kind, record: object) -> None:
        """It is on the disk when this returns. No correction is ever deleted to make room."""
        line, used = to_json(record) + b"\n", 0
        if kind == "corrections":
            used = sum(file.stat().st_size for file in _files(self.folder, kind))
        if used + len(line) > self._room(kind):
            raise OkazuError(
                "The capture folder has no room for it. Raise OKAZU_CAPTURE_MB, or run `okazu "
                "dataset` and then delete the corrections-* files."
            )
        self._append(kind, line)

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(5)

    def _room(self, kind: Kind) -> float:
        return self._most_bytes * _SHARES[kind]

    def _keep_earlier_corrections(self) -> None:
        """Those among the ratings, where an earlier okazu wrote them, would be deleted in time."""
        earlier = defaultdict(list)
        for each in read_captured(self.folder, "feedback"):
            if each["correction"]:
                earlier[each["id"], each["index"], each["key"]].append(each)
        for each in read_captured(self.folder, "corrections") if earlier else ():
            earlier.pop((each["id"], each["index"], each["key"]), None)
        for request in read_captured(self.folder, "requests") if earlier else ():
            for each in earlier.pop((request["id"], request["index"], request["key"]), ()):
                self._append("corrections", to_json(each | {"request": request}) + b"\n")

    def _run(self) -> None:
        try:
            self._keep_earlier_corrections()
        except OSError as error:
            self._complain(error)
        while line := self._lines.get():
            try:
                self._append("requests", line)
            except OSError as error:
                self._complain(error)
            self._done += len(line)

    def _append(self, kind: Kind, line: bytes) -> None:
        # It is put back after a whole write, since a failed one may leave its line cut.
        file, each = self._open.pop(kind, None), self._room(kind) / _FILES
        if not file or not file.exists() or file.stat().st_size + len(line) > each:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            ignore(self.folder, f"/{kind}-*.jsonl")
            if kind != "corrections":
                self._make_room(kind, self._room(kind) - max(each, len(line)))
            name = f"{kind}-{time.time_ns():020}-{secrets.token_hex(4)}.jsonl"
            file = self.folder / name
            file.touch(0o600)
        with file.open("ab") as opened:
            opened.write(line)
            if kind != "requests":
                opened.flush()
                os.fsync(opened.fileno())
        self._open[kind] = file

    def _make_room(self, kind: Kind, room: float) -> None:
        """It keeps the newest files. Other replicas may be doing the same in this folder."""
        for file in reversed(_files(self.folder, kind)):
            with suppress(FileNotFoundError):
                room -= (size := file.stat().st_size)
                if room < 0 or not size:
                    file.unlink()

    def _complain(self, cause: object) -> None:
        if (now := time.monotonic()) > self._quiet_until:
            self._quiet_until = now + _QUIET_SECONDS
            _log.warning("Some requests are not captured: %s.", cause)
