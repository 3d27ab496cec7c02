"""What may be deleted from the store, which projects share. `prune` and `remove` both ask here."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Literal

import bentoml

from okazu.catalog.project import Catalog
from okazu.catalog.sources import HubSource, parse_source
from okazu.errors import OkazuError
from okazu.prepare.context import Context
from okazu.prepare.pipeline import recorded
from okazu.prepare.sources.hub import HubListing
from okazu.prepare.sources.listing import adapter_files, model_files
from okazu.prepare.sources.local import LocalListing
from okazu.prepare.versions import source_of
from okazu.store.entries import WEIGHT_SUFFIXES, Entry, Store
from okazu.store.histories import Histories, deciding
from okazu.store.lock import Lock
from okazu.store.shared import FOLLOWED, Storage
from okazu.store.users import Use, projects, served_now

IN_SERVICE = "a running server uses it"
_CACHE_SECONDS = 30 * 86400


@dataclass(frozen=True)
class Disposal:
    entry: Entry
    action: Literal["keep", "delete", "hollow"]
    """To hollow an entry frees its weights, and leaves its small files."""
    reason: str
    is_only_copy: bool = False

    @property
    def size(self) -> int:
        files, is_hollow = self.entry.manifest.files.items(), self.entry.is_hollow
        return sum(f.size for n, f in files if not (is_hollow and n.endswith(WEIGHT_SUFFIXES)))


@dataclass
class _Claims:
    """Each by tag."""

    needed: dict[str, str] = field(default_factory=dict)
    held: dict[str, str] = field(default_factory=dict)
    """What a project has had, with that project's folder."""
    sources: dict[str, list[Path]] = field(default_factory=dict)
    """Where each project that has a version would import it from again."""


def disposals(catalog: Catalog, context: Context, named: Collection[str] = ()) -> list[Disposal]:
    """What becomes of each entry, the largest first. The caller holds `deciding` to act on it.

    Weights that cannot be had again go only if the user has `named` them, and no other project
    has them.
    """
    store, claims = context.store, _Claims()
    entries = {entry.tag: entry for entry in store.everything()}
    for use in projects(store):
        if not named or use.folder != str(catalog.folder):
            _claim(use, entries, store, claims)
    for bento in bentoml.list():
        claims.needed |= {
            str(m.tag): f"the Bento {bento.tag} has it" for m in bento.info.all_models
        }
    claims.needed |= dict.fromkeys(served_now(store), IN_SERVICE)
    ancestors = partial(_ancestors, entries)
    made_from = {each for tag in claims.needed for each in ancestors(tag)}
    known = {*claims.held, *(each for tag in claims.held for each in ancestors(tag))}

    @cache
    def on_the_hub(name: str, commit: str) -> bool:
        with suppress(OkazuError):
            source = parse_source(f"hf://{name}", commit, catalog.folder)
            return isinstance(source, HubSource) and bool(HubListing(source, store, commit).names)
        return False

    def has_source(entry: Entry) -> bool:
        """Whether a source has these very bytes, or they are a conversion of weights that stay."""
        manifest = entry.manifest
        if manifest.origin:
            if manifest.origin.commit:
                return on_the_hub(manifest.origin.source, manifest.origin.commit)
            paths = claims.sources.get(entry.tag) or [Path(manifest.origin.source)]
            return all(_holds(path, entry, store) for path in paths)
        parents = [entries.get(tag) for tag in _parents(entries, entry)]
        is_conversion = bool(parents) and "calibration" not in manifest.recipe
        return is_conversion and all(p and (not p.is_hollow or has_source(p)) for p in parents)

    def is_replaceable(entry: Entry) -> bool:
        return has_source(entry) or bool(context.storage and context.storage.has(entry.ref))

    def judged(entry: Entry) -> Disposal:
        tag, kind, parent = entry.tag, entry.manifest.kind, entry.manifest.parent
        keep = partial(Disposal, entry, "keep")
        if tag in claims.needed:
            return keep(claims.needed[tag])
        if kind == "form" and entry.manifest.adapter and parent in claims.needed:
            return keep(f"it belongs to {parent}")
        if tag in named:
            lineage = (each for each in (tag, *ancestors(tag)) if each in named)
            if folder := next(filter(None, map(claims.held.get, lineage)), None):
                return keep(f"{folder} has it too")
            is_only = kind not in ("form", "evidence") and not is_replaceable(entry)
            return Disposal(entry, "delete", "it was named", is_only)
        if kind == "evidence":
            return keep("it is evidence")
        if tag in made_from:
            if _can_be_hollow(entry) and has_source(entry):
                return Disposal(entry, "hollow", "only what was made from it is served")
            return keep("what is served was made from it")
        if tag not in known and not (kind == "form" and parent in known):
            return keep("no project that has run this okazu made it")
        if not entry.is_hollow and not is_replaceable(entry):
            return keep("it is the only copy; `okazu push` or `okazu remove` it")
        return Disposal(entry, "delete", "nothing needs it, and it can be had again")

    asked = [entry for tag, entry in entries.items() if tag in named or not named]
    found = [*map(judged, asked), *(() if named else _followed(store))]
    return sorted(found, key=lambda disposal: -disposal.size)


def plan_pruning(catalog: Catalog, context: Context) -> list[Disposal]:
    if context.lock.models:  # A project that was copied or moved becomes known here.
        recorded(catalog, {}, context)
    return disposals(catalog, context)


def prune(catalog: Catalog, shown: Iterable[Disposal], context: Context) -> list[Disposal]:
    """Carry out what was shown, as far as it still holds, and return that."""
    agreed = {(each.entry.path, each.action) for each in shown if each.action != "keep"}
    with deciding(context.store):
        done = [d for d in disposals(catalog, context) if (d.entry.path, d.action) in agreed]
        dispose(done)
    context.store.trim_cache(_CACHE_SECONDS)
    return done


def dispose(chosen: Iterable[Disposal]) -> None:
    for disposal in chosen:
        store = Store(disposal.entry.path.parents[1])
        with suppress(FileNotFoundError):
            if disposal.action == "delete":
                store.delete(disposal.entry.tag)
            elif disposal.action == "hollow":
                store.hollow(disposal.entry)


def _claim(use: Use, entries: dict[str, Entry], store: Store, claims: _Claims) -> None:
    """A project needs its models, and each adapter's newest and served versions and its way back.

    It also needs what it has promoted on another branch. A folder that is gone may have moved.
    """
    folder = Path(use.folder)
    claims.held |= dict.fromkeys(use.tags, use.folder)
    try:
        lock, histories = Lock.of(folder), Histories(folder, store)
        every = [history for history in histories.everything() if history.versions]
    except OkazuError:  # It is in the middle of a merge, or from a later okazu.
        claims.needed |= dict.fromkeys(use.tags, f"{folder} has had it, and cannot be read")
        return
    claims.held |= dict.fromkeys(lock.tags(), use.folder)
    refs = [ref for m in lock.models.values() for ref in m.parts]
    refs += [v.served for m in lock.models.values() for r in m.adapters.values() for v in r.traffic]
    for history in every:
        way = history.way_back()
        kept = {*history.in_use, *way[:1], *[id for id in way if not history.failures(id)][:1]}
        refs += [history.versions[id].weights for id in kept]
        for version in history.versions.values():
            if version.id not in history.removed and (entry := store.find(version.weights)):
                claims.held[entry.tag] = use.folder
                if isinstance(source := source_of(version, folder), Path):
                    claims.sources.setdefault(entry.tag, []).append(source)
    ids = set(use.promoted) - histories.promoted()
    held = [
        entries[t] for t, holder in claims.held.items() if holder == use.folder and t in entries
    ]
    needed = [*filter(None, map(store.find, refs)), *(e for e in held if e.identity in ids)]
    claims.needed |= {entry.tag: f"{folder} uses it" for entry in needed}


def _holds(source: Path, entry: Entry, store: Store) -> bool:
    recipe = entry.manifest.recipe
    with_code = partial(model_files, with_code=recipe.get("own_code") == "true")
    with suppress(OkazuError, OSError):
        if "content" in recipe and not source.is_relative_to(store.folder):
            now = LocalListing(source, store).recipe(
                with_code if entry.manifest.model else adapter_files
            )
            return now["content"] == recipe["content"]
    return False


def _parents(entries: dict[str, Entry], entry: Entry) -> list[str]:
    """A merge's adapter counts too, which its recipe names."""
    parents, merged = [entry.manifest.parent or ""], entry.manifest.recipe.get("merge")
    if merged:
        parents += [tag for tag, other in entries.items() if other.identity == merged] or [merged]
    return list(filter(None, parents))


def _ancestors(entries: dict[str, Entry], tag: str) -> Iterator[str]:
    for parent in _parents(entries, entries[tag]) if tag in entries else ():
        yield parent
        yield from _ancestors(entries, parent)


def _can_be_hollow(entry: Entry) -> bool:
    """Not if an adapter's import reads its weights."""
    if not (facts := entry.manifest.model) or entry.is_hollow:
        return False
    is_composite = facts.architecture.endswith("ForConditionalGeneration")
    return entry.manifest.kind == "form" or (facts.format != "gguf" and not is_composite)


def _followed(store: Store) -> Iterator[Disposal]:
    """What servers on this machine have fetched. Shared storage never deletes a file."""
    folder, is_serving = store.state / FOLLOWED, bool(served_now(store))
    wanted = {ref.alias for mirror in Storage.mirrors(folder) for ref in mirror.served()}
    for entry in Store(folder / "models").everything():
        if entry.tag in wanted:
            yield Disposal(entry, "keep", "a server follows it from shared storage")
        elif is_serving:
            yield Disposal(entry, "keep", "a running server may use it")
        else:
            yield Disposal(entry, "delete", "shared storage has moved on from it")
