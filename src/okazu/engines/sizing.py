"""How many sequences of what length an engine keeps in its KV cache."""

from dataclasses import dataclass

from okazu.engines.contract import ServedModel
from okazu.errors import OkazuError
from okazu.host.hardware import Hardware
from okazu.progress import size_text

GIB = 2**30
USUAL_SEQUENCE = 2048
"""The tokens that a request is taken to hold, in a cache that all requests share."""
_SLOTS_PER_CORE, _MOST_SLOTS = 8, 64
_LEAST_SLOTS = 4
_USUAL_CONTEXT, _LEAST_CONTEXT, _MOST_CONTEXT = 4096, 1024, 32768
# Engines fill their whole cache at start, so by default it takes only a part of the spare memory,
# and only so many times what the weights take, unless they are small.
_FOR_SLOTS, _FOR_CONTEXT = (1 / 8, 1), (1 / 3, 4)
_SMALL_CACHE = GIB
_PROMPT_SLICE = 512
"""The tokens that a sliding window holds beyond its length, while a prompt is read."""


@dataclass(frozen=True)
class CachePlan:
    slots: int
    context: int
    size: int


def sequence_bytes(model: ServedModel, tokens: int, value_bytes: int = 2, copies: int = 1) -> int:
    """The cache of one sequence. An engine may keep `copies` of what it cannot roll back."""
    layout, per_layer = model.cache_layout, model.facts.kv_width * value_bytes
    if not layout:
        return model.facts.layers * tokens * per_layer
    held = min(tokens, layout.window + _PROMPT_SLICE)
    sliding = layout.sliding_layers * (held + (copies - 1) * min(tokens, layout.window))
    return (layout.full_layers * tokens + sliding) * per_layer + copies * layout.state_bytes


def least_cache(model: ServedModel) -> int:
    """The bytes for the declared slots and context, or else for the least that is of use."""
    context = model.options.context_length or min(_USUAL_CONTEXT, model.facts.context_length)
    value_bytes = 4 if model.facts.weight_type == "f32" else 2
    return (model.options.slots or _LEAST_SLOTS) * sequence_bytes(model, context, value_bytes)


def size_on_gpu(size: int, weight_type: str, dtype: str) -> int:
    """A GPU holds float32 weights in 16 bits, unless dtype says otherwise."""
    stored = {"float32": 4, "float16": 2, "bfloat16": 2}.get(weight_type)
    return size * (4 if dtype == "float32" else 2) // stored if stored else size


def wanted_memory(model: ServedModel) -> int:
    return model.total_size + least_cache(model)


def least_memory(model: ServedModel) -> int:
    """For an engine that holds the weights as they are stored, and the cache beside them."""
    return model.total_size + 2 * least_cache(model) + GIB // 2


def cache_plan(
    model: ServedModel, hardware: Hardware, declared: int | None, value_bytes: int, copies: int = 1
) -> CachePlan:
    """Prefer a usable context, then enough slots to batch, then a longer context."""

    def slot(tokens: int) -> int:
        return max(1, sequence_bytes(model, tokens, value_bytes, copies))

    def budget(share: float, times: int) -> float:
        ample = min(spare * share, max(model.size * times, _SMALL_CACHE))
        return max(ample, min(spare / 2, _LEAST_SLOTS * slot(usual)))

    memory = int(hardware.memory * hardware.share)
    spare = max(memory - model.total_size, 0)
    usual = declared or min(_USUAL_CONTEXT, model.facts.context_length)
    wanted = min(_SLOTS_PER_CORE * len(hardware.cores), _MOST_SLOTS)
    slots = model.options.slots or max(1, min(wanted, int(budget(*_FOR_SLOTS) // slot(usual))))
    # Layers on a GPU take their weights and their cache with them, and a GPU has less room.
    room = budget(*(_FOR_SLOTS if hardware.gpus else _FOR_CONTEXT))
    lengths = range(_MOST_CONTEXT, 0, -_LEAST_CONTEXT)
    fitting = next((each for each in lengths if slots * slot(each) <= room), _LEAST_CONTEXT)
    context = declared or min(fitting, model.facts.context_length)
    size = slots * slot(context)
    if size > spare and (not hardware.gpus or model.options.gpu_layers == 0):
        raise OkazuError(
            f"it needs {size_text(model.total_size)} for weights and {size_text(size)} for {slots} "
            f"slot(s) of {context} tokens, but may use only {size_text(memory)} of memory. Lower "
            "context_length or slots, or serve fewer models or a quantized variant."
        )
    return CachePlan(slots, context, size)
