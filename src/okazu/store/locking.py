"""One process at a time. The system releases a lock when its holder dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from okazu.progress import note


@contextmanager
def exclusive(path: Path, activity: str) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        note(f"Waiting for another job that is {activity} ...")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
