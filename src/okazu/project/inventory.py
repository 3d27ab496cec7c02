"""What is declared, joined with what the store holds of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from okazu.catalog.project import Adapter, Catalog, Model
from okazu.prepare.context import Context, open_context
from okazu.prepare.plan import plan
from okazu.prepare.versions import history_of
from okazu.progress import warn
from okazu.project.promoting import adapter_named
from okazu.project.sharing import published_shares
from okazu.settings import Settings
from okazu.store.entries import Entry
from okazu.store.evidence import Run
from okazu.store.history import History
from okazu.store.manifest import Ref
from okazu.verify.subjects import run_on


@dataclass(frozen=True)
class Item:
    declaration: Model | Adapter
    depth: int
    entries: tuple[Entry, ...]
    """Its own entry, then the forms made of it. Empty until it is prepared."""
    engine: str | None
    evidence: list[Run]
    """A model's own, or an adapter's on each model. Only what concerns the present weights."""
    history: History
    is_outdated: bool
    """Whether its data, its source or its declaration has changed since it was prepared."""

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
        facts = self.entries[0].manifest.adapter
        return f"rank {facts.rank}" if facts else self.entries[0].model.weight_type


def inventory(catalog: Catalog, settings: Settings, pins: Sequence[str] = ()) -> list[Item]:
    """Every declaration, each followed by those built on it."""
    numbers = {each.name: each.version for each in map(catalog.adapter, pins) if each}

    def below(base: str | None, depth: int) -> list[Item]:
        items = []
        for each in catalog.children_of(base):
            history, id = history_of(each.name, context), None
            if history.versions:
                number = numbers.get(each.name)
                id = history.traffic.stable if number is None else history.get(number).id
            found = filter(None, map(context.store.find, _refs(each, id, catalog, context)))
            entries = tuple({entry.tag: context.store.get(entry.tag) for entry in found}.values())
            engine = locked.engine if (locked := context.lock.models.get(each.name)) else None
            runs, is_outdated = runs_on(catalog, each.name, id, context), each.name in changed
            items.append(
                Item(each, depth, entries, engine, runs, history, is_outdated and bool(entries))
            )
            items += below(each.name, depth + 1) if isinstance(each, Model) else []
        return items

    with open_context(catalog.folder, settings) as context:
        prepared = [model for model in catalog.models.values() if model.name in context.lock.models]
        changed = {each.name for each in plan(catalog, prepared, context)}
        return below(None, 0)


def item_named(catalog: Catalog, name: str, settings: Settings) -> Item:
    wanted, items = catalog.get(name).name, inventory(catalog, settings, [name])
    return next(each for each in items if each.declaration.name == wanted)


def versions_of(
    catalog: Catalog, name: str, settings: Settings
) -> tuple[History, list[dict[str, Any]]]:
    """What is served is what a server would follow: the history, or a later word in storage."""
    name = adapter_named(catalog, name).name
    with open_context(catalog.folder, settings) as context:
        history, versions = history_of(name, context), []
        shares = history.traffic.shares
        if (later := published_shares(history, context)) not in (None, shares):
            warn(f"shared storage has a later decision on {name} than this history, and it wins.")
            shares = later or {}
        for version in history.in_order():
            verdicts = {run.verdict for run in runs_on(catalog, name, version.id, context)}
            verdict = "passed" if "passed" in verdicts else "not proven"
            promotions = [
                {"time": moment, "kind": what.kind, "share": what.traffic.shares[version.id]}
                for moment, what in history.promotions
                if version.id in what.traffic.shares
            ]
            is_stored = version.id not in history.removed and context.store.find(version.weights)
            versions.append(
                version.model_dump(exclude={"weights", "root"}, exclude_none=True)
                | version.weights.model_dump()
                | {"scores": history.scores[version.id], "promotions": promotions}
                | {"served": shares.get(version.id, 0), "stored": bool(is_stored)}
                | {"verdict": "failed" if history.failures(version.id) else verdict}
            )
    return history, versions


def runs_on(catalog: Catalog, name: str, id: str | None, context: Context) -> list[Run]:
    """A model's own evidence, or that of an adapter's version on each prepared model."""
    runs = []
    for model in catalog.models.values():
        if (locked := context.lock.models.get(model.name)) and name == model.name:
            runs.append(run_on(catalog, model, locked, None, None, context))
        elif locked and name in locked.adapters:
            versions = (each for each in locked.adapters[name].versions if each.id == id)
            runs += (run_on(catalog, model, locked, name, each, context) for each in versions)
    return list(filter(None, runs))


def _refs(
    declared: Model | Adapter, id: str | None, catalog: Catalog, context: Context
) -> list[Ref]:
    name, models = declared.name, context.lock.models
    if name in models:
        return [models[name].weights, models[name].served]
    refs = [context.histories[name].versions[id].weights] if id else []
    for key, model in models.items():
        if name in model.adapters:
            versions = (each for each in model.adapters[name].versions if each.id == id)
            refs += (ref for each in versions for ref in (each.weights, each.served))
        elif key in catalog.models and catalog.models[key].root == name:
            refs.append(model.root)
    return refs
