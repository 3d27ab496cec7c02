"""What this process may use of the machine: cores, memory and GPUs, within its cgroup's limits."""

import math
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import pynvml


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int


@dataclass(frozen=True)
class Hardware:
    cores: tuple[int, ...]
    """One logical CPU for each physical core that may be used."""
    memory: int
    cpu_flags: frozenset[str]
    gpus: tuple[Gpu, ...] = ()
    share: float = 1.0
    """The part of the memory that one model may plan with."""

    @classmethod
    def detect(cls) -> Self:
        cpus, memory = cgroup_limits(Path("/"))
        return cls(
            cores=_cores()[: max(1, math.floor(cpus)) if cpus else None],
            memory=min(psutil.virtual_memory().total, memory or 2**63),
            cpu_flags=cpu_flags(),
            gpus=_gpus(),
        )

    @property
    def has_bfloat16(self) -> bool:
        """Without these instructions, a CPU is far slower in bfloat16 than in float32."""
        return bool(self.cpu_flags & {"avx512_bf16", "bf16"})


def cgroup_limits(root: Path) -> tuple[float | None, int | None]:
    """The CPUs and the bytes that the tightest enclosing cgroup allows, in version 1 or 2."""
    cpus, memory = [], []
    for folder in _cgroup_folders(root):
        quota = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if quota and quota[0].isdigit():
            cpus.append(int(quota[0]) / int(quota[1]))
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            memory.append(int(limit[0]))
    return min(cpus, default=None), min(memory, default=None)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        for level in (Path(group), *Path(group).parents):
            yield root / "sys/fs/cgroup" / controllers / level.relative_to("/")


def _lines(path: Path) -> list[str]:
    return path.read_text().splitlines() if path.is_file() else []


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()


def _cores() -> tuple[int, ...]:
    if not hasattr(os, "sched_getaffinity"):
        return tuple(range(psutil.cpu_count(logical=False) or 1))
    # Two threads on one core share its vector units, and only slow each other down.
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = _words(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        cores.setdefault(siblings[0] if siblings else str(cpu), cpu)
    return tuple(cores.values())


def cpu_flags() -> frozenset[str]:
    for line in _lines(Path("/proc/cpuinfo")):
        if line.startswith(("flags", "Features")):
            return frozenset(line.partition(":")[2].split())
    return frozenset([platform.machine()])


def _gpus() -> tuple[Gpu, ...]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return ()
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = [Gpu(pynvml.nvmlDeviceGetName(each), _gpu_memory(each)) for each in handles]
    finally:
        pynvml.nvmlShutdown()
    return visible_gpus(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))


def _gpu_memory(handle: object) -> int:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError:  # as for a MIG device, or a GPU that shares the system's memory
        return 0


def visible_gpus(gpus: list[Gpu], visible: str | None) -> tuple[Gpu, ...]:
    """Apply CUDA_VISIBLE_DEVICES, which NVML ignores. CUDA stops at the first invalid item."""
    if visible is None:
        return tuple(gpus)
    found = []
    for item in visible.replace(" ", "").split(","):
        if item.isdigit() and int(item) < len(gpus):
            found.append(gpus[int(item)])
        elif item.startswith(("GPU-", "MIG-")) and gpus:
            found.append(gpus[0])
        else:
            break
    return tuple(found)
