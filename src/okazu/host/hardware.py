"""What this process may use of the machine: cores, memory and GPUs, within its cgroup's limits."""

import math
import os
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import psutil

from okazu.host.gpus import Driver, Gpu, read_nvml


@dataclass(frozen=True)
class Hardware:
    cores: tuple[int, ...]
    """One logical CPU for each physical core that may be used."""
    memory: int
    cpu_flags: frozenset[str]
    gpus: tuple[Gpu, ...] = ()
    share: float = 1.0
    """The part of the host's memory that one model may plan with."""
    driver: Driver | None = None
    driver_fault: str | None = None

    @classmethod
    def detect(cls) -> Self:
        cpus, memory = cgroup_limits(Path("/"))
        nvidia = read_nvml()
        return cls(
            cores=_cores()[: max(1, math.floor(cpus)) if cpus else None],
            memory=min(psutil.virtual_memory().total, memory or 2**63),
            cpu_flags=cpu_flags(),
            gpus=nvidia.gpus,
            driver=nvidia.driver,
            driver_fault=nvidia.fault,
        )

    def showing(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        """The variables that show a child process these GPUs and no others."""
        if not self.driver:  # Another maker's GPU reads them too, and is left alone.
            return {}
        devices = ",".join(gpu.device for gpu in gpus)
        return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": devices}

    def idle(self) -> Self:
        """As it would be with nothing else on its GPUs."""
        return replace(self, gpus=tuple(replace(gpu, free=gpu.memory) for gpu in self.gpus))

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
