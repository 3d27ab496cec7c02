"""The entry that each declaration stands for, made if it is missing."""

from collections.abc import Callable, Mapping

from okazu.catalog.project import Adapter, Catalog, Model
from okazu.errors import OkazuError, about
from okazu.prepare.context import Context
from okazu.prepare.importing import import_adapter, import_model
from okazu.prepare.merging import merge
from okazu.prepare.stand_ins import stand_in
from okazu.prepare.templates import own_template
from okazu.prepare.training import train
from okazu.prepare.versions import stored_version
from okazu.registry import GGUF_TYPES, QUANTIZER_OF, Loaded
from okazu.store.entries import Entry

_Quantize = Callable[[Model, str, Entry, Context], Entry]
_QUANTIZERS: Mapping[str, _Quantize] = Loaded(QUANTIZER_OF, "quantize")


def weights_of(catalog: Catalog, name: str, context: Context) -> Entry:
    """What a model has before any `quantize`: its origin's import or merge."""
    model = catalog.models[catalog.models[name].origin]
    base = weights_of(catalog, model.declared.base, context) if model.declared.base else None
    if base and model.merged:
        adapter = adapter_of(catalog, model.merged, context)
        parent = catalog.models[model.merged.root]
        template = own_template(model.merged, adapter, parent, base) or parent.options.chat_template
        with about(model.file):
            return merge(model, base, adapter, template, context)
    with about(model.file):
        return stand_in(catalog, model, context) or import_model(
            model, context, base and weights_of(catalog, model.root, context)
        )


def variant_of(model: Model, weights: Entry, context: Context) -> Entry:
    if not model.quantize:
        return weights
    with about(model.file):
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
    is_merged = adapter.name not in catalog.adapters or bool(catalog.merges_of(adapter.name))
    with about(adapter.file):
        if root.model.pooler:
            raise OkazuError(
                f"its base, {base.name}, is a model to {root.model.task} with, and takes no "
                "adapters. Merge it with sentence-transformers, and add the result as a model."
            )
        if adapter.version is not None:
            return stored_version(catalog, adapter.name, adapter.version, context)
        entry = stand_in(catalog, adapter, context)
        if entry and entry.manifest.root == root.manifest.root:
            return entry
        if adapter.declared.train:
            return train(adapter, adapter.declared.train, base, root, context, is_merged=is_merged)
        return import_adapter(adapter, base, root, context, is_merged=is_merged)
