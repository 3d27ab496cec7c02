"""Folders in OKAZU_HOME that are filled once, by one process, and count only when complete."""

from collections.abc import Callable
from pathlib import Path

from okazu.store.locking import exclusive

_MARK = ".complete"


def is_complete(folder: Path) -> bool:
    return (folder / _MARK).exists()


def filled(folder: Path, fill: Callable[[Path], None]) -> Path:
    """`fill` may find what an interrupted attempt left, and must cope with it."""
    if not is_complete(folder):
        with exclusive(folder.with_name(f".{folder.name}.lock"), f"installing {folder.name}"):
            if not is_complete(folder):
                folder.mkdir(exist_ok=True)
                fill(folder)
                (folder / _MARK).touch()
    return folder
