"""Ray Serve: one application, as a config for `serve deploy` and as a KubeRay RayService."""

import math
import os
import shlex
from dataclasses import replace
from typing import Any

from okazu.bundle.features import STORAGE
from okazu.bundle.targets import pods
from okazu.bundle.targets.contract import (
    DRAIN_SECONDS,
    FORWARDED_SETTINGS,
    KEY,
    PORT,
    USER,
    DeploySpec,
    Plan,
    yaml_text,
)
from okazu.engines.vllm.memory import MOST_SLOTS
from okazu.progress import warn
from okazu.settings import load_settings
from okazu.store.shared import EXTRAS

VERSION = "2.61.0"
OPTIONS = (
    "image", "platform", "max_replicas", "spare_gpu", "secret", "claim", "storage", "address",
    "host", "port",
)  # fmt: skip
GATEWAY, REPLICA = "gateway", "replica"
# Even with its reports off, a head node reports that they are off, unless it has no URL for it.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
_BUSY = 0.7
"""The share of its slots in use above which a replica gets company."""
_RAYS_OWN_GIB = 2
_SECOND_CLUSTER = (
    "When the image or a replica's size changes, KubeRay starts a second cluster, which waits for "
    "GPUs of its own. New weights need no new image, so keep the same --image; or first run "
    "`kubectl delete -f rayservice.yaml`."
)
_NO_MOUNT = "KubeRay's pods do not mount {url}. For them, give a URL such as s3://... as --storage."

_DOCKERFILE = """\
FROM {image}
USER root
# KubeRay may start Ray from a login shell, which resets PATH, and probes it with wget.
RUN apt-get update -q && apt-get install -qy --no-install-recommends wget \\
    && uv pip install --no-cache {packages} \\
    && ln -s /app/.venv/bin/ray /usr/local/bin/ray
USER {user}
# Without this file, a head node asks the clouds' metadata addresses where it is.
RUN echo '{{}}' > ~/ray_bootstrap_config.yaml
ENV PYTHONPATH=/home/bentoml/bento/src
ENTRYPOINT []
"""


def plan(spec: DeploySpec) -> Plan:
    assert spec.export
    if spec.own_routes:
        warn(f"Ray serves okazu's routes only, and not {', '.join(spec.own_routes)} of service.py.")
    options, in_pods = deployments(spec, surge=False), spec
    if left_out := pods.cannot_carry(spec):
        in_pods = replace(spec, features=replace(spec.features, storage=None))
    config = {
        "proxy_location": "HeadOnly",
        "http_options": {"host": spec.host, "port": spec.port},
        "applications": [_application(spec, options, arguments(spec))],
    }
    secret, image = spec.secret or spec.name, _with_ray(spec.image)
    protocol, is_url, _ = spec.export.url.partition("://")
    packages = [f"ray[serve]=={VERSION}"]
    packages += [
        extra.requirement
        for extra in EXTRAS
        if protocol in extra.protocols or extra == spec.features.extra
    ]
    files = {
        "serve.yaml": yaml_text(config),
        "rayservice.yaml": yaml_text(_service(in_pods, image, secret)),
        "Dockerfile": _DOCKERFILE.format(
            image=spec.image, packages=shlex.join(packages), user=USER
        ),
        **pods.claim_file(in_pods),
    }
    head = "" if spec.is_anonymous else f"  # on a cluster whose head was started with {KEY}"
    make_secret = f"kubectl create secret generic {secret} --from-literal={KEY}=KEY"
    steps = [
        f"serve deploy serve.yaml{head}",
        "# or, with KubeRay:",
        f"docker build --platform {spec.platform} -t {image} . && docker push {image}",
        *([] if spec.is_anonymous else [make_secret]),
        *pods.first_steps(in_pods),
        "kubectl apply -f rayservice.yaml",
    ]
    notes = [*pods.rollout_notes(spec), _SECOND_CLUSTER] if spec.needs.gpus else []
    notes += pods.claim_notes(in_pods)
    notes += [f"KubeRay's pods do not get {STORAGE}, because {why}" for why in left_out.values()]
    if not is_url:
        notes.append(_NO_MOUNT.format(url=spec.export.url))
    return Plan(files, steps, notes)


def arguments(spec: DeploySpec) -> dict[str, Any]:
    """For `okazu:ray_application`. Written configs hold these names."""
    assert spec.export
    given = {name: os.environ.get(f"OKAZU_{name}".upper()) for name in FORWARDED_SETTINGS}
    settings = {name: value for name, value in given.items() if value}
    if spec.is_anonymous:
        settings["allow_anonymous"] = "1"
    features = spec.features
    paths = {"keys_file": features.keys_file, "capture": features.capture}
    paths["storage"] = features.storage_folder
    settings |= {name: str(path) for name, path in paths.items() if path}
    return {"bento": spec.export.url, "digest": spec.export.digest, "settings": settings}


def deployments(spec: DeploySpec, *, surge: bool) -> dict[str, dict[str, Any]]:
    """With `surge`, an update starts a new replica before it stops an old one."""
    needs = spec.needs
    both = {
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "logging_config": {"enable_access_log": False},
    }
    # On the head, so that the loss of any other node takes only that node's requests.
    on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}
    gateway = {"max_ongoing_requests": 10**6, "max_surge_percent": 100, "num_replicas": 1}
    replica = {
        # A replica takes no more than it can run. Past that, an adapter spills to another. What a
        # GPU can run depends on the card and on the requests, so there the replica itself declines.
        "max_ongoing_requests": max(needs.concurrency, MOST_SLOTS if needs.gpus else 0),
        "max_queued_requests": load_settings().max_queue,
        "max_surge_percent": 20 if surge else 0,
        "health_check_period_s": 3,
        "max_constructor_retry_count": 3,
        "autoscaling_config": {
            "min_replicas": spec.replicas,
            "max_replicas": spec.max_replicas,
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


def _application(
    spec: DeploySpec, options: dict[str, dict[str, Any]], args: dict[str, Any]
) -> dict[str, Any]:
    return {
        "name": spec.name,
        "import_path": "okazu:ray_application",
        "args": args,
        "deployments": [{"name": name, **each} for name, each in options.items()],
    }


def _with_ray(image: str) -> str:
    name = image.partition("@")[0]
    return f"{name}-ray" if ":" in name.rpartition("/")[2] else f"{name}:ray"


def _service(spec: DeploySpec, image: str, secret: str) -> dict[str, Any]:
    needs, args = spec.needs, arguments(spec)
    for name in ("keys_file", "capture", "storage"):  # The pods have them as variables.
        args["settings"].pop(name, None)
    config = {
        # KubeRay sends traffic to every ready worker, and tests readiness on the worker's proxy.
        "proxy_location": "EveryNode",
        "http_options": {"host": "0.0.0.0", "port": PORT},
        "applications": [_application(spec, deployments(spec, surge=spec.can_surge), args)],
    }

    disk = {"ephemeral-storage": f"{needs.disk_gib}Gi"}

    def pod(cores: int, gib: int, gpus: int, ports: dict[str, int]) -> dict[str, Any]:
        limits = {"cpu": cores, "memory": f"{gib}Gi"} | ({"nvidia.com/gpu": gpus} if gpus else {})
        container = {
            "name": "ray",
            "image": image,
            "env": [{"name": name, "value": value} for name, value in QUIET.items()],
            **({} if spec.is_anonymous else {"envFrom": [{"secretRef": {"name": secret}}]}),
            "resources": {"requests": limits | disk, "limits": limits},
            "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        }
        fields = {
            "enableServiceLinks": False,
            "securityContext": {"runAsNonRoot": True, "runAsUser": USER, "runAsGroup": USER},
            "terminationGracePeriodSeconds": DRAIN_SECONDS,
            "containers": [container],
        }
        own = replace(spec, needs=needs.model_copy(update={"gpus": gpus}))
        return {"spec": pods.with_features(fields | pods.scheduling(spec.platform, gpus), own)}

    serving = {"serve": PORT}  # Without a port of this name, KubeRay probes 8000.
    head = pod(2, 6, 0, {"gcs-server": 6379, "dashboard": 8265} | serving)
    surge = math.ceil(spec.max_replicas / 5) if spec.can_surge else 0
    workers = {
        "groupName": "replicas",
        "minReplicas": spec.replicas,
        "maxReplicas": spec.max_replicas + surge,
        "rayStartParams": {"object-store-memory": str(2**30)},
        "template": pod(needs.cores, needs.memory_gib + _RAYS_OWN_GIB, needs.gpus, serving),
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
        "metadata": {"name": spec.name},
        "spec": {"serveConfigV2": yaml_text(config), "rayClusterConfig": cluster},
    }
