"""What takes room in the store, and what of it no project, Bento or running server needs."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import bentoml

from okazu.catalog.project import Catalog
from okazu.store.entries import WEIGHT_SUFFIXES, Entry, Store
from okazu.store.history import FOLDER, History
from okazu.store.lock import Lock
from okazu.store.shared import FOLLOWED, Serving
from okazu.store.users import projects, register_project, served_now


@dataclass(frozen=True)
class Fate:
    entry: Entry
    action: Literal["keep", "delete", "hollow"]
    reason: str

    @property
    def size(self) -> int:
        files = self.entry.manifest.files.items()
        is_hollow = self.entry.is_hollow
        return sum(
            f.size for name, f in files if not (is_hollow and name.endswith(WEIGHT_SUFFIXES))
        )


def plan_pruning(catalog: Catalog) -> list[Fate]:
    """The largest first. The store is shared, so only what a known project made is ever freed."""
    store = Store.open()
    if lock := Lock.of(catalog.folder).tags():
        register_project(store, catalog.folder, lock)
    entries = {entry.tag: entry for entry in store.everything()}
    needed = dict.fromkeys(served_now(store), "a running server uses it")
    for bento in bentoml.list():
        needed |= {str(each.tag): f"the Bento {bento.tag} has it" for each in bento.info.all_models}
    known: set[str] = set()
    sources: set[str] = set()
    for use in projects(store):
        known.update(use.tags)
        if (folder := Path(use.folder)).is_dir():
            needed |= dict.fromkeys(_served(folder), f"{folder} uses it")
            sources.update(tag for m in Lock.of(folder).models.values() for tag in (m.root, m.tag))
        else:  # It may only have moved.
            trained = (tag for tag in use.tags if tag in entries and _is_trained(entries[tag]))
            needed = dict.fromkeys(trained, f"it was trained in {folder}, which is gone") | needed
    sources |= {each for tag in (*needed, *sources) for each in _ancestors(tag, entries)}
    known.update(each for tag in list(known) for each in _ancestors(tag, entries))

    def fate(entry: Entry) -> Fate:
        manifest, lineage = entry.manifest, list(_ancestors(entry.tag, entries))
        if entry.tag in needed:
            return Fate(entry, "keep", needed[entry.tag])
        if entry.tag in sources:
            if not _can_be_hollow(entry):
                return Fate(entry, "keep", "what is served was made from it")
            return Fate(entry, "hollow", "only what was made from it is served")
        is_derived = manifest.kind in ("form", "evidence")
        if entry.tag not in known and not (is_derived and known.intersection(lineage[:1])):
            return Fate(entry, "keep", "no project that has run this okazu made it")
        if is_derived and manifest.parent in needed and (manifest.adapter or not manifest.model):
            return Fate(entry, "keep", f"it belongs to {manifest.parent}")
        if manifest.kind == "evidence" and manifest.parent in sources:
            return Fate(entry, "keep", f"it belongs to {manifest.parent}")
        return Fate(entry, "delete", "nothing needs it")

    return sorted([*map(fate, entries.values()), *_followed(store)], key=lambda each: -each.size)


def _followed(store: Store) -> Iterable[Fate]:
    """What servers on this machine have fetched from shared storage, under its digest."""
    folder = store.scratch / FOLLOWED
    notes = (Serving.read(file, fix="Delete it.") for file in folder.glob("serving/*/*.json"))
    digests = {digest for note in notes for digest in note.manifests.values()}
    is_serving = bool(served_now(store))
    for entry in Store(folder / "models").everything():
        if any(digest.startswith(entry.version) for digest in digests):
            yield Fate(entry, "keep", "a server follows it from shared storage")
        elif is_serving:
            yield Fate(entry, "keep", "a running server may use it")
        else:
            yield Fate(entry, "delete", "shared storage has moved on from it")


def prune(fates: Iterable[Fate]) -> None:
    for each in fates:
        store = Store(each.entry.path.parents[1])
        with suppress(FileNotFoundError):
            if each.action == "delete":
                store.delete(each.entry.tag)
            elif each.action == "hollow":
                store.hollow(each.entry)


def _served(folder: Path) -> set[str]:
    """Of each adapter: the newest version, those that get requests, and the one to roll back to."""
    lock, tags = Lock.of(folder), set()
    histories = {
        file.stem: History.of(folder, file.stem) for file in folder.glob(f"{FOLDER}/*.json")
    }
    for history in histories.values():
        numbers = history.in_use | (history.rolled_back() or history).in_use
        tags |= {each.tag for each in history.versions if each.number in numbers}
    for model in lock.models.values():
        tags.add(model.served)
        for adapter in model.adapters.values():
            kept = [each for each in adapter.versions if each is adapter or each.tag in tags]
            tags |= {tag for each in kept for tag in (each.tag, each.served)}
    return tags


def _ancestors(tag: str, entries: dict[str, Entry]) -> Iterable[str]:
    """A merge's adapter counts too, which its recipe names."""
    while tag in entries:
        manifest = entries[tag].manifest
        if manifest.kind == "model" and manifest.parent:
            yield from (t for t, e in entries.items() if e.version in manifest.recipe.values())
        if not manifest.parent:
            return
        yield (tag := manifest.parent)


def _can_be_hollow(entry: Entry) -> bool:
    """Only what can be made again, and what an adapter's import does not read."""
    manifest = entry.manifest
    if not manifest.model or entry.is_hollow:
        return False
    if manifest.origin and not manifest.origin.commit and not Path(manifest.origin.source).exists():
        return False
    is_composite = manifest.model.architecture.endswith("ForConditionalGeneration")
    return manifest.kind == "form" or (manifest.model.format != "gguf" and not is_composite)


def _is_trained(entry: Entry) -> bool:
    return entry.manifest.kind == "adapter" and bool(entry.adapter.training)
