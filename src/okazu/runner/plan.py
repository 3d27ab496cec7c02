"""What a lock comes to on this machine: each model's engine and hardware, and each name's route.

It starts nothing, and refuses what could not start.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

from okazu.catalog.behaviour import Behaviour
from okazu.engines.contract import Launch, ServedAdapter, ServedEncoder, ServedModel
from okazu.engines.table import ENGINES, cannot_run, check_answers
from okazu.engines.vocabulary import Vocabulary
from okazu.errors import OkazuError, about
from okazu.host.hardware import Hardware
from okazu.host.placement import Demand, place
from okazu.runner.filters import Filters
from okazu.runner.routing import Route, Routes
from okazu.settings import EngineName, Settings
from okazu.store.entries import Entry, Store
from okazu.store.lock import LockedModel
from okazu.store.manifest import ENCODER_FACTS, EncoderFacts, Ref
from okazu.store.release import Release
from okazu.store.tensors import adapted_modules, size_beside_text


@dataclass(frozen=True)
class ModelPlan:
    model: ServedModel
    engine: EngineName
    hardware: Hardware
    """Its own GPUs, and its share of the host."""
    launch: Launch
    """With its largest adapters. What fits with those fits with any."""


def plan_models(
    locked: Mapping[str, LockedModel], store: Store, settings: Settings, hardware: Hardware
) -> dict[str, ModelPlan]:
    for name, model in locked.items():
        if cause := ENGINES[model.engine].obstacle(settings, hardware, model.options, 0):
            raise OkazuError(f"{name}: {cannot_run(model.engine, cause)}")
    return placed(served_models(locked, store, settings), settings, hardware)


def served_models(
    locked: Mapping[str, LockedModel], store: Store, settings: Settings
) -> list[tuple[EngineName, ServedModel]]:
    return [
        (each.engine, _with_room(served_model(name, each, store), each, settings))
        for name, each in locked.items()
    ]


def placed(
    models: Sequence[tuple[EngineName, ServedModel]], settings: Settings, hardware: Hardware
) -> dict[str, ModelPlan]:
    """On hardware that need not be this machine's."""
    demands, loaded = {}, {}
    for name, model in models:
        engine, largest = ENGINES[name], sorted(model.adapters, key=lambda each: -each.size)
        loaded[model.name] = loaded_with(model, largest, settings)
        count = engine.gpu_count(model.options)
        gpus = engine.usable_gpus(settings, hardware) if count != 0 else ()
        with about(model.name):
            demands[model.name] = Demand(engine.wanted_memory(loaded[model.name]), gpus, count)
    plans, total, parts = {}, sum(demand.size for demand in demands.values()), place(demands)
    for name, model in models:
        own = replace(hardware, gpus=parts[model.name], share=demands[model.name].size / total)
        with about(model.name):
            launch = ENGINES[name].launch(loaded[model.name], own, Path("engine.sock"))
        plans[model.name] = ModelPlan(model, name, own, launch)
    return plans


def loaded_with(
    model: ServedModel, adapters: Iterable[ServedAdapter], settings: Settings
) -> ServedModel:
    """The model with the first of these adapters, as many as one engine keeps loaded."""
    return replace(model, adapters=tuple(islice(dict.fromkeys(adapters), settings.max_resident)))


def plan_routes(
    locked: Mapping[str, LockedModel],
    plans: Mapping[str, ModelPlan],
    store: Store,
    settings: Settings,
) -> Routes:
    routes = Routes()
    for name, plan in plans.items():
        model = locked[name]
        behaviour = _behaviour(name, Behaviour(), model, settings)
        routes.put(
            Route(name, model.served.tag, behaviour, None, model.evidence, plan.model.facts.task)
        )
        for key, release in model.adapters.items():
            routes.put(*release_routes(name, model, key, release, store.find, settings))
    return routes


def release_routes(
    name: str,
    model: LockedModel,
    key: str,
    release: Release,
    find: Callable[[Ref], Entry | None],
    settings: Settings,
) -> list[Route]:
    """For each version of the adapter `key` whose weights are at hand, the stable one first."""
    routes = []
    for version in release.versions:
        if entry := find(version.served):
            behaviour = _behaviour(key, version.behaviour or Behaviour(), model, settings)
            adapter = served_adapter(key, entry, version.chat_template)
            with about(key):
                check_answers(behaviour, adapter.classifier, model.engine)
            share = release.share if version is release.canary else None
            route = Route(name, entry.tag, behaviour, adapter, version.evidence)
            routes.append(replace(route, id=version.id, number=version.number, share=share))
        elif version in release.traffic:
            raise OkazuError(f"{version.served.tag} has left the store. Run `okazu prepare`.")
    return routes


def served_adapter(name: str, entry: Entry, chat_template: str | None) -> ServedAdapter:
    facts = entry.adapter
    is_for_vllm = facts.format == "peft" and "plain" in entry.manifest.recipe
    return ServedAdapter(
        *(name, entry.version, entry.weights, facts.rank, chat_template, entry.size),
        is_plain=not facts.beyond_plain and not facts.ends,
        end_token=facts.end_token,
        modules=adapted_modules(entry.path) if is_for_vllm else frozenset(),
        classifier=facts.classifier,
        ends=facts.ends,
        images=facts.images,
    )


def served_model(name: str, locked: LockedModel, store: Store) -> ServedModel:
    adapters = tuple(
        served_adapter(key, store.get(release.stable.served.tag), release.stable.chat_template)
        for key, release in locked.adapters.items()
    )
    versions = (
        served_adapter(key, entry, version.chat_template)
        for key, release in locked.adapters.items()
        for version in release.versions
        if version is not release.stable and (entry := store.find(version.served))
    )
    entry = store.get(locked.served.tag)
    weights = entry.weights, entry.size, entry.model
    read = partial(Vocabulary.of_weights, entry.weights)
    if locked.tokenizer:
        read = partial(Vocabulary.of_entry, store.get(locked.tokenizer.tag).path)
    has_config = "config.json" in entry.manifest.files
    config = json.loads((entry.path / "config.json").read_bytes()) if has_config else {}
    has_unused = "vision_config" in config and not locked.encoder
    return ServedModel(
        *(name, *weights, locked.options, adapters, 0, locked.cache_layout, cache(read)),
        later=one_of_each_shape([*adapters, *versions]),
        config=config.get("text_config") or config,
        unused_size=size_beside_text(entry.path) if has_unused else 0,
        encoder=_served_encoder(store.get(locked.encoder.tag)) if locked.encoder else None,
    )


def _served_encoder(entry: Entry) -> ServedEncoder:
    facts = EncoderFacts.model_validate_json((entry.path / ENCODER_FACTS).read_bytes())
    return ServedEncoder(facts.tiling, entry.weights, entry.size, facts.lora_width)


def one_of_each_shape(adapters: Iterable[ServedAdapter]) -> tuple[ServedAdapter, ...]:
    shapes = {(a.rank, a.modules, a.ends and a.ends.vocab_size): a for a in adapters}
    return tuple(shapes.values())


def _with_room(model: ServedModel, locked: LockedModel, settings: Settings) -> ServedModel:
    count = len(locked.versions())
    changing = (
        settings.admin_key
        or settings.storage
        or count > min(len(model.adapters), settings.max_resident)
    )
    return replace(model, room=settings.max_resident if changing else 0)


def _behaviour(name: str, own: Behaviour, model: LockedModel, settings: Settings) -> Behaviour:
    given = {"max_tokens": settings.max_new_tokens, "temperature": settings.temperature}
    with about(name):
        declared = own.over(model.behaviour)
        Filters(declared)  # It loads the user's functions.
        return Behaviour.model_validate({"generation": given}).over(declared)
