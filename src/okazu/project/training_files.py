"""The files of records that `okazu train` is given, as its declaration names them."""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from okazu.catalog.declarations import name_from
from okazu.catalog.project import Adapter
from okazu.catalog.sources import HubSource, parse_source
from okazu.prepare.data import named_columns
from okazu.prepare.sources import datasets
from okazu.progress import note
from okazu.project.add import spelling
from okazu.records.columns import USUAL, Columns
from okazu.records.reading import columns_in
from okazu.records.rows import JSON_SUFFIXES, TABLE_SUFFIXES

Files = dict[Path, tuple[str, Columns]]
"""How each is spelt, and its columns."""


def data_file(text: str, project: Path) -> Path:
    """A data set on the Hub is copied into the project, so that it can never change unseen."""
    file = Path(text).expanduser().resolve()
    source = parse_source(re.sub(r"(hf://|\.co/)datasets/", r"\1", text, count=1), None, Path.cwd())
    if not isinstance(source, HubSource) or "/" not in source.repo:
        return file
    if source.repo.lower().endswith((*JSON_SUFFIXES, *TABLE_SUFFIXES)) or file.parent.exists():
        return file  # A path with a typo in it
    name = name_from(f"{source.repo.partition('/')[2]}-{Path(source.within).stem}")
    file = project / "data" / f"{name}.jsonl"
    if file.exists():
        note(f"Using {file}, which was downloaded before. Delete it to download it again.")
    else:
        datasets.download(source, file)
    return file


def with_columns(
    given: dict[Path, str],
    project: Path,
    old: Adapter | None,
    keeps: bool,
    prompts: Sequence[str],
    answers: Sequence[str],
    *,
    images: bool = False,
) -> Files:
    """Each file takes the first named columns that it has, or else those that it was declared with.

    `given` has each as it was typed. If the adapter `keeps` its files, these come after them.
    """
    how = old.declared.train if old else None
    declared = dict(zip(old.data, how.files, strict=True)) if old and how else {}
    spelt = {file: each.file for file, each in declared.items() if keeps}
    for file, text in given.items():
        spelt[file] = (
            declared[file].file if file in declared else spelling(file, project, "adapters", text)
        )
    earlier, files = named_columns(how), Files()
    for file, text in spelt.items():
        own = (
            [Columns(each.prompt_column, each.answer_column)]
            if (each := declared.get(file))
            else []
        )
        known = [each for each in (*own, *earlier) if each != USUAL]
        pairs = product(prompts or [""], answers or [""])
        is_open = file in given or not given
        named = [
            Columns(prompt or rest.prompt, answer or rest.answer)
            for prompt, answer in pairs
            for rest in (*known, USUAL)
            if is_open and (prompt or answer)
        ]
        files[file] = text, columns_in(file, [*named, *known], images=images)
    return files


def data_keys(files: Files) -> dict[str, object]:
    def keys(columns: Columns) -> dict[str, object]:
        return {"prompt_column": columns.prompt, "answer_column": columns.answer}

    if len(files) == 1:
        [(text, columns)] = files.values()
        return {"data": text, **keys(columns)}
    listed = [
        text if columns == USUAL else {"file": text} | {k: v for k, v in keys(columns).items() if v}
        for text, columns in files.values()
    ]
    return {"data": listed, **keys(USUAL)}
