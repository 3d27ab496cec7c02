"""The machine that one replica needs, by the same plan that it will start with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from okazu.engines.contract import ServedModel
from okazu.engines.sizing import GIB
from okazu.engines.table import ENGINES
from okazu.errors import OkazuError, about, did_you_mean
from okazu.host.gpus import ANY_GPU, Gpu
from okazu.host.hardware import Hardware
from okazu.host.placement import MOST_OF_A_GPU
from okazu.progress import warn
from okazu.runner.plan import loaded_with, placed
from okazu.settings import EngineName, Settings
from okazu.store.contents import Needs

_READ_PER_SECOND = 50e6
"""A slow network disk. The weights are read once for their digests, and once by the engine."""


@dataclass(frozen=True)
class GpuType:
    name: str
    """As SkyPilot has it."""
    mib: int
    """As its driver reports them, which is less than its maker's figure."""
    capability: tuple[int, int]
    bentoml: str | None = None
    """Only those that okazu picks by itself have one."""

    def card(self) -> Gpu:
        return Gpu(self.name, self.mib * 2**20, self.mib * 2**20, self.capability, "0")


GPU_TYPES = (
    GpuType("T4", 15360, (7, 5)),
    GpuType("A10G", 23028, (8, 6)),
    GpuType("L4", 23034, (8, 9), "nvidia-l4"),
    GpuType("A100", 40960, (8, 0), "nvidia-tesla-a100"),
    GpuType("L40S", 46068, (8, 9)),
    GpuType("H100", 81559, (9, 0)),
    GpuType("A100-80GB", 81920, (8, 0), "nvidia-a100-80gb"),
    GpuType("H200", 143771, (9, 0), "nvidia-h200-141gb"),
    GpuType("B200", 183359, (10, 0)),
)


def gpu_type(gib: int) -> GpuType:
    """The smallest of the usual ones that has so much."""
    usual = [each for each in GPU_TYPES if each.bentoml]
    return next((each for each in usual if each.mib >= gib * 1024), usual[-1])


def gpu_named(name: str) -> GpuType:
    def bare(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower())).removeprefix("nvidia")

    names = [each.name for each in GPU_TYPES]
    spelt = {bare(each.name): each for each in GPU_TYPES}
    if found := spelt.get(bare(name).replace("a10040gb", "a100")):
        return found
    raise OkazuError(f"okazu knows no GPU {name[:40]!r}. {did_you_mean(name.upper(), names)}")


def needs_of(
    models: Sequence[tuple[EngineName, ServedModel]],
    gpu: GpuType | None = None,
    settings: Settings | None = None,
) -> Needs:
    """Without `gpu`, for the smallest usual one that will do. A build knows no settings yet."""
    settings = settings or Settings.model_construct()
    weights = sum(model.total_size for _, model in models)
    on_gpu = [(name, model) for name, model in models if ENGINES[name].ships_for_gpu]
    cores = 2 if weights < GIB else 4 if weights < 4 * GIB or on_gpu else 8
    cores = max(cores, *(model.options.threads or 1 for _, model in models))
    memory = sum(ENGINES[name].host_memory(model) for name, model in models) + GIB
    gpu_gib = math.ceil(sum(_gpu_memory(*pair, settings) for pair in on_gpu) / GIB)
    gpus = max((_gpu_count(*pair) for pair in on_gpu), default=0)
    card = (gpu or gpu_type(gpu_gib)).card()
    if not gpu and gpu_gib * GIB > card.memory:
        warn(f"each GPU would need {gpu_gib} GiB. Raise tensor_parallel, or quantize the model.")
        card = replace(ANY_GPU, memory=gpu_gib * GIB, free=gpu_gib * GIB)
    cards = tuple(replace(card, device=str(index)) for index in range(gpus))
    plans = placed(models, settings, Hardware(tuple(range(cores)), memory, frozenset(), cards))
    return Needs(
        cores=max(cores, 4 * gpus),
        memory_gib=math.ceil(memory / GIB),
        disk_gib=math.ceil(2 * weights / GIB) + (50 if on_gpu else 20),
        gpus=gpus,
        gpu_gib=gpu_gib,
        concurrency=sum(plan.launch.capacity.slots for plan in plans.values()),
        start_seconds=math.ceil(2 * weights / _READ_PER_SECOND)
        + sum(ENGINES[name].start_seconds for name, _ in models),
    )


def _gpu_count(engine: EngineName, model: ServedModel) -> int:
    return ENGINES[engine].gpu_count(model.options) or 1


def _gpu_memory(engine: EngineName, model: ServedModel, settings: Settings) -> float:
    with about(model.name):
        wanted = ENGINES[engine].wanted_memory(loaded_with(model, model.adapters, settings))
    return wanted / _gpu_count(engine, model) / MOST_OF_A_GPU
