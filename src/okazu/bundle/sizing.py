"""The machine that one replica needs, estimated from the weights and the KV cache."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from okazu.engines.contract import ServedModel
from okazu.engines.engine import Engine
from okazu.engines.sizing import GIB, USUAL_SEQUENCE, least_cache, sequence_bytes
from okazu.engines.table import ENGINES
from okazu.errors import about
from okazu.host.gpus import ANY_GPU
from okazu.host.hardware import Hardware
from okazu.host.placement import MOST_OF_A_GPU
from okazu.progress import warn
from okazu.runner.plan import wanted_memory
from okazu.settings import EngineName
from okazu.store.contents import Needs

_READ_PER_SECOND = 50e6
"""A slow network disk. The weights are read once for their digests, and once by the engine."""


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
    on_gpu = [(ENGINES[name], model) for name, model in models if ENGINES[name].ships_for_gpu]
    cores = 2 if weights < GIB else 4 if weights < 4 * GIB or on_gpu else 8
    cores = max(cores, *(model.options.threads or 1 for _, model in models))
    memory = sum(ENGINES[name].host_memory(model) for name, model in models) + GIB
    gpu_gib = math.ceil(sum(_gpu_memory(*pair) for pair in on_gpu) / GIB)
    if gpu_gib > GPU_TYPES[-1].gib:
        warn(f"each GPU would need {gpu_gib} GiB. Raise tensor_parallel, or quantize the model.")
    gpus = max((_gpu_count(*pair) for pair in on_gpu), default=0)
    wanted = [wanted_memory(*pair, resident=sys.maxsize) for pair in models]
    machine = Hardware(tuple(range(cores)), memory, frozenset())
    concurrency = sum(
        _concurrency(ENGINES[name], model, replace(machine, share=size / sum(wanted)), gpu_gib)
        for (name, model), size in zip(models, wanted, strict=True)
    )
    return Needs(
        cores=max(cores, 4 * gpus),
        memory_gib=math.ceil(memory / GIB),
        disk_gib=math.ceil(2 * weights / GIB) + (50 if on_gpu else 20),
        gpus=gpus,
        gpu_gib=gpu_gib,
        concurrency=concurrency,
        start_seconds=math.ceil(2 * weights / _READ_PER_SECOND)
        + sum(ENGINES[name].start_seconds for name, _ in models),
    )


def _gpu_count(engine: Engine, model: ServedModel) -> int:
    return engine.gpu_count(model.options) or 1


def _gpu_memory(engine: Engine, model: ServedModel) -> float:
    each = (model.size + least_cache(model)) / _gpu_count(engine, model)
    return (each + engine.overhead) / MOST_OF_A_GPU


def _concurrency(engine: Engine, model: ServedModel, machine: Hardware, gpu_gib: int) -> int:
    count = _gpu_count(engine, model) if engine.ships_for_gpu else 0
    with about(model.name):  # It also refuses options that no GPU could follow.
        anywhere = replace(machine, gpus=(ANY_GPU,) * count)
        slots = engine.launch(model, anywhere, Path("engine.sock")).capacity.slots
    if not count:
        return slots
    each = MOST_OF_A_GPU * gpu_type(gpu_gib).gib * GIB * machine.share - engine.overhead
    fitting = (each * count - model.size) // sequence_bytes(model, USUAL_SEQUENCE, copies=2)
    return max(1, min(int(fitting), slots))
