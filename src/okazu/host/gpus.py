"""The NVIDIA GPUs that this process may use, as NVML reports them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil
import pynvml

_ABSENT = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    free: int
    """In the hardware of one model, its own part of what is free."""
    capability: tuple[int, int]
    device: str
    """What CUDA_VISIBLE_DEVICES calls it, with the devices in the order of their bus ids."""
    uuid: str = ""

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")


ANY_GPU = Gpu("GPU", 2**40, 2**40, (9, 0), "0")
"""Stands for another machine's, of which nothing is known."""


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: int
    """The newest major version of CUDA that it runs."""


@dataclass(frozen=True)
class Nvidia:
    gpus: tuple[Gpu, ...] = ()
    driver: Driver | None = None
    fault: str | None = None
    """Why a driver that is installed does not answer."""


def read_nvml() -> Nvidia:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        fault = (
            f"NVIDIA's driver does not answer ({error}), so no GPU is used. Check `nvidia-smi`; "
            "after a driver update, restart the machine."
        )
        return Nvidia(fault=None if error.value in _ABSENT else fault)
    try:
        # CUDA's own library gives this version, so a compatibility package counts.
        cuda = 0
        with suppress(pynvml.NVMLError):
            cuda = pynvml.nvmlSystemGetCudaDriverVersion()
            cuda = pynvml.nvmlSystemGetCudaDriverVersion_v2()
        driver = Driver(pynvml.nvmlSystemGetDriverVersion(), cuda // 1000)
        cards = [list(_devices(index)) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()
    return Nvidia(visible_gpus(cards, os.environ.get("CUDA_VISIBLE_DEVICES")), driver)


def may_be_busy(gpus: Sequence[Gpu]) -> bool:
    """False only if the driver says that none of them ran a kernel just now. For MIG it cannot."""
    try:
        pynvml.nvmlInit()
        try:
            handles = (pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid) for gpu in gpus)
            return any(pynvml.nvmlDeviceGetUtilizationRates(each).gpu for each in handles)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return True


def visible_gpus(cards: Sequence[Sequence[Gpu]], visible: str | None) -> tuple[Gpu, ...]:
    """Apply CUDA_VISIBLE_DEVICES, which NVML ignores. CUDA stops at the first invalid item.

    Each card is one GPU, or its MIG slices. Its number stands for the first of them.
    """
    if visible is None:
        return tuple(card[0] for card in cards if card)
    found: list[Gpu] = []
    for item in visible.replace(" ", "").split(","):
        named = [
            replace(gpu, device=gpu.uuid) if gpu.is_slice else gpu
            for card in cards
            for gpu in card
            if item.startswith(("GPU-", "MIG-")) and gpu.uuid.startswith(item)
        ]
        if item.isdigit() and int(item) < len(cards):
            named = list(cards[int(item)][:1])
        if len(named) != 1:
            break
        found += named
    return tuple(found)


def _devices(index: int) -> Iterator[Gpu]:
    with suppress(pynvml.NVMLError):  # One that has failed, or that a container may not open
        card = pynvml.nvmlDeviceGetHandleByIndex(index)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
        for handle in _slices(card) if _is_sliced(card) else [card]:
            name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
            yield Gpu(name, *_memory(handle), (major, minor), str(index), uuid)


def _is_sliced(card: object) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    except pynvml.NVMLError:  # Most GPUs have no MIG.
        return False


def _slices(card: object) -> Iterator[object]:
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(pynvml.NVMLError):  # The numbers have gaps.
            yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)


def _memory(handle: object) -> tuple[int, int]:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        return int(memory.total), int(memory.free)
    except pynvml.NVMLError_NotSupported:  # It shares the system's memory, as a GB10 does.
        system = psutil.virtual_memory()
        return system.total, system.available
