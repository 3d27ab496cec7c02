"""SHA-256 digests of files and of JSON values."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from okazu.progress import step

_DIGEST_LENGTH = 64


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    slow = path.stat().st_size > 10**9
    with path.open("rb") as file, step(f"Reading {path.name}", shown=slow):
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_digest(path: Path, memory: Path) -> str:
    """The digest of a file, which is read again only after it has changed."""
    note = _note(path, memory)  # before the reading, during which the file may change
    with suppress(FileNotFoundError):
        if len(known := note.read_text()) == _DIGEST_LENGTH:
            return known
    _keep(note, digest := file_digest(path))
    return digest


def remember(path: Path, digest: str, memory: Path) -> None:
    _keep(_note(path, memory), digest)


def _keep(note: Path, digest: str) -> None:
    with suppress(OSError):  # Without the note, the file is only read again.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)


def _note(path: Path, memory: Path) -> Path:
    status = path.stat()
    # Unlike the modification time, the change time cannot be set back by a copy.
    identity = [str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return memory / digest_of(identity)
