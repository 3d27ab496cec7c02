"""Stands in for NVIDIA's library below pynvml, with the errors that the real one gives.

It imports nothing of okazu, so that vLLM's own environment can load it too.
"""

from types import SimpleNamespace

MIB = 2**20
_RESERVED = 500 * MIB  # The driver keeps some of each GPU, which never counts as free.


def card(name, mib, capability, used=0, slices=None):
    """`slices` maps the number of each MIG slice to its MiB."""
    return {"name": name, "mib": mib, "capability": capability, "used": used, "slices": slices} | {
        "busy": 0
    }


T4 = card("Tesla T4", 15360, (7, 5))
V100 = card("Tesla V100-SXM2-16GB", 16384, (7, 0))
L4 = card("NVIDIA L4", 23034, (8, 9))
A100 = card("NVIDIA A100-SXM4-80GB", 81920, (8, 0))
H100 = card("NVIDIA H100 80GB HBM3", 81559, (9, 0))
B200 = card("NVIDIA B200", 183359, (10, 0))
GB10 = card("NVIDIA GB10", None, (12, 1))
_CUDA = {"535": 12020, "580": 13000}


def functions(pynvml, cards, driver="580.95.05"):
    """What to set in this copy of pynvml."""

    def fail(error):
        raise pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{error}"))

    def by_index(index):
        if not 0 <= index < len(cards):
            fail("INVALID_ARGUMENT")
        return SimpleNamespace(**cards[index], index=index, uuid=f"GPU-{index}aaa")

    def by_uuid(uuid):
        """A slice has a handle too, but no rates."""
        return by_index(int(uuid[4])) if uuid.startswith("GPU-") else fail("NOT_SUPPORTED")

    def mig_device(parent, index):
        if index not in parent.slices:
            fail("NOT_FOUND")
        own = card(f"{parent.name} MIG", parent.slices[index], None)
        return SimpleNamespace(**own, index=index, uuid=f"MIG-{parent.index}{index}bb")

    def memory(handle):
        if handle.slices:
            fail("NO_PERMISSION")
        total = (handle.mib or fail("NOT_SUPPORTED")) * MIB
        reserved = _RESERVED * handle.uuid.startswith("GPU-")
        return SimpleNamespace(total=total, free=total - reserved - handle.used * MIB)

    def mig_mode(handle):
        has_mig = handle.capability[0] in (8, 9, 10) and handle.capability[1] == 0
        return [int(handle.slices is not None)] * 2 if has_mig else fail("NOT_SUPPORTED")

    return {
        "nvmlInit": lambda: None if driver else fail("LIB_RM_VERSION_MISMATCH"),
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: driver,
        "nvmlSystemGetCudaDriverVersion": lambda: _CUDA[driver[:3]],
        "nvmlSystemGetCudaDriverVersion_v2": lambda: _CUDA[driver[:3]],
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": by_index,
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=handle.busy),
        "nvmlDeviceGetName": lambda handle: handle.name,
        "nvmlDeviceGetUUID": lambda handle: handle.uuid,
        "nvmlDeviceGetCudaComputeCapability": lambda h: h.capability or fail("INVALID_ARGUMENT"),
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetMigMode": mig_mode,
        "nvmlDeviceGetMaxMigDeviceCount": lambda handle: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": mig_device,
    }


def plug_in(monkeypatch, *cards, **options):
    import pynvml

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, function in functions(pynvml, cards, **options).items():
        monkeypatch.setattr(pynvml, name, function)
