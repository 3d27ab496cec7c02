"""What the store holds of a declaration whose files are gone, as in a clone or after a clean-up."""

from collections.abc import Iterator
from pathlib import Path

from okazu.catalog.project import Adapter, Catalog, Model
from okazu.catalog.sources import HubSource
from okazu.prepare.context import Context
from okazu.prepare.versions import history_of, spelt_source
from okazu.store.entries import Entry
from okazu.store.history import History


def stand_in(catalog: Catalog, declared: Model | Adapter, context: Context) -> Entry | None:
    """Only the entry that came from this very source, so that a typo is still an error."""
    if isinstance(declared.source, HubSource) and declared.source.ref in context.commits:
        return None
    spelt = spelt_source(declared) if isinstance(declared, Adapter) else declared.declared.source
    if not spelt or (path := catalog.path(declared.file, spelt)).exists():
        return None
    if isinstance(declared, Adapter):
        found = _adapters(history_of(catalog, declared.name, context), spelt, path, context)
    else:
        found = _models(declared.name, path, context)
    if entry := next(found, None):
        context.warn(
            f"{declared.file}: {path} does not exist, so {entry.tag} is used as the store has "
            "it. Bring that back before you change the declaration."
        )
    return entry


def _adapters(history: History, spelt: str, path: Path, context: Context) -> Iterator[Entry]:
    tags = [each.tag for each in history.versions if each.number == history.newest]
    is_known = any(each.tag in tags and each.source == spelt for each in history.versions)
    return (entry for entry, source in _imported(tags, context) if is_known or source == path)


def _models(name: str, path: Path, context: Context) -> Iterator[Entry]:
    tags = sorted(tag for tag in context.lock.tags() if tag.startswith(f"{name}:"))
    for entry, source in _imported(tags, context):
        # In a clone, the same relative path starts elsewhere.
        is_pulled = entry.tag in (context.lock.pushed or ()) and source.name == path.name
        if is_pulled or source == path:
            yield entry


def _imported(tags: list[str], context: Context) -> Iterator[tuple[Entry, Path]]:
    """Those that came from a local path and still have their weights, with that path."""
    for entry in map(context.store.checked, filter(context.store.has, tags)):
        if (origin := entry.manifest.origin) and not origin.commit and not entry.is_hollow:
            yield entry, Path(origin.source)
