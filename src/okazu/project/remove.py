"""Undo `add`: take away a declaration and its store entries, but never its source."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import bentoml

from okazu.catalog.project import Catalog, Model
from okazu.errors import OkazuError
from okazu.store.entries import Entry, Store
from okazu.store.history import History, history_file
from okazu.store.lock import Lock, update_lock
from okazu.store.users import served_now


@dataclass(frozen=True)
class Removal:
    name: str
    file: Path
    entries: list[Entry]


def plan_removal(catalog: Catalog, name: str) -> Removal:
    target, store = catalog.get(name), Store.open()
    if "@" in name:
        raise OkazuError("remove takes a whole adapter. `okazu prune` frees its old versions.")
    if children := catalog.children_of(target.name):
        names = ", ".join(child.name for child in children)
        raise OkazuError(f"{target.name} is the base of {names}. Remove those first.")
    if merges := [
        m.name for m in catalog.merges_of(target.name) if m.merged and m.merged.name == target.name
    ]:
        raise OkazuError(f"{target.name} is merged into {', '.join(merges)}. Remove those first.")
    lock = Lock.of(catalog.folder)
    own = {each.tag for each in History.of(catalog.folder, target.name).versions}
    kept = {str(model.tag) for bento in bentoml.list() for model in bento.info.all_models}
    for model_name, model in lock.models.items():
        if model_name == target.name:
            own |= {model.root, model.tag, model.served}
        else:
            kept |= {model.root, model.tag, model.served}
        if adapter := model.adapters.get(target.name):
            own |= {adapter.tag, adapter.served}
    # Other projects share the store, so a name alone does not make an entry this one's. Older
    # versions are known by their source, and what was derived from them by its parent.
    suffixes = ("", ".gguf", ".peft", ".plain", ".proof", ".lora")
    named = [entry for suffix in suffixes for entry in store.versions(target.name + suffix)]
    merged = target.merged if isinstance(target, Model) else None
    sources = {str(each.source) for each in (target, merged) if each}
    for entry in sorted(named, key=lambda entry: entry.path.stat().st_mtime):
        origin = entry.manifest.origin
        if (origin and origin.source in sources) or entry.manifest.parent in own:
            own.add(entry.tag)
    if (own - kept) & served_now(store):
        live = f", or run `okazu live remove {target.name}`" * (not isinstance(target, Model))
        raise OkazuError(f"A running server is using {target.name}. First stop it{live}.")
    return Removal(target.name, target.file, [e for e in named if e.tag in own - kept])


def apply_removal(catalog: Catalog, removal: Removal) -> None:
    store = Store.open()
    update_lock(catalog.folder, store, Lock(), catalog.lock_keys(without=removal.name))
    for entry in removal.entries:
        with suppress(FileNotFoundError):
            store.delete(entry.tag)
    history_file(catalog.folder, removal.name).unlink(missing_ok=True)
    (catalog.folder / removal.file).unlink()
