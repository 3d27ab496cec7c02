"""What vLLM needs of a GPU, and the flags and variables that fit it to one."""

import math
import re
from dataclasses import dataclass

from okazu.catalog.declarations import EngineOptions
from okazu.engines.contract import ServedModel
from okazu.engines.installs.environments import VLLM_CUDA, gpus_for, is_own
from okazu.engines.sizing import GIB, USUAL_SEQUENCE, sequence_bytes, size_on_gpu
from okazu.errors import OkazuError
from okazu.host.gpus import Gpu
from okazu.host.hardware import Hardware
from okazu.host.placement import usable
from okazu.host.toolchain import torch_obstacle, triton_obstacle
from okazu.progress import size_text
from okazu.settings import Settings

MOST_SLOTS = 256
OVERHEAD = 2 * GIB
"""For activations and graphs on each GPU, however small the model."""
_LEAST_OVERHEAD = GIB
# With these, the weights' size on disk does not say what they take of the GPU.
_OWN_MEMORY_PLAN = re.compile(r"offload|--quantization|(^| )-q |--gpu[-_]memory")
_PARALLEL = (("pipeline-parallel-size", "pp"), ("data-parallel-size", "dp"))

# FlashInfer and DeepGEMM compile kernels with nvcc at run time, and most machines have none, or
# too old a one. okazu's own environment leaves FlashInfer out, so that vLLM chooses other kernels
# for attention, experts and FP8. These are the uses that vLLM does not notice by itself.
_PRECOMPILED_ARGS = ("--gdn-prefill-backend", "triton")
ENV_DEFAULTS = {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    # Where a user's own environment has FlashInfer, vLLM would ask NVIDIA's server for kernels.
    "FLASHINFER_CUBINS_REPOSITORY": "",
    "NCCL_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True)
class GpuPlan:
    slots: int
    args: list[str]


def usable_gpus(settings: Settings, hardware: Hardware) -> tuple[Gpu, ...]:
    return gpus_for(settings.vllm_python, hardware)


def gpu_count(options: EngineOptions) -> int:
    words, count = " ".join(options.engine_args).replace("_", "-"), options.tensor_parallel
    for long, short in _PARALLEL:
        if found := re.findall(rf"(?:--{long}|(?<!\S)-{short})[ =](\d+)", words):
            count *= int(found[-1])
    return count


def obstacle(
    settings: Settings, hardware: Hardware, options: EngineOptions, size: int
) -> str | None:
    if not hardware.gpus:
        return None
    if not is_own(settings.vllm_python) and (
        cause := torch_obstacle(hardware) or triton_obstacle()
    ):
        return cause
    rooms = sorted(map(usable, usable_gpus(settings, hardware)), reverse=True)
    # With too few GPUs, it is the declaration that must change, and `gpu_plan` says so.
    if len(rooms) >= gpu_count(options) and (
        cause := _shortage(size, rooms[gpu_count(options) - 1], options)
    ):
        return cause
    return None if settings.vllm_python else VLLM_CUDA.disk_shortage(settings)


def gpu_plan(model: ServedModel, hardware: Hardware, batch_adapters: int) -> GpuPlan:
    """For the GPUs that were placed for this model."""
    options, gpus, count = model.options, hardware.gpus, gpu_count(model.options)
    _check_options(model, gpus, count)
    room = min(gpu.free for gpu in gpus)
    if cause := _shortage(loaded_size(model), room, options):
        raise OkazuError(cause)
    slots = options.slots or MOST_SLOTS
    if model.cache_layout and model.cache_layout.state_bytes and not options.slots:
        # Each running sequence holds a whole state, and vLLM refuses more slots than states fit.
        # It keeps a second state for its prefix cache.
        adapters = batch_adapters * max((each.size for each in model.adapters), default=0) // 2
        cache = (room - OVERHEAD) * count - loaded_size(model) - adapters
        slots = max(1, min(slots, cache // sequence_bytes(model, USUAL_SEQUENCE, copies=2)))
    # vLLM takes one share of the total for all its GPUs, and refuses unless that much is free.
    percent = math.floor(min(100 * gpu.free / gpu.memory for gpu in gpus) + 1e-6)
    share = f"{max(percent, 1) / 100:.2f}"
    return GpuPlan(slots, ["--gpu-memory-utilization", share, *_PRECOMPILED_ARGS])


def loaded_size(model: ServedModel) -> int:
    return size_on_gpu(model.size, model.facts.weight_type, model.options)


def _shortage(size: int, room: int, options: EngineOptions) -> str | None:
    needed = size // gpu_count(options) + _LEAST_OVERHEAD
    if needed <= room or _OWN_MEMORY_PLAN.search(" ".join(options.engine_args)):
        return None
    return (
        f"the model needs {size_text(needed)} of each GPU's memory, but may use only "
        f"{size_text(room)}. Stop what else is on the GPU, raise tensor_parallel, or serve a "
        "quantized variant."
    )


def _check_options(model: ServedModel, gpus: tuple[Gpu, ...], count: int) -> None:
    options = model.options
    if count > len(gpus):
        what = "tensor_parallel is" if count == options.tensor_parallel else "its GPU count is"
        raise OkazuError(f"{what} {count}, but {len(gpus)} GPU(s) are visible. Lower it.")
    if count > 1 and any(gpu.is_slice for gpu in gpus):
        raise OkazuError("MIG slices cannot work together on one model. Remove tensor_parallel.")
    if options.tensor_parallel > 1 and model.facts.weight_type.startswith("bnb"):
        raise OkazuError(
            "vLLM cannot split bitsandbytes weights by tensor. Replace tensor_parallel with "
            f"`engine_args: --pipeline-parallel-size {count}`, or quantize to gptq-4bit."
        )
    oldest = min(gpus, key=lambda gpu: gpu.capability)
    if options.dtype == "bfloat16" and oldest.capability < (8, 0):
        raise OkazuError(f"the {oldest.name} has no bfloat16. Remove dtype, and vLLM uses float16.")
