"""Bring the store and the lock in line with the declarations. Nothing is done twice."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from okazu.catalog.project import Adapter, Catalog, Model
from okazu.catalog.sources import is_gguf
from okazu.engines.llamacpp import offloads_to_gpu
from okazu.engines.table import ENGINES, Weights, choose_engine, unused_options
from okazu.errors import OkazuError, about
from okazu.prepare import gguf_forms
from okazu.prepare.importing import import_adapter, import_model
from okazu.prepare.workspace import Workspace, open_workspace
from okazu.progress import warn
from okazu.settings import EngineName, Settings
from okazu.store.entries import Entry
from okazu.store.lock import Lock, LockedAdapter, LockedModel, update_lock
from okazu.store.manifest import ModelFacts


def prepare(catalog: Catalog, models: Sequence[Model], settings: Settings) -> Lock:
    """Prepare these models with all their adapters, and install their engines."""
    with open_workspace(catalog.folder, settings) as space:
        # Find every source first, so that a typo is reported before any long work starts.
        for model in models:
            needed: list[Model | Adapter] = [
                catalog.models[model.root],
                *catalog.adapters_of(model),
            ]
            for each in needed:
                with about(each.file):
                    space.listing(each.source)
        likely = {_engine(model, None, space) for model in models}
        installed = _in_background(lambda: [_install(engine, space) for engine in likely])
        locked = {model.name: _prepare_model(catalog, model, space) for model in models}
        installed.result()
        for model in models:
            program = _install(locked[model.name].engine, space)
            wants_gpu = model.options.gpu_layers and locked[model.name].engine == "llamacpp"
            if wants_gpu and not offloads_to_gpu(program):
                warn(
                    f"{model.file}: gpu_layers has no effect, because llama-server finds no GPU. "
                    "Its CUDA build needs nvcc; or set OKAZU_LLAMA_SERVER to a build of your own."
                )
        prepared = Lock(models=locked, commits=space.commits)
        update_lock(catalog.folder, space.store, prepared, catalog.lock_keys())
    return prepared


def _prepare_model(catalog: Catalog, model: Model, space: Workspace) -> LockedModel:
    base = catalog.models[model.root]
    with about(base.file):
        root = import_model(base, space)
    engine = _engine(model, root.model, space)
    for option in unused_options(engine, model.options):
        warn(f"{model.file}: {option} has no effect on the engine {engine}.")
    adapters = {
        adapter.name: _prepare_adapter(adapter, model, base, root, engine, space)
        for adapter in catalog.adapters_of(model)
    }
    entry = served = root
    with about(model.file):
        if ENGINES[engine].loads == "gguf":
            served = gguf_forms.model_form(base.name, root, model.options.dtype, space)
        if model.quantize:
            entry = served = gguf_forms.quantized(model.name, served, model.quantize, space)
    return LockedModel(
        tag=entry.tag,
        served=served.tag,
        root=root.tag,
        engine=engine,
        default=model.declared.default,
        options=model.options,
        adapters=adapters,
    )


def _prepare_adapter(
    adapter: Adapter, model: Model, base: Model, root: Entry, engine: EngineName, space: Workspace
) -> LockedAdapter:
    with about(adapter.file):
        entry = served = import_adapter(adapter, base, root, space)
        own, shared = entry.adapter.chat_template, model.options.chat_template
        if own and own.strip() != (shared or root.model.chat_template or "").strip():
            raise OkazuError(
                f"it was saved with another chat template than {model.name} uses, and an engine "
                f"takes only one. Set chat_template in {model.file} to the adapter's, or delete "
                "the template from the adapter's folder."
            )
        if ENGINES[engine].loads == "gguf":
            served = gguf_forms.adapter_form(adapter.name, entry, root, space)
        elif entry.adapter.format == "gguf":
            raise OkazuError(
                f"{engine} cannot load a GGUF adapter. Use the PEFT folder as its source, or the "
                "engine llamacpp."
            )
    return LockedAdapter(tag=entry.tag, served=served.tag)


def _engine(model: Model, facts: ModelFacts | None, space: Workspace) -> EngineName:
    """Before the import there are no facts, and the declaration alone decides."""
    weights: Weights = "unquantized"
    if facts and facts.quantized and facts.format != "gguf":
        weights = "pre-quantized"
    elif model.quantize or is_gguf(model.source) or (facts and facts.format == "gguf"):
        weights = "GGUF"
    with about(model.file):
        return choose_engine(
            weights, space.settings.engine or model.declared.engine, space.hardware
        )


def _install(engine: EngineName, space: Workspace) -> Path:
    return ENGINES[engine].engine.install(space.settings, space.hardware)


def _in_background(work: Callable[[], object]) -> Future[object]:
    """A daemon thread, so that a failed import does not wait for an engine's build to end."""
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
