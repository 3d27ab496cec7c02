"""SHA-256 digests of files and of JSON values."""

import hashlib
import json
from pathlib import Path

from okazu.progress import step
from okazu.store.documents import write_atomically


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    slow = path.stat().st_size > 10**9
    with path.open("rb") as file, step(f"Reading {path.name}", shown=slow):
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_digest(path: Path, memory: Path) -> str:
    """The digest of a user's file, which is read again only after it has changed."""
    status = path.stat()
    # Unlike the modification time, the change time cannot be set back by a copy.
    identity = [str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = memory / digest_of(identity)
    if not note.exists():
        memory.mkdir(parents=True, exist_ok=True)
        write_atomically(note, file_digest(path))
    return note.read_text()
