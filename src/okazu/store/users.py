"""Who uses the store: projects, and servers that are running. `prune` and `remove` ask."""

import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from okazu.errors import OkazuError
from okazu.store.digests import digest_of
from okazu.store.documents import Document, write_atomically
from okazu.store.entries import Store


class Use(Document):
    folder: str = ""
    tags: list[str]
    """All that a project has ever had in its lock, or all that a server may need."""


def register_project(store: Store, folder: Path, tags: Collection[str]) -> None:
    file = store.scratch / "projects" / f"{digest_of(str(folder))[:20]}.json"
    known = None
    with suppress(OkazuError, FileNotFoundError):
        known = set(Use.read(file, fix="").tags)
    if known is None or not known.issuperset(tags):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, Use(folder=str(folder), tags=sorted({*tags, *(known or ())})).text())


def projects(store: Store) -> list[Use]:
    return [Use.read(file, fix="Delete it.") for file in store.scratch.glob("projects/*.json")]


class Lease:
    """A server's claim on its entries. The system ends it when the server's process ends."""

    def __init__(self, store: Store) -> None:
        self._file = store.scratch / "servers" / f"{secrets.token_hex(8)}.json"
        self._lock = FileLock(self._file.with_suffix(".lock"), thread_local=False)

    @contextmanager
    def held(self, tags: Collection[str]) -> Iterator[None]:
        with suppress(OSError):  # Nothing can be deleted from a read-only store anyway.
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        self.claim(tags)
        try:
            yield
        finally:
            self._lock.release()
            with suppress(OSError):
                self._file.unlink()
                self._file.with_suffix(".lock").unlink()

    def claim(self, tags: Collection[str]) -> None:
        if self._lock.is_locked:
            with suppress(OSError):  # A full disk must not stop the server.
                write_atomically(self._file, Use(tags=sorted(tags)).text())


def served_now(store: Store) -> set[str]:
    tags = set()
    for file in store.scratch.glob("servers/*.json"):
        try:
            with FileLock(file.with_suffix(".lock"), timeout=0):
                file.unlink(missing_ok=True)
            file.with_suffix(".lock").unlink(missing_ok=True)
        except Timeout:
            with suppress(FileNotFoundError):
                tags |= set(Use.read(file, fix="Restart the server.").tags)
    return tags
