"""How many sequences of what length a CPU engine keeps in its KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from okazu.engines.contract import ServedModel
from okazu.errors import OkazuError
from okazu.host.hardware import Hardware
from okazu.progress import size_text
from okazu.settings import EngineName

_SLOTS_PER_CORE, _MOST_SLOTS = 8, 64
_LEAST_SLOTS = 4
_USUAL_CONTEXT, _LEAST_CONTEXT, _MOST_CONTEXT = 4096, 1024, 32768
# Engines fill their whole cache at start, so by default it takes only part of the spare memory,
# and no more than the weights do, unless they are small.
_CACHE_SHARE = 1 / 8
_SMALL_CACHE = 2**30
VLLM_OVERHEAD = 2 * 2**30
"""For activations and graphs on each GPU, however small the model."""


@dataclass(frozen=True)
class CachePlan:
    slots: int
    context: int
    size: int


def least_cache(model: ServedModel) -> int:
    """The bytes for the declared slots and context, or else for the least that is of use."""
    context = model.options.context_length or min(_USUAL_CONTEXT, model.facts.context_length)
    token = (
        model.facts.layers * model.facts.kv_width * (4 if model.facts.weight_type == "f32" else 2)
    )
    return (model.options.slots or _LEAST_SLOTS) * context * token


def shares(models: Sequence[tuple[EngineName, ServedModel]], resident: int) -> list[float]:
    """Each model's part of the memory, by what it needs."""
    needs = [
        model.size
        + least_cache(model)
        + sum(each.size for each in model.adapters[:resident])
        + VLLM_OVERHEAD * model.options.tensor_parallel * (engine == "vllm")
        for engine, model in models
    ]
    return [need / sum(needs) for need in needs]


def cache_plan(
    model: ServedModel, hardware: Hardware, declared: int | None, value_bytes: int
) -> CachePlan:
    """Prefer a usable context, then enough slots to batch, then a longer context."""
    token = model.facts.layers * model.facts.kv_width * value_bytes
    memory = int(hardware.memory * hardware.share)
    spare = max(memory - model.total_size, 0)
    usual = min(declared or _USUAL_CONTEXT, declared or model.facts.context_length)
    ample = min(spare * _CACHE_SHARE, max(model.size, _SMALL_CACHE))
    budget = max(ample, min(spare / 2, _LEAST_SLOTS * usual * token))
    tokens = int(budget // token)
    wanted = min(_SLOTS_PER_CORE * len(hardware.cores), _MOST_SLOTS)
    slots = model.options.slots or max(1, min(wanted, tokens // usual))
    fitting = max(_LEAST_CONTEXT, min(tokens // slots // 1024 * 1024, _MOST_CONTEXT))
    context = declared or min(fitting, model.facts.context_length)
    size = slots * context * token
    # Layers on a GPU take their weights and their cache with them.
    if size > spare and (not hardware.gpus or model.options.gpu_layers == 0):
        raise OkazuError(
            f"it needs {size_text(model.total_size)} for weights and {size_text(size)} for {slots} "
            f"slot(s) of {context} tokens, but may use only {size_text(memory)} of memory. Lower "
            "context_length or slots, serve fewer models, or a quantized variant."
        )
    return CachePlan(slots, context, size)


def check_gpu_memory(model: ServedModel, hardware: Hardware, usable: float) -> None:
    gpus = hardware.gpus[: model.options.tensor_parallel]
    memory = sum(gpu.memory for gpu in gpus) * usable * hardware.share
    # Some GPUs report no memory, and engine_args may keep weights on the host.
    if 0 < memory < model.size and "offload" not in " ".join(model.options.engine_args):
        raise OkazuError(
            f"it needs {size_text(model.size)} for weights, but may use only {size_text(memory)} "
            "of GPU memory. Raise tensor_parallel, serve fewer models, or a quantized variant."
        )
