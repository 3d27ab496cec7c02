"""The files of a project that its service imports, or names in its code."""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_NOT_THE_SERVICE = ("__main__", "__mp_main__", "okazu")
_INSTALLS = (Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve())
_IMPORTERS = ("import_module", "__import__")


def used_files(project: Path, filters: Iterable[str]) -> set[Path]:
    """The service must be imported already. `filters` holds the code of the output filters.

    What is loaded shows computed imports, and the code shows those that a later call makes.
    """
    roots = [project, *filter(lambda path: _is_own(path, project), map(_real, sys.path))]
    pending = [file for file in _loaded() if _is_own(file, project) and file.is_file()]
    pending += [file for code in filters for file in _mentioned(code, project, roots)]
    found: set[Path] = set()
    while pending:
        if (file := pending.pop()) not in found:
            found.add(file)
            if file.suffix == ".py":
                pending += _mentioned(file.read_bytes(), file.parent, roots)
    return found


def _real(path: str) -> Path:
    return Path(path).resolve()


def _is_own(path: Path, project: Path) -> bool:
    """A Python installation in the project's folder is no part of it."""
    installs = (each for each in _INSTALLS if project in each.parents)
    return (
        path.is_relative_to(project)
        and "site-packages" not in path.relative_to(project).parts
        and not any(map(path.is_relative_to, installs))
    )


def _loaded() -> Iterator[Path]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name.partition(".")[0] not in _NOT_THE_SERVICE:
            yield Path(file).parent.resolve() / Path(file).name


def _mentioned(code: str | bytes, folder: Path, roots: list[Path]) -> Iterator[Path]:
    nodes: Iterable[ast.AST] = ()
    with suppress(SyntaxError, ValueError):  # Python will say so, if it is ever imported.
        nodes = ast.walk(ast.parse(code))
    for node in nodes:
        match node:
            case ast.Import(names=names):
                for alias in names:
                    yield from _module_files(alias.name, roots)
            case ast.ImportFrom(module=module, names=names, level=level):
                starts = [folder, *folder.parents][level - 1 : level] if level else roots
                for alias in names:
                    yield from _module_files(f"{module or ''}.{alias.name}", starts)
            case ast.Call(
                func=ast.Name(id=function) | ast.Attribute(attr=function),
                args=[ast.Constant(value=str(name)), *_],
            ) if function in _IMPORTERS:
                yield from _module_files(name, [folder] if name.startswith(".") else roots)
            case ast.Constant(value=str()) | ast.BinOp(op=ast.Div()):
                paths = (os.path.normpath(start / _spelt(node)) for start in (folder, roots[0]))
                # os.path says no, where pathlib raises, for too long a name.
                files = map(Path, filter(os.path.isfile, paths))
                yield from (file for file in files if _is_own(file, roots[0]))


def _spelt(node: ast.AST) -> str:
    """The literal part of a path, such as `HERE / "prompts" / "a.txt"`."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.BinOp(op=ast.Div(), left=left, right=right):
            return str(Path(_spelt(left), _spelt(right)))
    return ""


def _module_files(name: str, roots: list[Path]) -> Iterator[Path]:
    """With those of the packages above it. okazu itself travels apart."""
    parts = list(filter(None, name.split(".")))
    for root in roots if parts[:1] != ["okazu"] else ():
        for depth in range(1, len(parts) + 1):
            path = root.joinpath(*parts[:depth])
            yield from filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py")))
