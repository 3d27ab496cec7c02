"""Declare and make an adapter by training, or a model by merging."""

import re
from collections.abc import Mapping
from pathlib import Path

from okazu.catalog.declarations import name_from
from okazu.catalog.project import Catalog
from okazu.catalog.sources import HubSource, parse_source
from okazu.errors import OkazuError, about
from okazu.prepare.context import open_context
from okazu.prepare.pipeline import prepare
from okazu.prepare.sources import datasets
from okazu.progress import note
from okazu.project.add import declare, likely_base, spelling
from okazu.records.columns import Columns
from okazu.records.reading import read_training_records
from okazu.records.rows import JSON_SUFFIXES, TABLE_SUFFIXES
from okazu.settings import Settings


def train(
    catalog: Catalog,
    data: str,
    settings: Settings,
    name: str | None,
    base: str | None,
    options: Mapping[str, object],
) -> str:
    """`data` is a file of records, a Hub id, or a declared adapter. Return the adapter's name."""
    options = {key: value for key, value in options.items() if value is not None}
    if adapter := catalog.adapters.get(data.lower()):
        if not adapter.declared.train:
            raise OkazuError(f"{adapter.file} has a source, not train. Give a file of records.")
        if name or base or options:
            raise OkazuError(
                f"{adapter.name} is declared already. Set its options in {adapter.file}."
            )
        prepare(catalog, catalog.select([adapter.name]), settings)
        return adapter.name
    file = _data_file(data, catalog.folder)
    prompt, answer = (str(options.get(f"{key}_column", "")) or None for key in ("prompt", "answer"))
    read_training_records(file, Columns(prompt, answer), quiet=True)
    how = {"data": spelling(file, catalog.folder, "adapters"), **options}
    values = {"base": base or likely_base(catalog, None), "train": how}
    with open_context(catalog.folder, settings) as context:
        return declare(catalog, "adapters", name or name_from(file.stem), values, context).stem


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
    if adapter := catalog.adapters.get(text.lower()) or next(same, None):
        stem, values = adapter.name, {"base": base or adapter.root, "merge": adapter.name}
    else:
        with open_context(catalog.folder, settings) as context, about(text):
            base = base or likely_base(catalog, context.listing(source))
        stem, values = Path(str(source)).name, {"base": base}
        values["merge"] = spelling(source, catalog.folder, "models")
        values["revision"] = source.revision if isinstance(source, HubSource) else None
    name = name or name_from(f"{stem[:49]}-merged")
    with open_context(catalog.folder, settings) as context:
        return declare(catalog, "models", name, values | {"quantize": quantize}, context)
