"""How vLLM's part of a GPU is divided among weights, adapters and cache. It is a pure function.

`okazu doctor`, the launch, placement and `okazu deploy` all read it. The cache is an estimate until
vLLM has started, and `with_real_cache` then corrects the slots.
"""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from okazu.catalog.declarations import EngineOptions
from okazu.engines.contract import (
    Capacity,
    ServedAdapter,
    ServedModel,
    SharedCache,
    declared_context,
    pooling_context,
)
from okazu.engines.sizing import GIB, USUAL_SEQUENCE, least_cache, sequence_bytes, size_on_gpu
from okazu.engines.vllm.limits import adapter_obstacle, float_type, model_obstacle
from okazu.engines.vllm.options import declared, declared_number, gpu_count, stages
from okazu.engines.vllm.places import Place, places_for
from okazu.errors import OkazuError
from okazu.host.gpus import Gpu
from okazu.progress import size_text

MOST_SLOTS, LEAST_CONTEXT = 256, 4096
_OVERHEAD, _LEAST_OVERHEAD = 2 * GIB, GIB
"""For activations and graphs on each GPU, however small the model. A refusal takes the least."""
_FOR_IMAGES = GIB
"""For the encoder's activations, and the cache of its outputs."""
_SPARE_PLACES = 8
_FOR_PLACES = 1 / 3
"""Of what the weights leave. More places would hold adapters that have no room to run."""
_FOR_UNKNOWN = 1 / 3
"""Of that, for adapters that may yet come, beyond the spare places."""
# With these, the weights' size on disk does not say what they take of the GPU.
_OWN_PLAN = re.compile(r"offload|--quantization|(^| )-q |--gpu[-_]memory|--kv[-_]cache[-_]memory")


@dataclass(frozen=True)
class GpuPlan:
    place: Place | None
    places: int
    sequences: int
    """The most that vLLM may run at once, however short."""
    context: int
    cache: int
    """In bytes, on all its GPUs together."""


def gpu_plan(model: ServedModel, gpus: Sequence[Gpu]) -> GpuPlan:
    """For the GPUs that were placed for this model."""
    options, room, shards = model.options, min(gpu.free for gpu in gpus), _shards(model)
    weights = _weights(model, float_type(model.facts, options, gpus))
    if cause := model_obstacle(model.facts, options, gpus, ()) or shortage(weights, room, options):
        raise OkazuError(cause)
    given = pooling_context(model) if model.facts.pooler else declared_context(model)
    longest = given or model.facts.context_length
    shortest = given or min(longest, LEAST_CONTEXT)
    least = 0 if model.facts.pooler else _sequence(model, gpus, shortest) // shards
    spare = room - weights // shards - _OVERHEAD
    place, places = _places(model, gpus, min(int(spare * _FOR_PLACES), spare - least))
    for_places = places * place.size(model, 2) if place else 0
    if for_places + least > spare + _OVERHEAD - _LEAST_OVERHEAD and not _has_own_plan(options):
        raise _too_little(room, weights // shards, for_places, least, shortest)
    cache = max(spare - for_places, least) * shards
    lengths = range(1, longest + 1)
    fitting = bisect_right(lengths, cache, key=partial(_sequence, model, gpus))
    # vLLM refuses to start with more sequences than it has pages, each of which is a state or less.
    state = model.cache_layout.state_bytes if model.cache_layout else 0
    sequences = options.slots or max(1, min(MOST_SLOTS, cache // state if state else MOST_SLOTS))
    copies = gpu_count(options) // shards
    return GpuPlan(place, places, sequences, max(fitting, shortest), cache * copies)


def planned_capacity(model: ServedModel, gpus: Sequence[Gpu], plan: GpuPlan) -> Capacity:
    capacity = Capacity(plan.sequences, max(1, plan.places), base_is_free=True, queues=True)
    if model.options.slots or model.facts.pooler:
        return capacity
    cache = SharedCache(plan.cache, plan.sequences, partial(_sequence, model, gpus))
    return _sharing(capacity, cache)


def with_real_cache(capacity: Capacity, context: int, sequences: float) -> Capacity:
    """vLLM has found that its cache holds so many sequences of the whole context."""
    assert capacity.cache
    size = int(sequences * capacity.cache.sequence_bytes(context))
    return _sharing(capacity, replace(capacity.cache, size=size))


def wanted_memory(model: ServedModel) -> int:
    """On all its GPUs together, for a few sequences and a few adapters in a batch."""
    least = [*places_for(model)][-1:]
    places = sum(each.size(model, 2) for each in least) * min(_wanted(model), _SPARE_PLACES)
    count, shards = gpu_count(model.options), _shards(model)
    whole = _weights(model, model.options.dtype) + least_cache(model)
    return whole * count // shards + (places + _OVERHEAD) * count


def shortage(weights: int, room: int, options: EngineOptions) -> str | None:
    """Of a GPU that does not even hold the weights."""
    needed = weights // gpu_count(options) + _LEAST_OVERHEAD
    if needed <= room or _has_own_plan(options):
        return None
    return (
        f"the model needs {size_text(needed)} of each GPU's memory, but may use only "
        f"{size_text(room)}. Stop what else is on the GPU, raise tensor_parallel, or serve a "
        "quantized variant."
    )


def _places(model: ServedModel, gpus: Sequence[Gpu], budget: int) -> tuple[Place | None, int]:
    """The roomiest kind of which all that are wanted fit, or else as many of the least as fit."""
    wanted, given = _wanted(model), declared_number(model.options, "--max-loras")
    model = replace(
        model, later=tuple(each for each in model.later if _can_come(each, model, gpus))
    )
    kinds, is_needed = [*places_for(model)], bool(model.adapters or model.later)
    if not kinds:
        return None, 0
    if cause := adapter_obstacle(model.facts, model.options, gpus, kinds[-1].modules):
        if is_needed:
            raise OkazuError(f"vLLM cannot serve its adapters, because {cause}")
        return None, 0
    for place in kinds:
        if budget // place.size(model, 2) >= (given or wanted):
            cheap = int(budget * _FOR_UNKNOWN) // place.size(model, 2)
            most = min(model.room, model.options.slots or MOST_SLOTS)
            return place, given or max(wanted, min(cheap, most))
    places = given or max(int(is_needed), budget // kinds[-1].size(model, 2))
    return kinds[-1] if places else None, places


def _can_come(adapter: ServedAdapter, model: ServedModel, gpus: Sequence[Gpu]) -> bool:
    """An earlier version that vLLM cannot take is refused when it is asked for, and not now."""
    return not adapter_obstacle(model.facts, model.options, gpus, adapter.modules)


def _wanted(model: ServedModel) -> int:
    count = len(model.adapters)
    places = max(count, min(count + _SPARE_PLACES, model.room))
    return max(1, min(places, model.options.slots or MOST_SLOTS))


def _sharing(capacity: Capacity, cache: SharedCache) -> Capacity:
    fitting = cache.size // cache.sequence_bytes(USUAL_SEQUENCE)
    return replace(capacity, slots=max(1, min(fitting, cache.sequences)), cache=cache)


def _sequence(model: ServedModel, gpus: Sequence[Gpu], tokens: int) -> int:
    """It keeps a second recurrent state, for its prefix cache."""
    width = 4 if float_type(model.facts, model.options, gpus) == "float32" else 2
    if (declared(model.options, "--kv-cache-dtype") or "").startswith("fp8"):
        width = 1
    state = model.cache_layout.state_bytes if model.cache_layout else 0
    return max(1, sequence_bytes(model, min(tokens, model.facts.context_length), width) + state)


def _weights(model: ServedModel, dtype: str) -> int:
    size = size_on_gpu(model.size - model.unused_size, model.facts.weight_type, dtype)
    return size + (_FOR_IMAGES if model.encoder else 0)


def _shards(model: ServedModel) -> int:
    """The GPUs that hold one copy of the weights. All copies share their experts."""
    options = model.options
    return gpu_count(options) if model.facts.experts else options.tensor_parallel * stages(options)


def _has_own_plan(options: EngineOptions) -> bool:
    return bool(_OWN_PLAN.search(" ".join(options.engine_args)))


def _too_little(room: int, weights: int, places: int, cache: int, tokens: int) -> OkazuError:
    adapters = f", {size_text(places)} for adapters" if places else ""
    lighter = ", serve adapters of a lower rank or fewer in a batch," if places else ""
    return OkazuError(
        f"on each GPU it needs {size_text(weights + _LEAST_OVERHEAD)} for the model{adapters} and "
        f"{size_text(cache)} for a context of {tokens} tokens, but may use only {size_text(room)}. "
        f"Set a lower context_length{lighter} or serve a quantized variant."
    )
