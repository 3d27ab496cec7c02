"""Bring the store and the lock in line with the declarations. Nothing is done twice."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.project import Adapter, Catalog, Model
from okazu.engines.table import ENGINES, unused_options
from okazu.engines.templates import check_template
from okazu.errors import OkazuError, about
from okazu.prepare import convert
from okazu.prepare.cache_layout import cache_layout
from okazu.prepare.context import Context, open_context
from okazu.prepare.engine_choice import can_serve, engine_for, likely_engine
from okazu.prepare.rescaling import Rescaling, rescaling_of
from okazu.prepare.resolve import adapter_of, variant_of, weights_of
from okazu.prepare.stand_ins import stand_in
from okazu.prepare.templates import own_template
from okazu.prepare.versions import as_it_was, history_of, noted, save_histories, stored_version
from okazu.progress import warn
from okazu.settings import EngineName, Settings
from okazu.store.entries import Entry
from okazu.store.lock import Lock, LockedAdapter, LockedModel, update_lock


@dataclass(frozen=True)
class _Target:
    """What an adapter is prepared for."""

    model: Model
    root: Entry
    engine: EngineName
    rescaling: Rescaling | None


def prepare(
    catalog: Catalog, models: Sequence[Model], settings: Settings, *, mending: bool = False
) -> Lock:
    """With `mending`, an entry whose files were altered is made again."""
    with open_context(catalog.folder, settings) as context:
        context.store.mends = mending
        return prepare_with(catalog, models, context)


def prepare_with(catalog: Catalog, models: Sequence[Model], context: Context) -> Lock:
    """Prepare these models with all their adapters, and install their engines."""
    if context.hardware.driver_fault:
        context.warn(context.hardware.driver_fault)
    for model in models:
        _find_sources(catalog, model, context)
    likely = {likely_engine(model, context) for model in models}
    installs = {engine: _installing(engine, context) for engine in likely}
    locked = {model.name: locked_model(catalog, model, context) for model in models}
    for model in models:
        engine = locked[model.name].engine
        if engine in installs:
            installs[engine].join()
        for warning in ENGINES[engine].warnings(_install(engine, context), model.options):
            warn(f"{model.file}: {warning}")
    prepared = Lock(models=locked, commits=context.commits)
    save_histories(catalog, context)
    update_lock(catalog.folder, context.store, prepared, catalog.lock_keys())
    return prepared


def _find_sources(catalog: Catalog, model: Model, context: Context) -> None:
    """So that a typo is reported before any long work starts."""
    owners = [catalog.models[model.root], catalog.models[model.origin]]
    needed: list[Model | Adapter] = [*owners, *catalog.adapters_of(model)]
    for each in needed + [owner.merged for owner in owners if owner.merged]:
        with about(each.file):
            if isinstance(each, Adapter) and each.name in catalog.adapters:
                history = history_of(catalog, each.name, context)
                for number in history.in_use - {history.newest}:
                    stored_version(catalog, each.name, number, context)
            if stand_in(catalog, each, context):
                continue
            if isinstance(each, Adapter) and each.declared.train:
                context.digest(Path(str(each.source)))
            else:
                context.listing(each.source)
    if model.calibration:
        with about(model.file):
            context.digest(model.calibration)


def locked_model(catalog: Catalog, model: Model, context: Context) -> LockedModel:
    root, weights = (weights_of(catalog, name, context) for name in (model.root, model.name))
    entries = {each.name: adapter_of(catalog, each, context) for each in catalog.adapters_of(model)}
    facts = {name: entry.adapter for name, entry in entries.items()}
    engine, names = engine_for(catalog, model, weights, facts, context)
    for option in unused_options(engine, model.options):
        warn(f"{model.file}: {option} has no effect on the engine {engine}.")
    declared: list[Model | Adapter] = [model, *(catalog.adapters[name] for name in names)]
    for each in declared:
        own = each.behaviour
        if own.system or own.template:
            both = own.over(model.behaviour)
            if both.system and both.template and not both.has_place_for_system:
                context.warn(
                    f"{each.file}: prompt_template has no {{system_prompt}}, so only chats get the "
                    "system prompt."
                )
    with about(model.file):
        rescaling = rescaling_of(weights, root, context)
    target = _Target(model, root, engine, rescaling)
    adapters = {
        name: _lock_versions(catalog, catalog.adapters[name], entries[name], target, context)
        for name in names
    }
    entry = served = variant_of(model, weights, context)
    if ENGINES[engine].loads == "gguf":
        with about(model.file):
            dtype = "auto" if model.quantize else model.options.dtype
            served = convert.model_form(model.origin, entry, dtype, context)
    return LockedModel(
        tag=entry.tag,
        served=context.store.whole(served).tag,
        root=root.tag,
        engine=engine,
        default=model.declared.default,
        options=model.options,
        behaviour=model.behaviour,
        adapters=adapters,
        cache_layout=cache_layout(weights, served, context.store),
        rescaled=bool(rescaling),
    )


def _lock_versions(
    catalog: Catalog, adapter: Adapter, newest: Entry, target: _Target, context: Context
) -> LockedAdapter:
    """The version that is served, with each other one that the store has and the engine takes."""
    history, versions = noted(catalog, adapter, newest, context), {}
    for each in history.versions:
        declared, entry = adapter, newest
        if each.number != history.newest:
            declared = as_it_was(adapter, each)
            if each.number not in history.in_use and not context.store.is_sound(each.tag):
                continue
            with about(adapter.file):
                entry = stored_version(catalog, adapter.name, each.number, context)
            if entry.manifest.root != target.root.manifest.root or not can_serve(
                target.engine, entry.adapter, context
            ):
                if each.number in history.in_use:
                    raise OkazuError(
                        f"{adapter.name}@{each.number} is promoted, but was made for other weights "
                        f"of {target.model.root}, or for another engine. "
                        f"Run `okazu promote {adapter.name}`."
                    )
                continue
        locked = _lock_adapter(declared, entry, target, context)
        share = (
            history.canary.share
            if history.canary and history.canary.number == each.number
            else None
        )
        versions[each.number] = locked.model_copy(update={"number": each.number, "share": share})
    served = versions.pop(history.served)
    return served.model_copy(update={"others": tuple(versions.values()) or None})


def _lock_adapter(
    adapter: Adapter, entry: Entry, target: _Target, context: Context
) -> LockedAdapter:
    with about(adapter.file):
        served = convert.adapter_form(
            adapter.name,
            entry,
            target.root,
            ENGINES[target.engine].loads,
            target.model.options.trust_remote_code,
            context,
            target.rescaling,
        )
        own = own_template(adapter, entry, target.model, target.root)
        if own:
            check_template(own)
    behaviour = None if adapter.behaviour == Behaviour() else adapter.behaviour
    return LockedAdapter(tag=entry.tag, served=served.tag, chat_template=own, behaviour=behaviour)


def _install(engine: EngineName, context: Context) -> Path:
    return ENGINES[engine].install(context.settings, context.hardware)


def _installing(engine: EngineName, context: Context) -> threading.Thread:
    """A daemon thread, so that neither a failed import nor a wrong guess waits for a build."""

    def run() -> None:
        with suppress(OkazuError, OSError):  # If the engine is needed, a second try reports it.
            _install(engine, context)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
