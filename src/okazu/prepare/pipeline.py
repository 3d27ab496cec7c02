"""Bring the store and the lock in line with the declarations. Nothing is done twice."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from okazu.catalog.project import Adapter, Catalog, Model
from okazu.engines.table import ENGINES, check_answers, unused_options
from okazu.errors import OkazuError, about
from okazu.prepare import convert
from okazu.prepare.cache_layout import cache_layout
from okazu.prepare.context import Context, open_context
from okazu.prepare.data import data_digest
from okazu.prepare.encoders import encoder_of
from okazu.prepare.engine_choice import engine_for, likely_engine
from okazu.prepare.plan import gone_source
from okazu.prepare.recording import record
from okazu.prepare.releases import release_of
from okazu.prepare.rescaling import rescaling_of
from okazu.prepare.resolve import adapter_of, variant_of, version_of, weights_of
from okazu.prepare.versions import history_of, note_version
from okazu.prepare.vocabulary import tokenizer_of
from okazu.settings import EngineName, Settings
from okazu.store.histories import deciding
from okazu.store.lock import Lock, LockedModel


def prepare(
    catalog: Catalog, models: Sequence[Model], settings: Settings, *, mending: bool = False
) -> Lock:
    """With `mending`, an entry whose files were altered is made again."""
    with open_context(catalog.folder, settings) as context:
        context.store.mends = mending
        return prepare_with(catalog, models, context)


def prepare_with(
    catalog: Catalog,
    models: Sequence[Model],
    context: Context,
    declare: Callable[[], None] = lambda: None,
) -> Lock:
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
            context.warn(f"{model.file}: {warning}")
    return recorded(catalog, locked, context, declare).select(list(locked))


def recorded(
    catalog: Catalog,
    locked: Mapping[str, LockedModel],
    context: Context,
    declare: Callable[[], None] = lambda: None,
    **changes: object,
) -> Lock:
    """Write the project's files in one step, a declaration first, and return the whole lock."""
    with deciding(context.store):
        is_pruned = not all(context.store.has(r.tag) for m in locked.values() for r in m.refs())
        if context.histories.refresh() or is_pruned:  # Another command came first.
            context.weights.clear()
            locked = {name: locked_model(catalog, catalog.models[name], context) for name in locked}
        declare()
        return record(catalog, locked, context, **changes)


def _find_sources(catalog: Catalog, model: Model, context: Context) -> None:
    """So that a typo is reported before any long work starts."""
    owners = [catalog.models[model.root], catalog.models[model.origin]]
    needed: list[Model | Adapter] = [*owners, *catalog.adapters_of(model)]
    for each in needed + [owner.merged for owner in owners if owner.merged]:
        with about(each.file):
            if gone_source(catalog, each, context) and context.store.versions(each.name):
                continue  # The store may have what came from there.
            if isinstance(each, Adapter) and each.declared.train:
                data_digest(each.data, context)
            else:
                context.listing(each.source)
    if model.calibration:
        with about(model.file):
            context.digest(model.calibration)


def locked_model(
    catalog: Catalog, model: Model, context: Context, *, with_adapters: bool = True
) -> LockedModel:
    root, weights = (weights_of(catalog, name, context) for name in (model.root, model.name))
    adapters = catalog.adapters_of(model) if with_adapters else []
    for adapter in adapters:  # What is promoted must be at hand before any training starts.
        history = history_of(adapter.name, context)
        for id in history.traffic.shares if history.promotions else ():
            version_of(catalog, adapter, history.versions[id], context)
    entries = {adapter.name: adapter_of(catalog, adapter, context) for adapter in adapters}
    engine, names = engine_for(catalog, model, weights, entries, context)
    for option in unused_options(engine, model.options):
        context.warn(f"{model.file}: {option} has no effect on the engine {engine}.")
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
    entry = served = variant_of(model, weights, context)
    with about(model.file):
        check_answers(model.behaviour, None, engine)
        rescaled = bool(rescaling_of(weights, root, context))
        if ENGINES[engine].loads == "gguf":
            dtype = "auto" if model.quantize else model.options.dtype
            served = convert.model_form(model.origin, entry, dtype, context)
        served = context.store.whole(served)
        trusted = catalog.models[model.root].options.trust_remote_code
        tokenizer, encoder = tokenizer_of(root, trusted, context), None
        if model.options.images and root.model.architecture in ENGINES[engine].text_alone:
            context.warn(
                f"{model.file}: on {engine}, this family is served for text alone. For images, set "
                "`engine: llamacpp`."
            )
        elif model.options.images and "images" not in ENGINES[engine].unused_options:
            encoder = encoder_of(root, served.model, trusted, context).ref
    locked = LockedModel(
        weights=entry.ref,
        served=served.ref,
        root=root.ref,
        tokenizer=tokenizer.ref,
        encoder=encoder,
        engine=engine,
        default=model.declared.default,
        options=model.options,
        behaviour=model.behaviour,
        adapters={},
        cache_layout=cache_layout(weights, served, context.store),
        rescaled=rescaled,
    )
    for adapter in adapters:
        note_version(adapter, entries[adapter.name], context)
    return locked.with_adapters(
        {
            name: release_of(catalog, catalog.adapters[name], model, locked, context)
            for name in names
        }
    )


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
