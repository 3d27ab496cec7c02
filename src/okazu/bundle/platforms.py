"""The processor that an image is for. `containerize` and `deploy` must agree on it."""

import os
import platform
import re

from okazu.errors import OkazuError

X86, ARM = "linux/amd64", "linux/arm64"
_MACHINES = {"amd64": X86, "x86_64": X86, "arm64": ARM, "aarch64": ARM}


def image_platform(given: str | None = None) -> str:
    """x86-64, as most servers are. But Linux on Arm is likely a server, and builds for itself."""
    if not (text := given or os.environ.get("DOCKER_DEFAULT_PLATFORM")):
        return own_platform() if platform.system() == "Linux" else X86
    machine = re.sub(r"^linux/|/v\d$", "", text.strip().lower())
    if machine not in _MACHINES:
        raise OkazuError(f"okazu has no image for {text}. Give --platform {X86} or {ARM}.")
    return _MACHINES[machine]


def own_platform() -> str:
    """What this machine's containers run without emulation."""
    return _MACHINES.get(platform.machine().lower(), X86)
