"""What goes to another machine: the weights in its engine's form, with their evidence."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from okazu.catalog.project import Adapter, Catalog, Model
from okazu.engines.table import ENGINES
from okazu.errors import OkazuError
from okazu.host.gpus import ANY_GPU
from okazu.prepare.context import Context, open_context
from okazu.prepare.pipeline import locked_model
from okazu.prepare.versions import save_histories
from okazu.progress import warn
from okazu.settings import EngineName, Settings
from okazu.store.entries import Entry, Store, version_of
from okazu.store.evidence import read_evidence
from okazu.store.lock import LOCK_FILE, EvidenceLink, Lock, LockedAdapter, LockedModel, update_lock
from okazu.store.manifest import Description, Kind, Recipe
from okazu.store.shared import Offer
from okazu.store.users import register_project
from okazu.verify.subjects import with_evidence

_STALE_FIX = (
    "Run `okazu prepare` and `okazu verify`; or give --allow-stale (OKAZU_ALLOW_STALE=1) to build "
    "what the lock holds."
)


class NoNewWeights(Store):
    """It converts for an engine, but stops before an import, a quantizer or training."""

    def ensure(
        self,
        name: str,
        kind: Kind,
        recipe: Recipe,
        make: Callable[[Path], Description],
        parent: Entry | None = None,
        ahead: Callable[[str], object] | None = None,
    ) -> Entry:
        if kind != "form" and not self.has(f"{name}:{version_of(kind, recipe, parent)}"):
            raise OkazuError(
                f"{LOCK_FILE} is stale: {name} has changed, or is not in the store. {_STALE_FIX}"
            )
        return super().ensure(name, kind, recipe, make, parent, ahead)


def shipment(project: Path, settings: Settings) -> dict[str, LockedModel]:
    """A model that was never prepared is prepared now. One that has changed since is refused."""
    catalog, lock = Catalog.load(project), Lock.of(project)
    shipped = {}
    with open_context(project, settings) as context:
        for model in catalog.select(settings.models):
            before = lock.models.get(model.name)
            engine = settings.engine or model.declared.engine or (before and before.engine)
            aimed = _aimed(context, engine or None)
            locked = _unchanged(catalog, model, before, aimed) if before else None
            if not locked:
                locked = locked_model(catalog, model, aimed)
                prepared = Lock(models={model.name: locked}, commits=context.commits)
                save_histories(catalog, aimed)
                update_lock(project, context.store, prepared, catalog.lock_keys())
            locked = with_evidence(catalog, model, locked, aimed).pinned(settings.models)
            adapters = {key: each.with_traffic() for key, each in locked.adapters.items()}
            links = {
                k: v for key, each in adapters.items() for k, v in _links(model, key, each).items()
            }
            _check_evidence({model.name: locked.evidence, **links}, locked.engine, aimed)
            shipped[model.name] = locked.model_copy(update={"default": False, "adapters": adapters})
    return shipped


def for_servers(
    catalog: Catalog, name: str, engines: Iterable[tuple[str, EngineName]], settings: Settings
) -> list[Offer]:
    """An adapter's versions that get requests, as each model takes them on its engine."""
    adapter, found, engines = catalog.get(name), [], list(engines)
    if not isinstance(adapter, Adapter):
        raise OkazuError(f"{name} is a model. To serve it, restart the server.")
    alone = replace(catalog, adapters={adapter.name: catalog.adapters[adapter.name]})
    with open_context(catalog.folder, settings) as context:
        for key, engine in engines:
            if (model := catalog.models.get(key)) and model.root == adapter.root:
                aimed = _aimed(context, engine)
                locked = with_evidence(alone, model, locked_model(alone, model, aimed), aimed)
                if used := locked.pinned([name]).adapters.get(adapter.name):
                    _check_evidence(_links(model, adapter.name, used.with_traffic()), engine, aimed)
                    found.append(Offer(model=key, engine=engine, adapter=used.with_traffic()))
        save_histories(catalog, context)
        register_project(
            context.store, catalog.folder, [v.served for o in found for v in o.adapter.versions]
        )
    if not found:
        raise OkazuError(
            f"The server has {', '.join(dict(engines))}, and {name} runs on none of them. Its base "
            f"is {adapter.root}; run this in the server's own project."
        )
    return found


def _links(model: Model, name: str, adapter: LockedAdapter) -> dict[str, EvidenceLink | None]:
    return {
        f"{model.name}:{name}" + f"@{each.number}" * bool(adapter.others): each.evidence
        for each in adapter.versions
    }


def _aimed(context: Context, engine: EngineName | None) -> Context:
    """An engine ships for a GPU or for a CPU, whatever this machine has."""
    if not engine:
        return context
    target = replace(context.hardware, gpus=(ANY_GPU,) if ENGINES[engine].ships_for_gpu else ())
    settings = context.settings.model_copy(update={"engine": engine})
    return replace(context, settings=settings, target=target, elsewhere=True)


def _unchanged(
    catalog: Catalog, model: Model, before: LockedModel, context: Context
) -> LockedModel:
    if context.settings.allow_stale and context.settings.engine == before.engine:
        return before
    now = locked_model(catalog, model, replace(context, store=NoNewWeights(context.store.folder)))
    old, new = _declared(model.name, before), _declared(model.name, now)
    if changed := [name for name in old | new if old.get(name) != new.get(name)]:
        fix = "Run `okazu prepare`." if context.settings.allow_stale else _STALE_FIX
        raise OkazuError(f"{LOCK_FILE} is stale: {', '.join(changed[:20])} changed. {fix}")
    return now


def _declared(name: str, locked: LockedModel) -> dict[str, object]:
    """By name, all that does not depend on the engine."""
    derived = {"served", "engine", "default", "adapters", "cache_layout", "rescaled"}
    own = locked.model_dump(exclude=derived)
    adapters = {
        key: [v.model_dump(exclude={"served", "others"}) for v in each.with_traffic().versions]
        for key, each in locked.adapters.items()
    }
    return {name: own, **adapters}


def _check_evidence(
    links: Mapping[str, EvidenceLink | None], engine: EngineName, context: Context
) -> None:
    found = {key: read_evidence(context.store.get(link.tag)) for key, link in links.items() if link}
    if failed := ", ".join(key for key, evidence in found.items() if not evidence.passed):
        if not context.settings.allow_failed:
            raise OkazuError(
                f"{failed} failed `okazu verify`. `okazu show` gives the cause; to ship it anyway, "
                "give --allow-failed (OKAZU_ALLOW_FAILED=1)."
            )
        warn(f"{failed} failed `okazu verify`, and is shipped anyway.")
    if unproven := [key for key in links if key not in found]:
        warn(f"there is no evidence for {', '.join(unproven[:20])}. `okazu verify` makes it.")
    if elsewhere := [key for key, link in links.items() if link and not link.as_served]:
        warn(
            f"the evidence for {', '.join(elsewhere[:20])} comes from {found[elsewhere[0]].engine} "
            f"here, not from {engine} as it will serve."
        )
