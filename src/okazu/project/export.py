"""Write an entry as a plain folder, for tools that know nothing of the store."""

import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from okazu.catalog.project import Catalog
from okazu.errors import OkazuError, did_you_mean
from okazu.prepare.context import Context, open_context
from okazu.prepare.resolve import adapter_of, variant_of, weights_of
from okazu.prepare.sources.side_files import needed_files
from okazu.prepare.versions import history_of
from okazu.progress import size_text, step
from okazu.settings import Settings
from okazu.store.entries import Entry


def export_entry(catalog: Catalog, name: str, folder: Path, settings: Settings) -> Entry:
    """`name` is a declaration's, which is made if need be, or else any entry's name or tag."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OkazuError(f"{folder} already exists and is not empty. Name a new folder.")
    with open_context(catalog.folder, settings) as context:
        entry = _entry(catalog, name.lower(), context)
    folder.mkdir(parents=True, exist_ok=True)
    files = needed_files(entry)
    # No file appears under its own name until all are whole.
    with (
        tempfile.TemporaryDirectory(dir=folder) as draft,
        step(f"Copying {size_text(entry.size)}") as report,
    ):
        for index, file in enumerate(files):
            report(index, len(files))
            Path(draft, file).parent.mkdir(exist_ok=True)
            shutil.copyfile(entry.path / file, Path(draft, file))
        for path in list(Path(draft).iterdir()):
            path.rename(folder / path.name)
    adapter, model = catalog.adapters.get(name.lower()), catalog.models.get(name.lower())
    if template := (adapter and adapter.chat_template) or (model and model.options.chat_template):
        (folder / "chat_template.jinja").write_text(template, "utf-8")
    return entry


def _entry(catalog: Catalog, name: str, context: Context) -> Entry:
    if adapter := catalog.adapter(name):
        history = history_of(adapter.name, context)
        if adapter.version is None and history.traffic.stable != history.newest:
            adapter = replace(adapter, version=history.versions[history.traffic.stable].number)
        return adapter_of(catalog, adapter, context)
    if name in catalog.models:
        weights = weights_of(catalog, name, context)
        return context.store.whole(variant_of(catalog.models[name], weights, context))
    stem, _, version = name.partition(":")
    entries = context.store.versions(stem) if re.fullmatch(r"\w[-.\w]*", stem) else []
    # The store is shared, and keeps old versions. A bare name means this project's own.
    locked = context.lock.tags()
    for entry in sorted(entries, key=lambda entry: entry.tag not in locked):
        if version in ("", "latest", entry.version) and not entry.is_hollow:
            return context.store.get(entry.tag)
    known = did_you_mean(name, [each.name for each in catalog.everything()])
    raise OkazuError(f"Nothing named {name} is declared, or in the store. {known}")
