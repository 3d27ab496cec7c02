"""Write an entry as a plain folder, for tools that know nothing of the store."""

import json
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.project import Catalog
from okazu.engines.labels import labels_of
from okazu.errors import OkazuError, did_you_mean
from okazu.prepare.context import Context, open_context
from okazu.prepare.resolve import adapter_of, variant_of, weights_of
from okazu.prepare.sources.side_files import needed_files
from okazu.prepare.versions import as_it_was, history_of
from okazu.progress import size_text, step
from okazu.settings import Settings
from okazu.store.entries import Entry


def export_entry(catalog: Catalog, name: str, folder: Path, settings: Settings) -> Entry:
    """`name` is a declaration's, which is made if need be, or else any entry's name or tag."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OkazuError(f"{folder} already exists and is not empty. Name a new folder.")
    with open_context(catalog.folder, settings) as context:
        entry = _entry(catalog, name.lower(), context)
        config = _head_config(catalog, entry, context)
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
    if config:
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    return entry


def _head_config(catalog: Catalog, entry: Entry, context: Context) -> dict[str, object]:
    """PEFT's files have no place for a head's labels, its temperature or its template."""
    head = entry.manifest.adapter and entry.adapter.classifier
    if not head or not head.is_head or entry.adapter.format != "peft":
        return {}
    behaviour = Behaviour()
    if adapter := catalog.adapters.get(entry.tag.partition(":")[0]):
        versions = history_of(adapter.name, context).versions.values()
        same = [
            as_it_was(adapter, each) for each in versions if each.weights.digest == entry.digest
        ]
        behaviour = (same or [adapter])[0].behaviour.over(catalog.models[adapter.root].behaviour)
    labels = labels_of(behaviour.labels, head)
    own = {"temperature": head.temperature}
    return {
        "id2label": dict(enumerate(labels.names if labels else ())),
        "okazu": {**own, "prompt_template": behaviour.prompt_template or head.prompt_template},
    }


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
