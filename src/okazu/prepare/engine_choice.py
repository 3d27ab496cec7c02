"""The engine for a model, and which of its base's adapters that engine serves."""

import shlex
from collections.abc import Mapping

from okazu.catalog.project import Adapter, Catalog, Model
from okazu.catalog.sources import is_gguf
from okazu.engines.engine import Need
from okazu.engines.table import (
    ENGINES,
    Obstacles,
    able_engines,
    choose_engine,
    fallback_reason,
    quantized_need,
)
from okazu.engines.vllm import WITHOUT_LORA
from okazu.engines.vllm.places import takes_ends
from okazu.errors import OkazuError, about
from okazu.prepare.context import Context
from okazu.prepare.convert import Unconvertible, model_form
from okazu.prepare.preflight import model_obstacles, obstacles_for
from okazu.prepare.rescaling import rescaling_of
from okazu.prepare.resolve import adapter_of, version_of, weights_of
from okazu.prepare.versions import history_of
from okazu.registry import GGUF_TYPES
from okazu.settings import EngineName
from okazu.store.entries import Entry
from okazu.store.manifest import AdapterFacts, ModelFacts


def likely_engine(model: Model, context: Context) -> EngineName:
    """By the declaration alone, so that its install can start. It refuses what it already can."""
    named = context.settings.engine or model.declared.engine
    with about(model.file):
        needs, obstacles = [_weights_need(model, None)], obstacles_for(model, None, context)
        if named and named not in obstacles and not model.quantize and not is_gguf(model.source):
            return named  # Its source may yet turn out to be of a kind that this engine runs.
        return _chosen(model, needs, obstacles, context)


def _chosen(model: Model, needs: list[Need], obstacles: Obstacles, context: Context) -> EngineName:
    named = context.settings.engine or model.declared.engine
    engine = choose_engine(needs, named, context.target, obstacles)
    if not named and (reason := fallback_reason(needs, engine, context.target, obstacles)):
        context.warn(f"{model.file}: {reason}", topic=f"{model.name} on {engine}")
    return engine


def engine_for(
    catalog: Catalog,
    model: Model,
    weights: Entry,
    entries: Mapping[str, Entry],
    context: Context,
) -> tuple[EngineName, list[str]]:
    named, hardware = context.settings.engine or model.declared.engine, context.target
    facts, adapters = weights.model, {name: entry.adapter for name, entry in entries.items()}
    needs = [_weights_need(model, facts)]
    if facts.encoder_decoder:
        needs.append("an encoder-decoder model")
    if facts.pooler:
        needs.append("an embedding or reranking model")
    if adapters and facts.architecture in WITHOUT_LORA:
        needs.append("adapters on an architecture that vLLM cannot adapt")
    if adapters and facts.experts:
        needs.append("adapters on a mixture of experts")
    with about(model.file):
        found = obstacles_for(model, weights, context)
        obstacles = {**model_obstacles(model, weights, [*entries.values()], context), **found}
        engine = _chosen(model, needs, obstacles, context)
        try:
            if ENGINES[engine].loads == "gguf" and facts.format != "gguf":
                model_form(model.origin, weights, model.options.dtype, context)
        except Unconvertible as error:
            needs.append("a model that llama.cpp cannot convert")
            with about(error):
                engine = choose_engine(needs, named, hardware, obstacles)
            context.warn(f"{model.file}: {error}, so it runs on {engine}.")
    unmerged = [name for name in adapters if not catalog.merges_of(name)]
    for name in (name for name in unmerged if adapters[name].merge_only):
        raise OkazuError(
            f"{catalog.adapters[name].file}: {adapters[name].merge_only}, so it cannot share "
            f"{model.root} with other adapters. {_merge_offer(catalog.adapters[name])}"
        )

    in_use = {
        name: [each.adapter for each in _in_use(catalog, catalog.adapters[name], context)]
        if history_of(name, context).promotions
        else [adapters[name]]
        for name in adapters
    }

    def unserved(name: str) -> list[AdapterFacts]:
        return [each for each in in_use[name] if not can_serve(engine, each, facts, context)]

    def other_engine(own: AdapterFacts) -> EngineName | None:
        need, _ = _adapter_need(own, facts)
        able = able_engines([*needs, need], hardware, obstacles) if need else []
        return next(iter(able), None)

    disturbs_none = not model.behaviour.answer_schema and all(
        unserved(name) == in_use[name] for name in adapters
    )
    for name, own in [(each, own) for each in unmerged for own in unserved(each)]:
        other, adapter = other_engine(own), catalog.adapters[name]
        if other and _may_move(model, other, name, disturbs_none, context):
            fix = _merge_offer(adapter) if own.beyond_plain else ""
            cause = _adapter_need(own, facts)[1]
            said = f"{adapter.file}: {cause}, which {engine} cannot follow."
            if named:
                raise OkazuError(f"{said} Use the engine {other}. {fix}".strip())
            engine = other
            context.warn(f"{said} So {model.name} runs on {engine}, which is slower. {fix}")
            break
    served = []
    for name, each in adapters.items():
        adapter = catalog.adapters[name]
        if lacking := unserved(name):
            _leave_out(
                catalog, model, adapter, lacking[0], facts, other_engine(lacking[0]), context
            )
        elif unfit := _unscalable(catalog, adapter, weights, context):
            context.warn(
                f"{adapter.file}: {unfit}, so it is not served on {model.name}. Use a variant "
                "that okazu quantizes."
            )
        else:
            served.append(name)
            if not can_serve(engine, each, facts, context):
                _leave_out(
                    catalog,
                    model,
                    adapter,
                    each,
                    facts,
                    other_engine(each),
                    context,
                    "its newest version",
                )
    return engine, served


def _may_move(model: Model, to: EngineName, adapter: str, is_alone: bool, context: Context) -> bool:
    """No adapter changes how another is served, so a model also stays where one has moved it."""
    locked = context.lock.models.get(model.name)
    is_there = locked and locked.engine == to and adapter in locked.adapters
    return is_alone or bool(is_there and not (context.settings.engine or model.declared.engine))


def _leave_out(
    catalog: Catalog,
    model: Model,
    adapter: Adapter,
    own: AdapterFacts,
    facts: ModelFacts,
    other: EngineName | None,
    context: Context,
    what: str = "it",
) -> None:
    """`other` is the engine that could serve it on these weights."""
    cause = (
        own.merge_only or _adapter_need(own, facts)[1] or "one of its versions needs another engine"
    )
    said = f"{adapter.file}: {cause}, so {what} is not served on {model.name}."
    lineage = (each for each in catalog.models.values() if each.root == model.root)
    engines = {each.name: each.declared.engine for each in lineage if each is not model}
    hosts = [
        name
        for name, engine in engines.items()
        if engine and can_serve(engine, own, facts, context)
    ]
    fix = _merge_offer(adapter) if own.format == "peft" else "Declare its PEFT folder."
    fix = "" if own.classifier and own.classifier.is_head else fix
    if merges := ", ".join(merge.name for merge in catalog.merges_of(adapter.name)):
        context.warn(f"{said} It is merged into {merges}.")
    elif hosts:
        context.warn(f"{said} {hosts[0]} serves it: `okazu serve {model.name} {hosts[0]}`.")
    elif other:
        said += (
            f" To give it a process of its own, write `base: {model.name}` and `engine: {other}` "
            f"in models/{model.name}-{other}.yaml, and serve both. {fix}"
        )
        if adapter.name == context.adding:
            raise OkazuError(said.strip())
        context.warn(said)
    else:
        context.warn(f"{said} {fix}")


def _in_use(catalog: Catalog, adapter: Adapter, context: Context) -> list[Entry]:
    """The versions that get its requests."""
    history = history_of(adapter.name, context)
    promoted = [history.versions[id] for id in history.traffic.shares] if history.promotions else []
    entries = [version_of(catalog, adapter, version, context) for version in promoted]
    return entries or [adapter_of(catalog, adapter, context)]


def _unscalable(catalog: Catalog, adapter: Adapter, weights: Entry, context: Context) -> str | None:
    """Why a version that gets the adapter's requests does not fit these weights' scales."""
    root = weights_of(catalog, adapter.root, context)
    if not (rescaling := rescaling_of(weights, root, context)):
        return None
    causes = (
        rescaling.obstacle(entry, context)
        for entry in _in_use(catalog, adapter, context)
        if entry.adapter.format == "peft"
    )
    return next(filter(None, causes), None)


def can_serve(
    engine: EngineName, adapter: AdapterFacts, model: ModelFacts, context: Context
) -> bool:
    need, _ = _adapter_need(adapter, model)
    return not adapter.merge_only and not (need and ENGINES[engine].lacks([need], context.target))


def _weights_need(model: Model, facts: ModelFacts | None) -> Need:
    if facts and facts.format != "gguf" and facts.quantized:
        return quantized_need(facts.weight_type)
    if model.quantize and model.quantize not in GGUF_TYPES:
        return quantized_need(model.quantize)
    if model.quantize or is_gguf(model.source) or (facts and facts.format == "gguf"):
        return "GGUF"
    return "unquantized weights"


def _adapter_need(facts: AdapterFacts, model: ModelFacts) -> tuple[Need | None, str]:
    if facts.format == "gguf":
        return "a GGUF adapter", "it is a GGUF adapter"
    if facts.beyond_plain:
        return "an adapter beyond plain LoRA", facts.beyond_plain
    if not takes_ends(facts, model):
        return (
            "an adapter's own tokens or output layer",
            "it has its own tokens, output layer or head",
        )
    return None, ""


def _merge_offer(adapter: Adapter) -> str:
    source = adapter.name if adapter.declared.train else shlex.quote(str(adapter.source))
    return merge_offer(source, adapter.root)


def merge_offer(source: str, base: str) -> str:
    return f"`okazu merge {source} --base {base}` makes a model of its own from it."
