"""What keeps each engine from running a model on this machine, found before any large download."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from okazu.catalog.project import Model
from okazu.catalog.sources import is_gguf
from okazu.engines.sizing import size_on_gpu
from okazu.engines.table import ENGINES, Obstacles, find_obstacles
from okazu.prepare.context import Context
from okazu.prepare.sources.listing import model_files
from okazu.store.entries import WEIGHT_SUFFIXES, Entry
from okazu.store.tensors import adapted_modules

_MOST_SHRINKING = 4
"""No quantizer makes 16-bit weights smaller than a quarter."""


def obstacles_for(model: Model, weights: Entry | None, context: Context) -> Obstacles:
    """`weights` is what the model has before any `quantize`, once that is in the store."""
    if context.elsewhere:
        return {}
    matters = context.target.gpus and not is_gguf(model.source)
    size = _loaded_size(model, weights, context) if matters else 0
    return find_obstacles(context.settings, context.target, model.options, size)


def model_obstacles(
    model: Model, weights: Entry, adapters: Sequence[Entry], context: Context
) -> Obstacles:
    """Those that only the imported weights and adapters show."""
    if not context.target.gpus:
        return {}
    facts = weights.model
    facts = facts.model_copy(update={"weight_type": model.quantize or facts.weight_type})
    modules = {name for adapter in adapters for name in adapted_modules(adapter.path)}
    found = {}
    for name, engine in ENGINES.items():
        # Placement chooses among them later.
        gpus = engine.usable_gpus(context.settings, context.target)
        best = sorted(gpus, key=lambda gpu: -gpu.free)[: engine.gpu_count(model.options)]
        if cause := engine.model_obstacle(facts, model.options, best, modules):
            found[name] = cause
    return found


def _loaded_size(model: Model, weights: Entry | None, context: Context) -> int:
    if not weights:  # So that a later start needs no network
        stored = context.store.versions(model.origin)
        origins = ((each, each.manifest.origin) for each in stored)
        weights = next((e for e, at in origins if at and at.source == str(model.source)), None)
    size, kind = (weights.size, weights.model.weight_type) if weights else _listed(model, context)
    return size_on_gpu(size, kind, model.options.dtype) // (
        _MOST_SHRINKING if model.quantize else 1
    )


def _listed(model: Model, context: Context) -> tuple[int, str]:
    """The size and type of the weights at their source. It fetches config.json alone."""
    listing = context.listing(model.source)
    names = model_files(listing.names, with_code=False)
    size = sum(listing.size(name) for name in names if name.endswith(WEIGHT_SUFFIXES))
    if "config.json" in names:
        with tempfile.TemporaryDirectory() as folder, suppress(ValueError, AttributeError):
            listing.place(["config.json"], Path(folder))
            config = json.loads(Path(folder, "config.json").read_bytes())
            if not config.get("quantization_config"):
                return size, config.get("dtype") or config.get("torch_dtype") or "float32"
    return size, "quantized"
