"""What the store holds of a declaration whose files are gone, as in a clone or after a clean-up."""

from pathlib import Path

from okazu.catalog.project import Adapter, Catalog, Model
from okazu.catalog.sources import HubSource
from okazu.prepare.context import Context
from okazu.prepare.versions import history_of, spelt_source
from okazu.store.entries import Entry


def stand_in(catalog: Catalog, declared: Model | Adapter, context: Context) -> Entry | None:
    """Only the entry that came from this very source, so that a typo is still an error."""
    if isinstance(declared.source, HubSource) and declared.source.ref in context.commits:
        return None
    is_adapter = isinstance(declared, Adapter)
    spelt = spelt_source(declared) if isinstance(declared, Adapter) else declared.declared.source
    if not spelt or (path := catalog.path(declared.file, spelt)).exists():
        return None
    if is_adapter:
        history = history_of(catalog, declared.name, context)
        tags = [each.tag for each in history.versions if each.number == history.newest]
        is_known = any(each.tag in tags and each.source == spelt for each in history.versions)
    else:
        named = (tag for tag in context.lock.tags() if tag.startswith(f"{declared.name}:"))
        tags, is_known = sorted(named), False
    for entry in map(context.store.checked, filter(context.store.has, tags)):
        origin = entry.manifest.origin
        if not origin or origin.commit or entry.is_hollow:
            continue
        # In a clone, the same relative path starts elsewhere.
        is_pulled = entry.tag in (context.lock.pushed or ()) and not is_adapter
        is_pulled = is_pulled and Path(origin.source).name == path.name
        if is_known or is_pulled or origin.source == str(path):
            context.warn(
                f"{declared.file}: {path} does not exist, so {entry.tag} is used as the store has "
                "it. Bring that back before you change the declaration."
            )
            return entry
    return None
