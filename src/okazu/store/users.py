"""Who uses the store: projects, and servers that are running. `prune` and `remove` ask."""

import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import Field

from okazu.errors import OkazuError
from okazu.store.digests import digest_of
from okazu.store.documents import Document, write_atomically
from okazu.store.entries import Store


class Use(Document):
    folder: str = ""
    project: str = ""
    inode: int | None = None
    """Of the folder, by which one that has moved is known again."""
    tags: list[str]
    """All that a project has had on any branch, or all that a server may need."""
    promoted: list[str] = Field(default_factory=list)
    """The versions that it has promoted on any branch."""


def register_project(
    store: Store,
    folder: Path,
    project: str,
    tags: Collection[str],
    promoted: Collection[str],
    *,
    without: Collection[str] = (),
) -> None:
    """The caller holds `deciding`."""
    inode, before = folder.stat().st_ino, {}
    for file in store.state.glob("projects/*.json"):
        with suppress(OkazuError):
            use = Use.read(file, fix="")
            is_here = use.folder == str(folder)
            if is_here and use.inode not in (None, inode) and use.project != project:
                left = use.model_copy(update={"folder": f"{folder} (moved)"})
                write_atomically(file.with_stem(secrets.token_hex(10)), left.text())
                file.unlink()
            elif is_here or (use.inode == inode and not Path(use.folder).exists()):
                before[file] = use
    tags = {*tags, *(tag for use in before.values() for tag in use.tags)} - set(without)
    promoted = {*promoted, *(id for use in before.values() for id in use.promoted)}
    where = {"folder": str(folder), "project": project, "inode": inode}
    now = Use(**where, tags=sorted(tags), promoted=sorted(promoted))
    file = store.state / "projects" / f"{digest_of(str(folder))[:20]}.json"
    if before.pop(file, None) != now:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, now.text())
    for moved in before:
        moved.unlink()


def projects(store: Store) -> list[Use]:
    return [Use.read(file, fix="Delete it.") for file in store.state.glob("projects/*.json")]


class Lease:
    """A server's claim on its entries. The system ends it when the server's process ends."""

    def __init__(self, store: Store) -> None:
        self._file = store.state / "servers" / f"{secrets.token_hex(8)}.json"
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
    for file in store.state.glob("servers/*.json"):
        try:
            with FileLock(file.with_suffix(".lock"), timeout=0):
                file.unlink(missing_ok=True)
            file.with_suffix(".lock").unlink(missing_ok=True)
        except Timeout:
            with suppress(FileNotFoundError):
                tags |= set(Use.read(file, fix="Restart the server.").tags)
    return tags
