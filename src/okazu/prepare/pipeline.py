"""Bring the store and the lock in line with the declarations. Nothing is done twice."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from okazu.catalog.behaviour import Behaviour
from okazu.catalog.project import Adapter, Catalog, Model
from okazu.engines.table import ENGINES, unused_options
from okazu.engines.templates import check_template
from okazu.errors import OkazuError, about
from okazu.prepare import convert
from okazu.prepare.cache_layout import cache_layout
from okazu.prepare.context import Context, open_context
from okazu.prepare.engine_choice import engine_for, likely_engine
from okazu.prepare.resolve import adapter_of, variant_of, weights_of
from okazu.prepare.templates import own_template
from okazu.progress import warn
from okazu.settings import EngineName, Settings
from okazu.store.entries import Entry
from okazu.store.lock import Lock, LockedAdapter, LockedModel, update_lock


def prepare(catalog: Catalog, models: Sequence[Model], settings: Settings) -> Lock:
    with open_context(catalog.folder, settings) as context:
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
    update_lock(catalog.folder, context.store, prepared, catalog.lock_keys())
    return prepared


def _find_sources(catalog: Catalog, model: Model, context: Context) -> None:
    """So that a typo is reported before any long work starts."""
    owners = [catalog.models[model.root], catalog.models[model.origin]]
    needed: list[Model | Adapter] = [*owners, *catalog.adapters_of(model)]
    for each in needed + [owner.merged for owner in owners if owner.merged]:
        with about(each.file):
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
    adapters = {
        name: _lock_adapter(catalog.adapters[name], entries[name], model, root, engine, context)
        for name in names
    }
    entry = served = variant_of(model, weights, context)
    if ENGINES[engine].loads == "gguf":
        with about(model.file):
            dtype = "auto" if model.quantize else model.options.dtype
            served = convert.model_form(model.origin, entry, dtype, context)
    return LockedModel(
        tag=entry.tag,
        served=served.tag,
        root=root.tag,
        engine=engine,
        default=model.declared.default,
        options=model.options,
        behaviour=model.behaviour,
        adapters=adapters,
        cache_layout=cache_layout(weights, served, context.store),
    )


def _lock_adapter(
    adapter: Adapter, entry: Entry, model: Model, root: Entry, engine: EngineName, context: Context
) -> LockedAdapter:
    with about(adapter.file):
        served = convert.adapter_form(
            adapter.name,
            entry,
            root,
            ENGINES[engine].loads,
            model.options.trust_remote_code,
            context,
        )
        own = own_template(adapter, entry, model, root)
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
