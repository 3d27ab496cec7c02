"""Ray Serve: one application, as a config for `serve deploy` and as a KubeRay RayService."""

import math
import os
from typing import Any

from okazu.bundle.targets.order import (
    CARRIED,
    DRAIN_SECONDS,
    KEY,
    PORT,
    USER,
    Order,
    Plan,
    yaml_text,
)
from okazu.settings import load_settings

VERSION = "2.61.0"
GATEWAY, REPLICA = "gateway", "replica"
# Even with its reports off, a head node reports that they are off, unless it has no URL for it.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
_BUSY = 0.7
"""The share of its slots in use above which a replica gets company."""
_RAYS_OWN_GIB = 2

_DOCKERFILE = """\
FROM {image}
USER root
# KubeRay starts Ray from a login shell, which resets PATH, and probes it with wget.
RUN apt-get update -q && apt-get install -qy --no-install-recommends wget \\
    && uv pip install --no-cache "ray[serve]=={version}" \\
    && ln -s /app/.venv/bin/ray /usr/local/bin/ray
USER {user}
# Without this file, a head node asks the clouds' metadata addresses where it is.
RUN echo '{{}}' > ~/ray_bootstrap_config.yaml
ENV PYTHONPATH=/home/bentoml/bento/src
ENTRYPOINT []
"""


def plan(order: Order) -> Plan:
    options = deployments(order, surge=False)
    config = {
        "proxy_location": "HeadOnly",
        "http_options": {"host": order.host, "port": order.port},
        "applications": [_application(order, options)],
    }
    secret, image = order.secret or order.name, _with_ray(order.image)
    files = {
        "serve.yaml": yaml_text(config),
        "rayservice.yaml": yaml_text(_service(order, image, secret)),
        "Dockerfile": _DOCKERFILE.format(image=order.image, version=VERSION, user=USER),
    }
    steps = (
        f"serve deploy serve.yaml  # on a cluster whose head was started with {KEY}\n"
        "# or, with KubeRay:\n"
        f"docker build -t {image} . && docker push {image}\n"
        f"kubectl create secret generic {secret} --from-literal={KEY}=KEY\n"
        "kubectl apply -f rayservice.yaml"
    )
    return Plan(files, steps)


def arguments(order: Order) -> dict[str, Any]:
    """For `okazu:ray_application`. Written configs hold these names."""
    assert order.export
    given = {name: os.environ.get(f"OKAZU_{name}".upper()) for name in CARRIED}
    settings = {name: value for name, value in given.items() if value}
    return {"bento": order.export.url, "digest": order.export.digest, "settings": settings}


def deployments(order: Order, *, surge: bool) -> dict[str, dict[str, Any]]:
    """With `surge`, an update starts a new replica before it stops an old one."""
    needs = order.needs
    both = {
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "logging_config": {"enable_access_log": False},
    }
    # On the head, so that the loss of any other node takes only that node's requests.
    on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
    gateway = {"max_ongoing_requests": 10**6, "max_surge_percent": 100, "num_replicas": 1}
    replica = {
        # A replica takes no more than it can run. Past that, an adapter spills to another.
        "max_ongoing_requests": needs.concurrency,
        "max_queued_requests": load_settings().max_queue,
        "max_surge_percent": 20 if surge else 0,
        "health_check_period_s": 3,
        "max_constructor_retry_count": 3,
        "autoscaling_config": {
            "min_replicas": order.replicas,
            "max_replicas": order.max_replicas,
            "target_ongoing_requests": math.ceil(_BUSY * needs.concurrency),
        },
        # One actor has all the GPUs, because vLLM's own workers share them out.
        "ray_actor_options": {
            "num_cpus": needs.cores,
            "num_gpus": needs.gpus,
            "memory": needs.memory_gib * 2**30,
        },
    }
    return {GATEWAY: gateway | {"ray_actor_options": on_head} | both, REPLICA: replica | both}


def _application(order: Order, options: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {
        "name": order.name,
        "import_path": "okazu:ray_application",
        "args": arguments(order),
        "deployments": [{"name": name, **each} for name, each in options.items()],
    }


def _with_ray(image: str) -> str:
    name = image.partition("@")[0]
    return f"{name}-ray" if ":" in name.rpartition("/")[2] else f"{name}:ray"


def _service(order: Order, image: str, secret: str) -> dict[str, Any]:
    needs = order.needs
    config = {
        "proxy_location": "HeadOnly",
        "http_options": {"host": "0.0.0.0", "port": PORT},
        "applications": [_application(order, deployments(order, surge=True))],
    }

    def pod(cores: int, gib: int, gpus: int = 0, **fields: object) -> dict[str, Any]:
        limits = {"cpu": cores, "memory": f"{gib}Gi"} | ({"nvidia.com/gpu": gpus} if gpus else {})
        container = {
            "name": "ray",
            "image": image,
            "env": [{"name": name, "value": value} for name, value in QUIET.items()],
            "envFrom": [{"secretRef": {"name": secret}}],
            "resources": {"requests": limits, "limits": limits},
        }
        spec = {
            "enableServiceLinks": False,
            "securityContext": {"runAsNonRoot": True, "runAsUser": USER, "runAsGroup": USER},
            "terminationGracePeriodSeconds": DRAIN_SECONDS,
            "containers": [container | fields],
        }
        tolerations = [{"key": "nvidia.com/gpu", "operator": "Exists"}]
        return {"spec": spec | ({"tolerations": tolerations} if gpus else {})}

    ports = {"gcs-server": 6379, "dashboard": 8265, "serve": PORT}
    head = pod(2, 6, ports=[{"name": name, "containerPort": at} for name, at in ports.items()])
    workers = {
        "groupName": "replicas",
        "minReplicas": order.replicas,
        "maxReplicas": order.max_replicas + math.ceil(order.max_replicas / 5),
        "rayStartParams": {"object-store-memory": str(2**30)},
        "template": pod(needs.cores, needs.memory_gib + _RAYS_OWN_GIB, needs.gpus),
    }
    cluster = {
        "rayVersion": VERSION,
        "authOptions": {"mode": "token"},  # Ray does not start without one.
        "enableInTreeAutoscaling": True,
        "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": head},
        "workerGroupSpecs": [workers],
    }
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayService",
        "metadata": {"name": order.name},
        "spec": {"serveConfigV2": yaml_text(config), "rayClusterConfig": cluster},
    }
