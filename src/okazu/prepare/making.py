"""The entry that each declaration stands for, made if it is missing."""

from collections.abc import Callable, Mapping

from okazu.catalog.declarations import CALIBRATED_TYPES, GGUF_TYPES
from okazu.catalog.project import Adapter, Catalog, Model
from okazu.errors import OkazuError, about
from okazu.prepare.importing import import_adapter, import_model
from okazu.prepare.merging import merge
from okazu.prepare.quantizers import bnb, gguf, gptq
from okazu.prepare.templates import own_template
from okazu.prepare.training import train
from okazu.prepare.workspace import Workspace
from okazu.store.entries import Entry

_QUANTIZERS: Mapping[str, Callable[[Model, str, Entry, Workspace], Entry]] = {
    **dict.fromkeys(GGUF_TYPES, gguf.quantize),
    **dict.fromkeys(CALIBRATED_TYPES, gptq.quantize),
    **dict.fromkeys(("bnb-nf4", "bnb-int8"), bnb.quantize),
}


def weights_of(catalog: Catalog, name: str, space: Workspace) -> Entry:
    """What a model has before any `quantize`: its origin's import or merge."""
    model = catalog.models[catalog.models[name].origin]
    base = weights_of(catalog, model.declared.base, space) if model.declared.base else None
    if base and model.merged:
        adapter = adapter_of(catalog, model.merged, space)
        parent = catalog.models[model.merged.root]
        template = own_template(model.merged, adapter, parent, base) or parent.options.chat_template
        with about(model.file):
            return merge(model, base, adapter, template, space)
    with about(model.file):
        return import_model(model, space, base and weights_of(catalog, model.root, space))


def variant_of(model: Model, weights: Entry, space: Workspace) -> Entry:
    if not model.quantize:
        return weights
    with about(model.file):
        if weights.model.quantized:
            raise OkazuError(
                f"its source is already quantized ({weights.model.weight_type}), and a second pass "
                "would lose more. Quantize the unquantized model instead."
            )
        if weights.model.format == "gguf" and model.quantize not in GGUF_TYPES:
            raise OkazuError(
                f"{model.quantize} cannot be made from a GGUF file. Use the transformers model as "
                "the source, or a GGUF type."
            )
        return _QUANTIZERS[model.quantize](model, model.quantize, weights, space)


def adapter_of(catalog: Catalog, adapter: Adapter, space: Workspace) -> Entry:
    base, root = catalog.models[adapter.root], weights_of(catalog, adapter.root, space)
    with about(adapter.file):
        if adapter.declared.train:
            return train(adapter, adapter.declared.train, base, root, space)
        return import_adapter(adapter, base, root, space)
