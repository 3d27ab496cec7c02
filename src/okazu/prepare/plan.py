"""Which declarations the store still has the weights of. It makes nothing, and asks no Hub.

Weights are kept while the user's own inputs are the same, whichever tool made them.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from okazu.catalog.project import Adapter, Catalog, Model
from okazu.catalog.sources import HubSource
from okazu.errors import OkazuError
from okazu.prepare.context import Context
from okazu.prepare.data import gone_image
from okazu.prepare.inputs import adapter_inputs, merge_inputs, model_inputs, variant_inputs
from okazu.prepare.versions import history_of, is_noted, spelt_source
from okazu.store import migrations
from okazu.store.entries import Entry
from okazu.store.manifest import Recipe, Ref, inputs_of


def plan(catalog: Catalog, models: Sequence[Model], context: Context) -> list[Model | Adapter]:
    """These models and their adapters, as far as they have changed since they were prepared."""
    every: dict[str, Model | Adapter] = {model.name: model for model in models}
    every |= {adapter.name: adapter for model in models for adapter in catalog.adapters_of(model)}
    roots = {m.root: _or_none(kept_weights, catalog, m.root, context) for m in models}

    def is_current(declared: Model | Adapter) -> bool:
        if isinstance(declared, Adapter):
            root = roots[declared.root]
            entry = root and _or_none(kept_adapter, catalog, declared, root, context)
            return bool(entry and is_noted(declared, entry, context))
        weights = _or_none(kept_weights, catalog, declared.name, context)
        entry = weights and _or_none(kept_variant, declared, weights, context)
        now = entry and (entry.tag, declared.options, declared.behaviour)
        was = context.lock.models.get(declared.name)
        return bool(was and now == (was.weights.tag, was.options, was.behaviour))

    return [declared for declared in every.values() if not is_current(declared)]


def _or_none(find: Callable[..., Entry | None], *arguments: object) -> Entry | None:
    with suppress(OkazuError):  # A file cannot be read, which `prepare` will say.
        return find(*arguments)
    return None


def kept_weights(catalog: Catalog, name: str, context: Context) -> Entry | None:
    """What a model has before any `quantize`: its origin's import or merge."""
    model = catalog.models[catalog.models[name].origin]
    parent = model.merged.root if model.merged else model.root
    base = kept_weights(catalog, parent, context) if model.declared.base else None
    refs = [ref for ref in context.lock.refs() if ref.tag.startswith(f"{model.name}:")]
    if model.declared.base and not base:
        return None

    def fits(entry: Entry) -> bool:
        manifest = entry.manifest
        is_same = manifest.model and entry.parent_version == (base and base.version)
        return bool(is_same) and not migrations.is_misread(manifest.model_dump())

    if base and model.merged:
        adapter = kept_adapter(catalog, model.merged, base, context)
        inputs = merge_inputs(catalog, model.merged, adapter, base) if adapter else None
    elif path := gone_source(catalog, model, context):
        spelt = context.lock.sources.get(model.name)
        for entry in filter(fits, filter(None, map(context.store.find, refs))):
            # In a clone, the same relative path starts elsewhere.
            if (source := _local_source(entry)) and (
                spelt == model.declared.source if spelt else source.name == path.name
            ):
                return _standing_in(model, path, entry, context)
        return None
    else:
        inputs = model_inputs(model, context) if _is_pinned(model, context) else None
    return _kept(model.name, refs, inputs, fits, context)


def kept_variant(model: Model, weights: Entry, context: Context) -> Entry | None:
    def fits(entry: Entry) -> bool:
        form = context.store.find(Ref(tag=entry.manifest.parent)) if entry.manifest.parent else None
        return weights.version in (entry.parent_version, form and form.parent_version)

    if not model.quantize:
        return weights
    refs = [locked.weights] if (locked := context.lock.models.get(model.name)) else []
    return _kept(model.name, refs, variant_inputs(model, context), fits, context)


def kept_adapter(catalog: Catalog, adapter: Adapter, root: Entry, context: Context) -> Entry | None:
    history = history_of(adapter.name, context)
    if adapter.version is not None:
        return context.store.find(history.get(adapter.version).weights)
    # One that is merged keeps its entry, on which the merge's own version depends.
    is_kept_anyway = adapter.declared.train or adapter.name not in catalog.adapters

    def fits(entry: Entry) -> bool:
        if not entry.manifest.adapter or entry.manifest.root != root.manifest.root:
            return False
        is_misread = migrations.is_misread(entry.manifest.model_dump())
        return bool(not is_misread or is_kept_anyway or catalog.merges_of(adapter.name))

    versions = sorted(history.versions.values(), key=lambda v: (v.id != history.newest, -v.number))
    if path := gone_source(catalog, adapter, context):
        entry = context.store.find(versions[0].weights) if versions else None
        source = _local_source(entry) if entry and fits(entry) else None
        if entry and source and (source == path or versions[0].source == spelt_source(adapter)):
            return _standing_in(adapter, path, entry, context)
        return None
    base = catalog.models[adapter.root]
    inputs = adapter_inputs(adapter, base, root, context) if _is_pinned(adapter, context) else None
    return _kept(adapter.name, [version.weights for version in versions], inputs, fits, context)


def gone_source(catalog: Catalog, declared: Model | Adapter, context: Context) -> Path | None:
    """The path that it names, if nothing is there, as in a clone or after a clean-up."""
    if isinstance(declared, Adapter) and declared.data:
        gone = next((file for file in declared.data if not file.exists()), None)
        return gone or gone_image(declared, context)
    spelt = declared.declared.source
    if not spelt or (isinstance(declared.source, HubSource) and _is_pinned(declared, context)):
        return None
    return None if (path := catalog.path(declared.file, spelt)).exists() else path


def _is_pinned(declared: Model | Adapter, context: Context) -> bool:
    return not isinstance(declared.source, HubSource) or declared.source.ref in context.commits


def _local_source(entry: Entry) -> Path | None:
    return Path(origin.source) if (origin := entry.manifest.origin) and not origin.commit else None


def _standing_in(declared: Model | Adapter, path: Path, entry: Entry, context: Context) -> Entry:
    context.warn(
        f"{declared.file}: {path} does not exist, so {entry.tag} is used as the store has it. "
        "Bring that back before you change the declaration."
    )
    return context.store.checked(entry.tag)


def _kept(
    name: str,
    preferred: Iterable[Ref],
    inputs: Recipe | None,
    fits: Callable[[Entry], bool],
    context: Context,
) -> Entry | None:
    store = context.store
    others = chain.from_iterable(map(store.versions, [name]))  # They are read only if need be.
    for entry in chain(filter(None, map(store.find, preferred)), others):
        if inputs_of(entry.manifest.recipe) == inputs and fits(entry):
            return entry if store.keeps(entry) else None
    return None
