"""Files that hold users' text or a secret: only their owner reads them, and git leaves them out."""

import os
import re
import tempfile
from pathlib import Path

_MARK = b"# Private, and written by okazu:"


def write_private(file: Path, text: str) -> None:
    """Whole or not at all. No other user can read it at any moment."""
    file.parent.mkdir(parents=True, exist_ok=True)
    ignore(file.parent, _pattern(file))
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".okazu-") as folder:
        (draft := Path(folder, file.name)).touch(0o600)
        ignore(draft.parent, "*")  # A kill would leave it behind.
        with draft.open("w", encoding="utf-8") as opened:
            opened.write(text)
            opened.flush()
            os.fsync(opened.fileno())
        draft.replace(file)


def touch_private(file: Path) -> None:
    """For a file that is appended to. One that exists stays as its owner has set it."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        ignore(file.parent, _pattern(file))
        file.touch(0o600)


def is_private(file: Path) -> bool:
    return _rule(_pattern(file)) in _rules(file.parent)


def ignore(folder: Path, pattern: str) -> None:
    """Add to the folder's .gitignore, if it is within a repository or a project."""
    places = (folder.resolve(), *folder.resolve().parents)
    if not any((place / name).exists() for place in places for name in (".git", "service.py")):
        return
    if (rule := _rule(pattern)) not in (rules := _rules(folder)):
        with (folder / ".gitignore").open("ab") as opened:
            opened.write(rule if not rules or rules.endswith(b"\n") else b"\n" + rule)


def _pattern(file: Path) -> str:
    return "/" + re.sub(r"[\r\n]", "?", re.sub(r"[\\*?\[ ]", r"\\\g<0>", file.name))


def _rule(pattern: str) -> bytes:
    return b"%s\n%s\n" % (_MARK, os.fsencode(pattern))


def _rules(folder: Path) -> bytes:
    file = folder / ".gitignore"
    return file.read_bytes().replace(b"\r\n", b"\n") if file.is_file() else b""
