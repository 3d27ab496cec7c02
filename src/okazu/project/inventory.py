"""What is declared, joined with what the store holds of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from okazu.catalog.project import Adapter, Catalog, Model
from okazu.catalog.sources import HubSource
from okazu.errors import OkazuError
from okazu.prepare.context import Context, open_context
from okazu.prepare.resolve import adapter_of
from okazu.prepare.versions import history_of
from okazu.project.shipping import NoNewWeights
from okazu.settings import Settings
from okazu.store.entries import Entry
from okazu.store.evidence import Found, find_evidence
from okazu.store.history import History
from okazu.store.lock import Lock
from okazu.verify.subjects import subject_of


@dataclass(frozen=True)
class Item:
    declaration: Model | Adapter
    depth: int
    entries: tuple[Entry, ...]
    """Its own entry, then the forms made of it. Empty until it is prepared."""
    engine: str | None
    evidence: tuple[Found, ...]
    """A model's own, or an adapter's on each model. Only what concerns the present weights."""
    history: History | None = None
    is_outdated: bool = False
    """Whether `prepare` would make a new version, because its data or its source has changed."""

    @property
    def kind(self) -> str:
        if isinstance(self.declaration, Adapter):
            return "adapter"
        if self.declaration.merged:
            return "merge"
        return "variant" if self.declaration.declared.base else "model"

    @property
    def weights(self) -> str | None:
        if not self.entries:
            return None
        manifest = self.entries[0].manifest
        return (
            f"rank {manifest.adapter.rank}"
            if manifest.adapter
            else self.entries[0].model.weight_type
        )


def inventory(catalog: Catalog, settings: Settings, pins: Sequence[str] = ()) -> list[Item]:
    """Every declaration, each followed by those built on it."""
    lock = Lock.of(catalog.folder)
    lock = lock.model_copy(update={"models": {k: m.pinned(pins) for k, m in lock.models.items()}})

    def below(base: str | None, depth: int) -> list[Item]:
        items = []
        for each in catalog.children_of(base):
            tags = dict.fromkeys(filter(context.store.has, _tags(each, lock, catalog)))
            engine = lock.models[each.name].engine if each.name in lock.models else None
            entries = tuple(map(context.store.get, tags))
            item = Item(each, depth, entries, engine, _evidence(each, lock, catalog, context))
            if isinstance(each, Adapter) and entries:
                history = history_of(catalog, each.name, context)
                is_outdated = _is_outdated(catalog, each, history, context)
                item = replace(item, history=history, is_outdated=is_outdated)
            items.append(item)
            if isinstance(each, Model):
                items += below(each.name, depth + 1)
        return items

    with open_context(catalog.folder, settings) as context:
        return below(None, 0)


def item_named(catalog: Catalog, name: str, settings: Settings) -> Item:
    wanted, items = catalog.get(name).name, inventory(catalog, settings, [name])
    return next(each for each in items if each.declaration.name == wanted)


def _is_outdated(catalog: Catalog, adapter: Adapter, history: History, context: Context) -> bool:
    """It goes as far as `prepare` would, but makes nothing and asks the Hub nothing."""
    sources = adapter.source, catalog.models[adapter.root].source
    if any(isinstance(each, HubSource) and each.ref not in context.commits for each in sources):
        return True
    unchecked = adapter.declared.verify.model_copy(update={"check_base": False})
    adapter = replace(adapter, declared=adapter.declared.model_copy(update={"verify": unchecked}))
    try:
        entry = adapter_of(
            catalog, adapter, replace(context, store=NoNewWeights(context.store.folder))
        )
        return entry.tag != history.get(history.newest).tag
    except OkazuError:
        return True


def _tags(declaration: Model | Adapter, lock: Lock, catalog: Catalog) -> list[str]:
    name = declaration.name
    if name in lock.models:
        return [lock.models[name].tag, lock.models[name].served]
    tags = []
    for model_name, model in lock.models.items():
        if name in model.adapters:
            tags += [model.adapters[name].tag, model.adapters[name].served]
        elif model_name in catalog.models and catalog.models[model_name].root == name:
            tags.append(model.root)
    return tags


def _evidence(
    declaration: Model | Adapter, lock: Lock, catalog: Catalog, context: Context
) -> tuple[Found, ...]:
    name, adapter = declaration.name, declaration if isinstance(declaration, Adapter) else None
    subjects = [
        subject_of(
            catalog, model, locked, (adapter, locked.adapters[name]) if adapter else None, context
        )
        for model in catalog.models.values()
        if (locked := lock.models.get(model.name)) and name in (model.name, *locked.adapters)
    ]
    return tuple(
        filter(None, (find_evidence(context.store, name, each, outdated=True) for each in subjects))
    )
