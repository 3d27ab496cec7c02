"""SkyPilot: a task for `sky launch`, which `sky serve up` takes too."""

import shlex

from okazu.bundle.sizing import gpu_type
from okazu.bundle.targets.order import KEY, PORT, Order, Plan, yaml_text


def plan(order: Order) -> Plan:
    needs = order.needs
    resources: dict[str, object] = {
        "cpus": f"{needs.cores}+",
        "memory": f"{needs.memory_gib}+",
        "disk_size": 100 + needs.disk_gib,  # The clouds' own machine images are large.
        "ports": PORT,
        # Those that rent whole machines, on which Docker runs.
        "any_of": [{"infra": cloud} for cloud in ("aws", "gcp", "azure", "lambda")],
    }
    # Not as `image_id`, which needs an image in which SkyPilot can be root.
    run = ["docker", "run", "--rm", "--init", "-p", f"{PORT}:{PORT}", "-e", KEY]
    if needs.gpus:
        resources["accelerators"] = f"{gpu_type(needs.gpu_gib).skypilot}:{needs.gpus}"
        run += ["--gpus", "all", "--shm-size", "2g"]
    scaling: dict[str, float] = {"min_replicas": order.replicas}
    if order.max_replicas > order.replicas:
        # It scales on requests a second. This takes an answer to last ten seconds.
        rate = needs.concurrency / 10
        scaling |= {"max_replicas": order.max_replicas, "target_qps_per_replica": rate}
    task = {
        "name": order.name,
        "resources": resources,
        "secrets": {KEY: None},
        "setup": shlex.join(["docker", "pull", order.image]),
        "run": shlex.join([*run, order.image]),
        "service": {
            "readiness_probe": {
                "path": "/readyz",
                "initial_delay_seconds": 1200 + needs.start_seconds,  # with the pull
            },
            "replica_policy": scaling,
        },
    }
    steps = (
        f"{KEY}=... sky launch task.yaml --secret {KEY}    # one machine\n"
        f"{KEY}=... sky serve up task.yaml --secret {KEY}  # or replicas"
    )
    return Plan({"task.yaml": yaml_text(task)}, steps)
