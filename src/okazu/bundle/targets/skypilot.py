"""SkyPilot: a task for `sky launch`, which `sky serve up` takes too."""

import shlex

from okazu.bundle.features import CAPTURE, file_name
from okazu.bundle.payload import LONGEST_ANSWER_SECONDS
from okazu.bundle.platforms import X86
from okazu.bundle.targets.contract import (
    ANONYMOUS,
    CACHE_VARIABLE,
    CACHE_VOLUME,
    DRAIN_SECONDS,
    FOLDER_IS_LOCAL,
    KEY,
    MOUNTS,
    PORT,
    DeploySpec,
    Plan,
    Target,
    yaml_text,
)

# Those that rent whole machines, on which Docker runs.
_CPU_CLOUDS = ("aws", "gcp", "azure", "lambda")
# vLLM needs a driver for CUDA 13, and SkyPilot has no such machine image for Azure.
_GPU_CLOUDS = ("aws", "gcp", "lambda")
_FOLDER = "okazu-mounts"
"""In the home folder of each machine."""
_KEYS_ARE_COPIED = (
    "Each machine gets a copy of the named keys. After a change, run `sky launch` again, or "
    "`sky serve update`: until then, a revoked key still works there."
)
_CAPTURES_STAY = (
    f"Each machine keeps its captured requests in ~/{_FOLDER}/capture, and they are lost with it. "
    "`sky serve` removes machines by itself, so to keep them all, use `sky launch`."
)


def plan(spec: DeploySpec) -> Plan:
    needs, features = spec.needs, spec.features
    resources: dict[str, object] = {
        "cpus": f"{needs.cores}+",
        "memory": f"{needs.memory_gib}+",
        "disk_size": 100 + needs.disk_gib,  # The clouds' own machine images are large.
        "ports": PORT,
        "any_of": [{"infra": cloud} for cloud in (_GPU_CLOUDS if needs.gpus else _CPU_CLOUDS)],
    }
    secrets = [*([] if spec.is_anonymous else [KEY]), *features.secrets]
    files = {f"~/{_FOLDER}/{file_name(name)}": str(path) for name, path in features.files.items()}
    if needs.gpus:
        resources["accelerators"] = f"{spec.card.name}:{needs.gpus}"
    scaling: dict[str, float] = {"min_replicas": spec.replicas}
    if spec.max_replicas > spec.replicas:
        # It scales on requests a second. This takes an answer to last ten seconds.
        rate = needs.concurrency / 10
        scaling |= {"max_replicas": spec.max_replicas, "target_qps_per_replica": rate}
    task = {
        "name": spec.name,
        "resources": resources,
        **({"secrets": dict.fromkeys(secrets)} if secrets else {}),
        **({"file_mounts": files} if files else {}),
        # SkyPilot picks x86-64 machines for these resources.
        "setup": shlex.join(["sudo", "docker", "pull", "--platform", X86, spec.image]),
        "run": _run(spec, secrets),
        "service": {
            "readiness_probe": {
                "path": "/readyz",
                "initial_delay_seconds": 1200 + needs.start_seconds,  # with the pull
            },
            "replica_policy": scaling,
            # After its default of 120 s, it sends the request again, and at last fails it.
            "load_balancer": {"stream_timeout_seconds": LONGEST_ANSWER_SECONDS},
        },
    }
    key = "" if spec.is_anonymous else f"{KEY}=... "
    secret = "".join(f" --secret {name}" for name in secrets)
    steps = [
        f"{key}sky launch task.yaml{secret}    # one machine",
        f"{key}sky serve up task.yaml{secret}  # or replicas",
    ]
    notes = [_KEYS_ARE_COPIED] if features.keys_file else []
    notes += [_CAPTURES_STAY] if features.capture else []
    return Plan({"task.yaml": yaml_text(task)}, steps, notes)


def cannot_carry(spec: DeploySpec) -> dict[str, str]:
    return {"storage": FOLDER_IS_LOCAL} if spec.features.storage_folder else {}


def _run(spec: DeploySpec, secrets: list[str]) -> str:
    """Not as `image_id`, which needs an image in which SkyPilot can be root."""
    features = spec.features
    # SkyPilot cannot stop what root runs, so an earlier launch may still hold the port.
    lines = [f"sudo docker rm --force {spec.name} 2>/dev/null || true"]
    # On Lambda the user is not in Docker's group. sudo drops every variable that it is not told of.
    run = ["sudo", *([f"--preserve-env={','.join(secrets)}"] if secrets else []), "docker", "run"]
    run += ["--rm", "--init", "--name", spec.name, "-p", f"{PORT}:{PORT}"]
    run += ["--stop-timeout", str(DRAIN_SECONDS)]
    paths = {name: f"{MOUNTS}/{file_name(name)}" for name in features.files}
    paths |= {CAPTURE: f"{MOUNTS}/capture"} if features.capture else {}
    values = ({ANONYMOUS: "1"} if spec.is_anonymous else {}) | features.values | paths
    if spec.needs.gpus:
        run += ["--gpus", "all", "--shm-size", "2g", "-v", f"okazu-cache:{CACHE_VOLUME}"]
        values[CACHE_VARIABLE] = f"{CACHE_VOLUME}/okazu"
    for variable in (*secrets, *(f"{name}={value}" for name, value in values.items())):
        run += ["-e", variable]
    command = shlex.join(run)
    if paths:
        lines.append(f"mkdir -p ~/{_FOLDER}")
        command += f' --user "$(id -u):$(id -g)" -v ~/{_FOLDER}:{MOUNTS}'
    return "\n".join([*lines, f"{command} {shlex.quote(spec.image)}\n"])


TARGET = Target(plan, ("image", "max_replicas"), pulls_image=True, cannot_carry=cannot_carry)
