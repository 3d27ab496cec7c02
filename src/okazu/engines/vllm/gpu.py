"""What vLLM needs of a GPU, and the flags and variables that fit it to one."""

import math
from collections.abc import Sequence

from okazu.catalog.declarations import EngineOptions
from okazu.engines.installs.environments import VLLM_CUDA, gpus_for, is_own
from okazu.engines.vllm.memory import shortage
from okazu.engines.vllm.options import gpu_count
from okazu.host.gpus import Gpu
from okazu.host.hardware import Hardware
from okazu.host.placement import usable
from okazu.host.toolchain import torch_obstacle, triton_obstacle
from okazu.settings import Settings

# FlashInfer and DeepGEMM compile kernels with nvcc at run time, and most machines have none, or
# too old a one. okazu's own environment leaves FlashInfer out, so that vLLM chooses other kernels
# for attention, experts and FP8. These are the uses that vLLM does not notice by itself.
_PRECOMPILED_ARGS = ("--gdn-prefill-backend", "triton")
_ENV_DEFAULTS = {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    # Where a user's own environment has FlashInfer, vLLM would ask NVIDIA's server for kernels.
    "FLASHINFER_CUBINS_REPOSITORY": "",
    "NCCL_SOCKET_IFNAME": "lo",
}
# CUTLASS has no int8 kernel from this capability on, yet vLLM chooses it ahead of Triton's.
_BLACKWELL, _WITHOUT_CUTLASS_INT8 = (
    (10, 0),
    {"VLLM_DISABLED_KERNELS": "CutlassInt8ScaledMMLinearKernel"},
)


def usable_gpus(settings: Settings, hardware: Hardware) -> tuple[Gpu, ...]:
    return gpus_for(settings.vllm_python, hardware)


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
    # With too few GPUs, it is the declaration that must change, and the launch says so.
    if len(rooms) >= gpu_count(options) and (
        cause := shortage(size, rooms[gpu_count(options) - 1], options)
    ):
        return cause
    return None if settings.vllm_python else VLLM_CUDA.disk_shortage(settings)


def gpu_args(gpus: Sequence[Gpu]) -> list[str]:
    # vLLM takes one share of the total for all its GPUs, and refuses unless that much is free.
    percent = math.floor(min(100 * gpu.free / gpu.memory for gpu in gpus) + 1e-6)
    return ["--gpu-memory-utilization", f"{max(percent, 1) / 100:.2f}", *_PRECOMPILED_ARGS]


def env_defaults(gpus: Sequence[Gpu]) -> dict[str, str]:
    is_blackwell = any(gpu.capability >= _BLACKWELL for gpu in gpus)
    return _ENV_DEFAULTS | (_WITHOUT_CUTLASS_INT8 if is_blackwell else {})
