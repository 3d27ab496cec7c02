"""What goes to another machine: the weights in its engine's form, with their evidence."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from okazu.catalog.project import Catalog, Model
from okazu.engines.table import ENGINES
from okazu.errors import OkazuError
from okazu.host.gpus import ANY_GPU
from okazu.prepare.context import Context, open_context
from okazu.prepare.pipeline import locked_model, recorded
from okazu.prepare.plan import plan
from okazu.prepare.releases import Unscalable, release_of
from okazu.prepare.sources.side_files import needed_files
from okazu.progress import warn
from okazu.project.gate import admitted, check_comparisons
from okazu.project.promoting import adapter_named
from okazu.settings import EngineName, Settings
from okazu.store.entries import Entry, Store
from okazu.store.lock import LOCK_FILE, Lock, LockedModel
from okazu.store.manifest import WHOLLY_RESCALED, Description
from okazu.store.release import Release


def shipment(project: Path, settings: Settings) -> Lock:
    """A model that was never prepared is prepared now. One that has changed since is refused."""
    catalog, shipped = Catalog.load(project), {}
    with open_context(project, settings) as context:
        context.want(settings.models)
        for model in catalog.select(settings.models):
            before = context.lock.models.get(model.name)
            engine = settings.engine or model.declared.engine or (before and before.engine)
            aimed = _aimed(context, engine or None)
            if before:
                locked = _unchanged(catalog, model, before, aimed)
            else:
                made = {model.name: locked_model(catalog, model, aimed)}
                locked = recorded(catalog, made, aimed).models[model.name]
            locked = _for_elsewhere(catalog, model.name, locked.pinned(settings.models), aimed)
            _warn_of_gaps(model.name, locked)
            served = context.store.get(locked.served.tag)
            changes: dict[str, object] = {"default": False}
            if (lean := _lean(model.name, served, context.store)) is not served:
                changes["served"] = lean.ref
            shipped[model.name] = locked.model_copy(update=changes)
        lock = recorded(catalog, {}, context)
    return Lock(project=lock.project, removed=lock.removed, models=shipped)


def for_servers(
    catalog: Catalog, name: str, engines: Iterable[tuple[str, EngineName]], context: Context
) -> dict[str, dict[str, Release]]:
    """By engine and model: an adapter's release as its history has it, or with `name`'s version."""
    adapter, engines = adapter_named(catalog, name), list(engines)
    found: dict[str, dict[str, Release]] = {}
    context.want([name])
    for key, engine in engines:
        if (model := catalog.models.get(key)) and model.root == adapter.root:
            aimed = _aimed(context, engine)
            locked = locked_model(catalog, model, aimed, with_adapters=False)
            try:
                release = release_of(catalog, adapter, model, locked, aimed)
            except Unscalable as error:
                if len(engines) == 1:
                    raise
                warn(str(error))
                continue
            locked = locked.with_adapters({adapter.name: release}).pinned([name])
            if (id := locked.adapters[adapter.name].stable.id) != release.stable.id:
                check_comparisons(context.histories[adapter.name], id, context)
            locked = _for_elsewhere(catalog, key, locked, aimed)
            found.setdefault(engine, {})[key] = locked.adapters[adapter.name]
    if not found:
        raise OkazuError(
            f"The server has {', '.join(dict(engines))}, and {name} runs on none of them. Its base "
            f"is {adapter.root}; run this in the server's own project."
        )
    return found


def _for_elsewhere(
    catalog: Catalog, name: str, locked: LockedModel, context: Context
) -> LockedModel:
    adapters = {key: release.traffic_alone() for key, release in locked.adapters.items()}
    return admitted(catalog, name, locked.with_adapters(adapters), context)


def _lean(name: str, entry: Entry, store: Store) -> Entry:
    """The entry, or if it holds files that serving does not need, a form that links to the rest."""
    if len(files := needed_files(entry)) == len(entry.manifest.files):
        return entry

    def make(draft: Path) -> Description:
        store.checked(entry.tag)  # The form gets digests of its own, which would hide a change.
        for file in files:
            (draft / file).parent.mkdir(exist_ok=True)
            (draft / file).hardlink_to(entry.path / file)
        return Description(model=entry.model)

    return store.ensure(f"{name}.lean", "form", {"lean": entry.digest}, make, parent=entry)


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
    if not (changed := plan(catalog, [model], context)):
        return locked_model(catalog, model, replace(context, shipping=True))
    if context.settings.allow_stale and context.settings.engine == before.engine:
        forms = (context.store.find(version.served) for version in before.versions())
        if before.rescaled and any(f and WHOLLY_RESCALED not in f.manifest.recipe for f in forms):
            raise OkazuError(
                f"The adapters in {LOCK_FILE} may be rescaled only in part for {model.name}. Run "
                "`okazu prepare`."
            )
        return before
    fix = "Run `okazu prepare` and `okazu verify`"
    if not context.settings.allow_stale:
        fix += "; or give --allow-stale (OKAZU_ALLOW_STALE=1) to build what the lock holds"
    names = ", ".join(each.name for each in changed[:20])
    raise OkazuError(f"{LOCK_FILE} is stale: {names} changed, or left the store. {fix}.")


def _warn_of_gaps(name: str, locked: LockedModel) -> None:
    proofs = {name: locked.evidence}
    for key, release in locked.adapters.items():
        proofs |= {f"{name}:{key}@{each.number}": each.evidence for each in release.traffic}
    if unproven := [k for k, proof in proofs.items() if not proof or proof.result == "not proven"]:
        warn(f"there is no evidence for {', '.join(unproven[:20])}. `okazu verify` makes it.")
    if moved := {k: proof.engine for k, proof in proofs.items() if proof and not proof.as_served}:
        warn(
            f"the evidence for {', '.join(list(moved)[:20])} comes from {min(moved.values())} as "
            f"it ran here, not from {locked.engine} as it will serve."
        )
