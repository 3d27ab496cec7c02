"""SkyPilot: a task for `sky launch`, which `sky serve up` takes too."""

import shlex

from okazu.bundle.payload import LONGEST_ANSWER_SECONDS
from okazu.bundle.platforms import X86
from okazu.bundle.sizing import gpu_type
from okazu.bundle.targets.contract import ANONYMOUS, KEY, PORT, DeploySpec, Plan, Target, yaml_text

# Those that rent whole machines, on which Docker runs.
_CPU_CLOUDS = ("aws", "gcp", "azure", "lambda")
# vLLM needs a driver for CUDA 13, and SkyPilot has no such machine image for Azure.
_GPU_CLOUDS = ("aws", "gcp", "lambda")
# On Lambda the user is not in Docker's group. sudo drops every variable that it is not told of.
_DOCKER_WITH_KEY = ("sudo", f"--preserve-env={KEY}", "docker")


def plan(spec: DeploySpec) -> Plan:
    needs = spec.needs
    resources: dict[str, object] = {
        "cpus": f"{needs.cores}+",
        "memory": f"{needs.memory_gib}+",
        "disk_size": 100 + needs.disk_gib,  # The clouds' own machine images are large.
        "ports": PORT,
        "any_of": [{"infra": cloud} for cloud in (_GPU_CLOUDS if needs.gpus else _CPU_CLOUDS)],
    }
    # SkyPilot cannot stop what root runs, so an earlier launch may still hold the port.
    clear = f"sudo docker rm --force {spec.name} 2>/dev/null || true"
    # Not as `image_id`, which needs an image in which SkyPilot can be root.
    docker = ("sudo", "docker") if spec.is_anonymous else _DOCKER_WITH_KEY
    run = [*docker, "run", "--rm", "--init", "--name", spec.name]
    run += ["-p", f"{PORT}:{PORT}", "-e", f"{ANONYMOUS}=1" if spec.is_anonymous else KEY]
    if needs.gpus:
        resources["accelerators"] = f"{gpu_type(needs.gpu_gib).skypilot}:{needs.gpus}"
        run += ["--gpus", "all", "--shm-size", "2g"]
    scaling: dict[str, float] = {"min_replicas": spec.replicas}
    if spec.max_replicas > spec.replicas:
        # It scales on requests a second. This takes an answer to last ten seconds.
        rate = needs.concurrency / 10
        scaling |= {"max_replicas": spec.max_replicas, "target_qps_per_replica": rate}
    task = {
        "name": spec.name,
        "resources": resources,
        **({} if spec.is_anonymous else {"secrets": {KEY: None}}),
        # SkyPilot picks x86-64 machines for these resources.
        "setup": shlex.join(["sudo", "docker", "pull", "--platform", X86, spec.image]),
        "run": f"{clear}\n{shlex.join([*run, spec.image])}\n",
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
    key, secret = ("", "") if spec.is_anonymous else (f"{KEY}=... ", f" --secret {KEY}")
    steps = [
        f"{key}sky launch task.yaml{secret}    # one machine",
        f"{key}sky serve up task.yaml{secret}  # or replicas",
    ]
    return Plan({"task.yaml": yaml_text(task)}, steps)


TARGET = Target(plan, ("image", "max_replicas"), pulls_image=True)
