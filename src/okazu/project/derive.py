"""Declare and make an adapter by training, or a model by merging."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import starmap, zip_longest
from pathlib import Path

from okazu.catalog.declarations import name_from
from okazu.catalog.project import Catalog
from okazu.catalog.sources import HubSource, parse_source
from okazu.errors import OkazuError, about
from okazu.prepare.context import open_context
from okazu.prepare.trainers import notes_of
from okazu.progress import note
from okazu.project.add import declare, examples_section, likely_base, redeclare, spelling
from okazu.project.labelling import labelling
from okazu.project.training_files import data_file, data_keys, with_columns
from okazu.records.columns import USUAL, Columns
from okazu.records.reading import columns_in, read_training_records
from okazu.settings import Settings


@dataclass(frozen=True)
class Wishes:
    """What `okazu train` is told, beside its data."""

    name: str | None
    base: str | None
    options: Mapping[str, object]
    examples: Path | None
    prompt_columns: Sequence[str]
    answer_columns: Sequence[str]
    as_labels: bool


def train(catalog: Catalog, data: Sequence[str], wishes: Wishes, settings: Settings) -> str:
    """`data` has files of records or Hub ids, perhaps after a declared adapter. Return its name.

    Under a name that exists, it makes the next version, with the options that are not given again.
    """
    how = {key: value for key, value in wishes.options.items() if value is not None}
    if how.get("head") and not wishes.as_labels:
        raise OkazuError("A head gives only labels. Leave out --head or --no-labels.")
    if named := catalog.adapters.get(data[0].lower()):
        if not named.declared.train:
            raise OkazuError(f"{named.file} has a source, not train. Give a file of records.")
        if wishes.name and wishes.name.lower() != named.name:
            raise OkazuError(f"{named.name} is declared already. For a new name, give its data.")
    given = {data_file(text, catalog.folder): text for text in data[bool(named) :]}
    name = named.name if named else wishes.name or name_from(next(iter(given)).stem)
    old, columns = (
        catalog.adapters.get(name.lower()),
        (wishes.prompt_columns, wishes.answer_columns),
    )
    chosen = catalog.models.get((wishes.base or (old.declared.base if old else "")).lower())
    models = [chosen] if chosen else catalog.models.values()
    images = any(catalog.models[model.root].options.images is not None for model in models)
    files = with_columns(given, catalog.folder, old, bool(named), *columns, images=images)
    records = []
    for file, (_, own) in files.items():
        try:
            records += read_training_records(file, own, quiet=True, images=images)
        except OkazuError:
            if own == USUAL and any(columns):  # This names the column that it lacks.
                first = Columns(*next(zip_longest(*columns)))
                read_training_records(file, first, quiet=True, images=images)
            raise
    trained, named_pairs = (
        [own for _, own in files.values()],
        list(starmap(Columns, zip_longest(*columns))),
    )
    checks = examples_section(catalog, wishes.examples, old, trained, named_pairs, images)
    used = [
        *trained,
        columns_in(wishes.examples.expanduser(), named_pairs, images=images)
        if wishes.examples
        else USUAL,
    ]
    for column in {*columns[0], *columns[1]} - {
        name for c in used for name in (c.prompt, c.answer)
    }:
        raise OkazuError(f"No file is read by the column {column}. Check its name.")
    before = (
        old.declared.train.model_dump(mode="json", exclude_unset=True)
        if old and old.declared.train
        else {}
    )
    if given or any(columns):
        how = data_keys(files) | how
    how = {key: value for key, value in (before | how).items() if value is not None}
    if old and (dropped := [file.name for file in old.data if file not in files]):
        note(f"It is no longer trained on {', '.join(dropped)}. To keep a file, name it too.")
    base = wishes.base or (old.declared.base if old else likely_base(catalog, None))
    model = catalog.models.get(base.lower())
    if model and model.options.image_size and any(m.images for r in records for m in r.messages):
        how.setdefault("image_size", model.options.image_size)
    values = {"base": base, "train": how, **checks}
    with open_context(catalog.folder, settings) as context:
        values |= labelling(catalog, base, old, how, records if wishes.as_labels else None, context)
        if old:
            redeclare(catalog, old, values | {"source": None, "revision": None}, context)
            return old.name
        return declare(catalog, "adapters", name, values, context).stem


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
        values["merge"] = spelling(source, catalog.folder, "models", text)
        values["revision"] = source.revision if isinstance(source, HubSource) else None
    name = name or name_from(f"{stem[:49]}-merged")
    with open_context(catalog.folder, settings) as context:
        if not (adapter and (adapter.data or adapter.behaviour.system_prompt)):
            with suppress(OkazuError):  # The store may still have what came from there.
                notes = notes_of(context.listing(adapter.source if adapter else source))
                values["system_prompt"] = notes.get("system")
        return declare(catalog, "models", name, values | {"quantize": quantize}, context)
