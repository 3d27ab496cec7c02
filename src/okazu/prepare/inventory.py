"""What is declared, joined with what the store holds of it."""

from dataclasses import dataclass

from okazu.catalog.project import Adapter, Catalog, Model
from okazu.store.entries import Entry, Store
from okazu.store.lock import Lock


@dataclass(frozen=True)
class Item:
    declaration: Model | Adapter
    depth: int
    entries: tuple[Entry, ...]
    """Its own entry, then the forms made of it. Empty until it is prepared."""
    engine: str | None

    @property
    def kind(self) -> str:
        if isinstance(self.declaration, Adapter):
            return "adapter"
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


def inventory(catalog: Catalog) -> list[Item]:
    """Every declaration, each followed by those built on it."""
    store, lock = Store.open(), Lock.of(catalog.folder)

    def below(base: str | None, depth: int) -> list[Item]:
        items = []
        for each in catalog.children_of(base):
            tags = dict.fromkeys(filter(store.has, _tags(each, lock, catalog)))
            engine = lock.models[each.name].engine if each.name in lock.models else None
            items.append(Item(each, depth, tuple(map(store.get, tags)), engine))
            if isinstance(each, Model):
                items += below(each.name, depth + 1)
        return items

    return below(None, 0)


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
