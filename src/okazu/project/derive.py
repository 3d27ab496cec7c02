"""Declare and make an adapter by training, or a model by merging."""

import re
from collections.abc import Mapping
from pathlib import Path

from okazu.catalog.declarations import name_from
from okazu.catalog.project import Catalog
from okazu.catalog.sources import HubSource, parse_source
from okazu.errors import OkazuError, about
from okazu.prepare.context import open_context
from okazu.prepare.sources import datasets
from okazu.progress import note
from okazu.project.add import declare, examples_section, likely_base, redeclare, spelling
from okazu.project.labelling import labelling
from okazu.records.columns import Columns
from okazu.records.reading import read_records, read_training_records
from okazu.records.rows import JSON_SUFFIXES, TABLE_SUFFIXES
from okazu.settings import Settings


def train(
    catalog: Catalog,
    data: str,
    settings: Settings,
    name: str | None,
    base: str | None,
    options: Mapping[str, object],
    examples: Path | None = None,
    *,
    as_labels: bool = True,
) -> str:
    """`data` is a file of records, a Hub id, or a declared adapter. Return the adapter's name.

    Under a name that exists, it makes the next version, with the options that are not given again.
    """
    how = {key: value for key, value in options.items() if value is not None}
    if how.get("head") and not as_labels:
        raise OkazuError("A head gives only labels. Leave out --head or --no-labels.")
    if old := catalog.adapters.get(data.lower()):
        if not old.declared.train:
            raise OkazuError(f"{old.file} has a source, not train. Give a file of records.")
        if name and name.lower() != old.name:
            raise OkazuError(f"{old.name} is declared already. For a new name, give its data.")
    else:
        file = _data_file(data, catalog.folder)
        how, name = (
            {"data": spelling(file, catalog.folder, "adapters"), **how},
            name or name_from(file.stem),
        )
        old = catalog.adapters.get(name.lower())
    if old and old.declared.train:
        how = old.declared.train.model_dump(mode="json", exclude_unset=True) | how
    prompt, answer = (str(how.get(f"{key}_column", "")) or None for key in ("prompt", "answer"))
    file = catalog.path(Path("adapters/any"), str(how["data"]))
    records = read_training_records(file, Columns(prompt, answer), quiet=True)
    if examples:
        read_records(examples.expanduser(), Columns(prompt, answer, required=False), quiet=True)
    base = base or (old.declared.base if old else likely_base(catalog, None))
    values = {"base": base, "train": how, **examples_section(catalog, examples, old)}
    with open_context(catalog.folder, settings) as context:
        values |= labelling(catalog, base, old, how, records if as_labels else None, context)
        if old:
            redeclare(catalog, old, values | {"source": None, "revision": None}, context)
            return old.name
        return declare(catalog, "adapters", name or "", values, context).stem


def _data_file(text: str, project: Path) -> Path:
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


def merge(
    catalog: Catalog,
    text: str,
    settings: Settings,
    name: str | None,
    base: str | None,
    quantize: str | None,
) -> Path:
    """`text` is a declared adapter, or an adapter's source. Return the new model's file."""
    source = parse_source(text, None, Path.cwd())
    same = (each for each in catalog.adapters.values() if each.source == source)
    values: dict[str, object]
    if adapter := catalog.adapter(text) or next(same, None):
        stem = adapter.name if adapter.version is None else f"{adapter.name}@{adapter.version}"
        values = {"base": base or adapter.root, "merge": stem}
    else:
        with open_context(catalog.folder, settings) as context, about(text):
            base = base or likely_base(catalog, context.listing(source))
        stem, values = Path(str(source)).name, {"base": base}
        values["merge"] = spelling(source, catalog.folder, "models")
        values["revision"] = source.revision if isinstance(source, HubSource) else None
    name = name or name_from(f"{stem[:49]}-merged")
    with open_context(catalog.folder, settings) as context:
        return declare(catalog, "models", name, values | {"quantize": quantize}, context)
