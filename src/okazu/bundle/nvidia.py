"""How a container finds the host's NVIDIA driver.

NVIDIA's container runtime puts the driver where the loader looks anyway. GKE only mounts it at
/usr/local/nvidia. NVML, CUDA and Triton's compiler all find it there by LD_LIBRARY_PATH.
"""

from okazu.bentoml_internals import BentoEnvSchema

LIBRARIES = "/usr/local/nvidia/lib64"
PROGRAMS = "/usr/local/nvidia/bin"


def with_driver_variables(envs: list[BentoEnvSchema]) -> list[BentoEnvSchema]:
    """A Bento's `envs`, with those of a GPU image. What the user set stays."""
    own = {each.name: each.value for each in envs if each.stage == "all"}
    folders = [*own.get("LD_LIBRARY_PATH", "").split(":"), LIBRARIES]
    # Not NVIDIA_VISIBLE_DEVICES=all, which gives every GPU to a pod that asked for none.
    added = {
        "LD_LIBRARY_PATH": ":".join(filter(None, dict.fromkeys(folders))),
        "NVIDIA_DRIVER_CAPABILITIES": own.get("NVIDIA_DRIVER_CAPABILITIES") or "compute,utility",
    }
    kept = [each for each in envs if each.name not in added or each.stage != "all"]
    return kept + [BentoEnvSchema(name=name, value=value) for name, value in added.items()]
