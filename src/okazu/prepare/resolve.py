"""The entry that each declaration or version stands for, made or fetched if it is missing."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from okazu.catalog.project import Adapter, Catalog, Model
from okazu.errors import OkazuError, about
from okazu.prepare.context import Context
from okazu.prepare.importing import import_adapter, import_model
from okazu.prepare.inputs import adapter_inputs, import_inputs, merge_inputs
from okazu.prepare.merging import merge
from okazu.prepare.plan import gone_source, kept_adapter, kept_variant, kept_weights
from okazu.prepare.provenance import recorded_base
from okazu.prepare.training import train
from okazu.prepare.versions import history_of, source_of
from okazu.registry import GGUF_TYPES, QUANTIZER_OF, Loaded
from okazu.store.entries import Entry
from okazu.store.events import Version
from okazu.store.manifest import inputs_of

_Quantize = Callable[[Model, str, Entry, Context], Entry]
_QUANTIZERS: Mapping[str, _Quantize] = Loaded(QUANTIZER_OF, "quantize")


def weights_of(catalog: Catalog, name: str, context: Context) -> Entry:
    """What a model has before any `quantize`: its origin's import or merge."""
    model = catalog.models[catalog.models[name].origin]
    if model.name not in context.weights:
        context.weights[model.name] = _weights(catalog, model, context)
    return context.weights[model.name]


def _weights(catalog: Catalog, model: Model, context: Context) -> Entry:
    base = weights_of(catalog, model.declared.base, context) if model.declared.base else None
    with about(model.file):
        _check_merged_number(model, context)
        kept = kept_weights(catalog, model.name, context)
    # A hollow one takes the long way, on which the store learns how to make it again.
    if kept and (not kept.is_hollow or gone_source(catalog, model, context)):
        return kept
    if base and model.merged:
        adapter = adapter_of(catalog, model.merged, context)
        with about(model.file):
            inputs = merge_inputs(catalog, model.merged, adapter, base)
            return merge(model, base, adapter, inputs, context)
    root = base and weights_of(catalog, model.root, context)
    with about(model.file):
        return import_model(model, context, root)


def _check_merged_number(model: Model, context: Context) -> None:
    """A merge in git may have given the number that a model names to other weights."""
    locked = context.lock.models.get(model.name)
    if model.merged and locked and (entry := context.store.find(locked.root)):
        history, id = context.histories[model.merged.name], entry.manifest.recipe.get("merge", "")
        if id in history.renumbered and history.renumbered[id] == model.merged.version:
            raise OkazuError(
                f"it was merged from what is now {history.label(id)}, because two branches gave "
                "out one number. Name that in merge."
            )


def variant_of(model: Model, weights: Entry, context: Context) -> Entry:
    with about(model.file):
        if kept := kept_variant(model, weights, context):
            return kept
        assert model.quantize
        if weights.model.quantized:
            raise OkazuError(
                f"its source is already quantized ({weights.model.weight_type}), and a second pass "
                "would lose more. Quantize the unquantized model instead."
            )
        if weights.model.pooler and model.quantize not in GGUF_TYPES:
            raise OkazuError(
                f"{model.quantize} is for models that generate. Use a GGUF type, such as q8_0."
            )
        if weights.model.format == "gguf" and model.quantize not in GGUF_TYPES:
            raise OkazuError(
                f"{model.quantize} cannot be made from a GGUF file. Use the transformers model as "
                "the source, or a GGUF type."
            )
        return _QUANTIZERS[model.quantize](model, model.quantize, weights, context)


def adapter_of(catalog: Catalog, adapter: Adapter, context: Context) -> Entry:
    base, root = catalog.models[adapter.root], weights_of(catalog, adapter.root, context)
    history = history_of(adapter.name, context)
    if adapter.version is not None:
        return version_of(catalog, adapter, history.get(adapter.version), context)
    with about(adapter.file):
        if root.model.pooler:
            raise OkazuError(
                f"its base, {base.name}, is a model to {root.model.task} with, and takes no "
                "adapters. Merge it with sentence-transformers, and add the result as a model."
            )
        entry = kept_adapter(catalog, adapter, root, context)
        if how := adapter.declared.train:
            if entry:
                return entry
            wanted = adapter_inputs(adapter, base, root, context), root.manifest.root
            same = (v for v in history.in_order()[::-1] if (inputs_of(v.recipe), v.root) == wanted)
            pulled = (context.pull(v.weights) for v in same if v.id not in history.removed)
            return next(filter(None, pulled), None) or train(adapter, how, base, root, context)
        entry = entry or import_adapter(adapter, base, root, context)
    if adapter.declared.verify.check_base:
        verdict, finding = recorded_base(entry.adapter.trained_on, base, root, context)
        if verdict == "other":
            context.warn(
                f"{adapter.file}: {finding}. The shapes agree, yet its answers may be poor. Set "
                "base to the model it was trained on."
            )
    return entry


def version_of(catalog: Catalog, adapter: Adapter, version: Version, context: Context) -> Entry:
    """If the store lacks it, it comes from a source that has the same files, or from storage."""
    if (entry := context.store.find(version.weights)) and context.store.keeps(entry):
        return entry
    with suppress(OkazuError):  # The source is gone, or holds something else now.
        source = source_of(version, catalog.folder)
        whole = "images" in version.recipe
        if source and import_inputs(source, context, whole) == inputs_of(version.recipe):
            base, root = catalog.models[adapter.root], weights_of(catalog, adapter.root, context)
            return import_adapter(
                replace(adapter, source=source, with_images=whole), base, root, context
            )
    if entry := context.pull(version.weights):
        return entry
    raise OkazuError(
        f"{adapter.name}@{version.number} is not in the store. Run `okazu pull`, or "
        f"`okazu promote {adapter.name}` to serve its newest version."
    )
