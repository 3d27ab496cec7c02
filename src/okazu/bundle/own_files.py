"""Which of the project's files stay in a Bento.

BentoML has copied all that `include` matches, which is everything if there is none. okazu only
takes files away, so `exclude` and .bentoignore hold.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from okazu.progress import note
from okazu.store.captures import is_captured
from okazu.store.keys import MARK
from okazu.store.private import is_private

_BENTOFILE = "bentofile.yaml"
_ANY_MODULE = re.compile(r"/?(\*\*/)?\*+\.py")
_DOTENV = re.compile(r"\.env(rc|\..*)?|.*\.env")
_SHOWN = 5


@dataclass(frozen=True)
class Bentofile:
    """The copy in the Bento: BentoML's dump of its options, or the user's own file on top of it."""

    values: dict[str, Any]
    is_dump: bool

    @classmethod
    def of(cls, source: Path, project: Path) -> Self:
        copy, own = source / _BENTOFILE, project / _BENTOFILE
        text = (own if copy.is_symlink() else copy).read_bytes()
        return cls(yaml.safe_load(text) or {}, not own.is_file() or text != own.read_bytes())

    @property
    def named(self) -> list[str]:
        """The patterns that the user chose. `okazu init` and BentoML's guides write `*.py`."""
        patterns = self.values.get("include") or []
        if self.is_dump and patterns == ["*"]:
            return []
        return [each for each in patterns if not _ANY_MODULE.fullmatch(each)]

    @property
    def docker_variables(self) -> list[tuple[str, str]]:
        given = (self.values.get("docker") or {}).get("env") or {}
        if isinstance(given, list):
            given = dict(str(each).partition("=")[::2] for each in given)
        pairs = given.items() if isinstance(given, dict) else ()
        return [(str(name), str(value)) for name, value in pairs]

    def write(self, source: Path) -> None:
        """Without its comments, where an old key may linger."""
        (source / _BENTOFILE).unlink(missing_ok=True)
        (source / _BENTOFILE).write_text(yaml.safe_dump(self.values), "utf-8")


def keep_only(source: Path, project: Path, used: Collection[Path], named: Collection[str]) -> None:
    """`used` has the project's files that its code needs, and `named` the user's patterns."""
    chosen = {path for pattern in named for path in _matches(project, pattern)}
    left_out = []
    for copy in sorted(source.rglob("*"), reverse=True):
        name = copy.relative_to(source)
        if copy.is_dir() and not copy.is_symlink():
            if not any(copy.iterdir()):
                copy.rmdir()
            continue
        # With python.is_src_layout, BentoML moves what is in src/ to the top.
        file = next(filter(Path.exists, (project / name, project / "src" / name)), project / name)
        is_wanted = file in used or not chosen.isdisjoint((file, *file.parents))
        is_spelt_out = any(each.lstrip("/") == name.as_posix() for each in named)
        is_sensitive = _DOTENV.fullmatch(file.name) or is_private(file)
        is_kept = is_wanted and (is_spelt_out or not is_sensitive) and not _is_for_no_bento(copy)
        if not is_kept and name != Path(_BENTOFILE):
            copy.unlink()
            left_out.append(name)
    if left_out:
        _say_left_out(left_out)


def drop_readme(bento: Path, project: Path, bentofile: Bentofile) -> None:
    """With no `description`, BentoML takes the project's README, whatever `include` says."""
    copy, own = bento / "README.md", project / "README.md"
    is_copy = own.is_file() and copy.read_bytes() == own.read_bytes()
    if is_copy and not bentofile.values.get("description"):
        copy.write_text("A model and its adapters, served by okazu.\n", "utf-8")


def _matches(project: Path, pattern: str) -> Iterator[Path]:
    """As in a .gitignore, a pattern with no inner slash matches at any depth."""
    glob = re.sub(r"\\(.)", r"[\1]", pattern.strip()).rstrip("/")
    glob = glob.lstrip("/") if "/" in glob else f"**/{glob}"
    parts = [part if part == "**" else re.sub(r"\*+", "*", part) for part in Path(glob).parts]
    if parts and pattern.strip("/. ") and not pattern.startswith(("!", "#")):
        yield from project.glob("/".join(parts))


def _is_for_no_bento(file: Path) -> bool:
    """The named keys, under whatever name, and captured requests."""
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        start = opened.read(100)
    return (start.startswith(b"{") and MARK in start) or is_captured(file)


def _say_left_out(files: Iterable[Path]) -> None:
    names = [str(file) for file in sorted(files, key=lambda file: (len(file.parts), file))]
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    note(
        f"Left out of the Bento: {', '.join(names[:_SHOWN])}{more}. If the service needs one, "
        f"name it in `include` of {_BENTOFILE}."
    )
