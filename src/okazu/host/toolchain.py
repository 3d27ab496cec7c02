"""What this machine can compile, and which of its GPUs the pinned PyTorch can use."""

import os
import re
import shutil
import sysconfig
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from okazu.host.child import output_of
from okazu.host.gpus import Gpu
from okazu.host.hardware import Hardware

# PyPI's PyTorch and vLLM are built with CUDA 13, which dropped every GPU before Turing.
_CUDA, _DRIVER, _CAPABILITY = 13, 580, (7, 5)
_AMPERE = (8, 0)


def torch_gpus(hardware: Hardware) -> tuple[Gpu, ...]:
    if hardware.driver and hardware.driver.cuda < _CUDA:
        return ()
    return tuple(gpu for gpu in hardware.gpus if gpu.capability >= _CAPABILITY)


def torch_obstacle(hardware: Hardware) -> str | None:
    """Why PyTorch can use none of the GPUs that are there."""
    if not hardware.gpus or torch_gpus(hardware):
        return None
    best = max(hardware.gpus, key=lambda gpu: gpu.capability)
    if best.capability < _CAPABILITY:
        has, needs = ("{}.{}".format(*each) for each in (best.capability, _CAPABILITY))
        return (
            f"the {best.name} has compute capability {has}, and CUDA {_CUDA} needs {needs} or "
            "more. Use a T4 or a newer GPU."
        )
    assert hardware.driver
    return (
        f"the NVIDIA driver is version {hardware.driver.version}, and CUDA {_CUDA} needs "
        f"{_DRIVER} or newer. Update the driver."
    )


def have_bfloat16(gpus: Sequence[Gpu]) -> bool:
    """On an older GPU, PyTorch says that it has bfloat16, but emulates only some operations."""
    return all(gpu.capability >= _AMPERE for gpu in gpus)


def triton_obstacle() -> str | None:
    """Triton builds a Python module for its kernels at run time, with the compiler named here."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return (
            f"there is no C compiler ({' or '.join(compilers)}), which its kernels need. Install "
            "one, as with `apt install build-essential`."
        )
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return (
            "this Python has no Python.h, which its kernels need. Install it, as with "
            f"`apt install python{sysconfig.get_python_version()}-dev`."
        )
    return None


def nvcc_gpus(hardware: Hardware) -> tuple[Gpu, ...]:
    """The GPUs that the nvcc on the PATH can build for, if the driver runs what it builds."""
    nvcc = shutil.which("nvcc")
    if not (hardware.gpus and hardware.driver and nvcc and shutil.which("c++")):
        return ()
    release, targets = _nvcc_facts(nvcc)
    if release > hardware.driver.cuda:
        return ()
    return tuple(gpu for gpu in hardware.gpus if "{}{}".format(*gpu.capability) in targets)


@cache
def _nvcc_facts(nvcc: str) -> tuple[int, list[str]]:
    release = re.search(r"release (\d+)", output_of([nvcc, "--version"]))
    targets = re.findall(r"sm_(\d+)", output_of([nvcc, "--list-gpu-code"]))
    return int(release[1]) if release else 0, targets
