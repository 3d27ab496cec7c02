"""The machine that one replica needs, estimated from the weights and the KV cache."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from okazu.engines.contract import ServedModel
from okazu.engines.sizing import VLLM_OVERHEAD, least_cache, shares
from okazu.engines.table import ENGINES
from okazu.errors import about
from okazu.host.hardware import Hardware
from okazu.progress import warn
from okazu.settings import EngineName
from okazu.store.contents import Needs

GIB = 2**30
_READ_PER_SECOND = 50e6
"""A slow network disk. The weights are read once for their digests, and once by the engine."""
_GPU_SEQUENCE, _GPU_SLOTS = 2048, 256


@dataclass(frozen=True)
class GpuType:
    gib: int
    bentoml: str
    skypilot: str


GPU_TYPES = (
    GpuType(24, "nvidia-l4", "L4"),
    GpuType(40, "nvidia-tesla-a100", "A100"),
    GpuType(80, "nvidia-a100-80gb", "A100-80GB"),
    GpuType(141, "nvidia-h200-141gb", "H200"),
)


def gpu_type(gib: int) -> GpuType:
    return next((each for each in GPU_TYPES if each.gib >= gib), GPU_TYPES[-1])


def needs_of(models: Sequence[tuple[EngineName, ServedModel]]) -> Needs:
    weights = sum(model.total_size for _, model in models)
    on_gpu = [model for engine, model in models if engine == "vllm"]
    cores = 2 if weights < GIB else 4 if weights < 4 * GIB or on_gpu else 8
    cores = max(cores, *(model.options.threads or 1 for _, model in models))
    memory = sum(_memory(*pair) for pair in models) + GIB
    gpu_gib = math.ceil(sum(map(_gpu_memory, on_gpu)) / GIB)
    if gpu_gib > GPU_TYPES[-1].gib:
        warn(f"each GPU would need {gpu_gib} GiB. Raise tensor_parallel, or quantize the model.")
    gpus = max((model.options.tensor_parallel for model in on_gpu), default=0)
    parts = shares(models, resident=sys.maxsize)
    concurrency = sum(
        _concurrency(*pair, Hardware(tuple(range(cores)), memory, frozenset(), share=part), gpu_gib)
        for pair, part in zip(models, parts, strict=True)
    )
    return Needs(
        cores=max(cores, 4 * gpus),
        memory_gib=math.ceil(memory / GIB),
        disk_gib=math.ceil(2 * weights / GIB) + (50 if on_gpu else 20),
        gpus=gpus,
        gpu_gib=gpu_gib,
        concurrency=concurrency,
        start_seconds=math.ceil(2 * weights / _READ_PER_SECOND)
        + sum(60 if engine == "llamacpp" else 600 for engine, _ in models),
    )


def _memory(engine: EngineName, model: ServedModel) -> int:
    if engine == "vllm":  # The weights pass through, on their way to the GPUs.
        return min(model.total_size, 16 * GIB) + 8 * GIB * model.options.tensor_parallel
    if engine == "transformers":  # On a CPU it may hold them all in float32.
        return model.total_size * (8 if model.facts.quantized else 2) + 3 * GIB
    return model.total_size + 2 * least_cache(model) + GIB // 2


def _gpu_memory(model: ServedModel) -> float:
    """vLLM takes nine tenths of a GPU."""
    return ((model.size + least_cache(model)) / model.options.tensor_parallel + VLLM_OVERHEAD) / 0.9


def _concurrency(engine: EngineName, model: ServedModel, machine: Hardware, gpu_gib: int) -> int:
    if engine != "vllm":
        with about(model.name):
            return ENGINES[engine].engine.launch(model, machine, Path("engine.sock")).capacity.slots
    each = 0.9 * gpu_type(gpu_gib).gib * GIB * machine.share - VLLM_OVERHEAD
    cache = each * model.options.tensor_parallel - model.size
    fitting = int(cache // (_GPU_SEQUENCE * model.facts.layers * model.facts.kv_width * 2))
    return max(1, min(fitting, model.options.slots or _GPU_SLOTS))
