"""One load of a base model serves many adapters, and none leaves a trace in it for the next."""

import copy
import gc
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel

from .checkpoints import read_json
from .ends import without_head
from .loading import load_model
from .lora_config import changes_base
from .lora_options import known_options
from .lora_tensors import base_name_of, read_tensors
from .text_model import tail

_kept: dict[tuple[str, bool, str], Any] = {}
"""At most one base, which itself never runs and never gets an adapter."""


def adapted(
    weights: str, trusted: bool, dtype: str, adapter: str | None, size: int | None = None
) -> Any:
    """The model as a fresh load would give it, with the adapter if there is one, but for its head.

    `size` is that of the adapter's vocabulary.
    """
    key = weights, trusted, dtype
    if key not in _kept:
        _kept.clear()
    gc.collect()  # The last adapter's modules refer to each other, and hold its weights.
    if not _kept:
        _kept[key] = load_model(*key).eval()
    config = read_json(Path(adapter, "adapter_config.json")) if adapter else {}
    is_resized = size not in (None, known := len(_kept[key].get_input_embeddings().weight))
    if is_resized or changes_base(config) or _is_offloaded(_kept[key]):
        model = _kept.pop(key)  # A copy would take twice the memory.
    else:
        saved = read_tensors(Path(adapter)).keys() if adapter else ()
        model = _twin(_kept[key], {tail(base_name_of(name)) for name in saved})
    if is_resized:
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[known:] = 0
    if not adapter:
        return model
    options = LoraConfig(**known_options(without_head(config, {})[0] | {"inference_mode": True}))
    return PeftModel.from_pretrained(model, adapter, config=options).eval()


def _is_offloaded(model: Any) -> bool:
    """PEFT moves such a model's weights between the devices for each adapter."""
    return any(weight.is_meta for weight in model.parameters())


def _twin(model: Any, overwritten: set[str]) -> Any:
    """Another tree over the same layers, with copies only of those that would be changed."""
    tensors = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    own = {id(each) for name, each in tensors if tail(name) in overwritten or _is_repacked(each)}
    layers = [
        layer
        for layer in model.modules()
        if not list(layer.children())
        and own.isdisjoint(map(id, (*layer.parameters(), *layer.buffers())))
    ]
    shared = [*layers, *(each for _, each in tensors if id(each) not in own)]
    return copy.deepcopy(model, {id(each): each for each in shared})


def _is_repacked(tensor: Any) -> bool:
    """On a CPU, NF4's first use repacks it, and loading an adapter then turns it to noise."""
    return hasattr(tensor, "quant_state") and bool(tensor.is_cpu)
