"""Kubernetes: a Deployment with probes and a drain, scaled on the depth of its queue."""

import math
import shlex
from typing import Any

from okazu.bundle.features import CAPTURE, STORAGE, file_name
from okazu.bundle.platforms import ARM
from okazu.bundle.targets.contract import (
    ANONYMOUS,
    CACHE_VARIABLE,
    DRAIN_SECONDS,
    KEY,
    MOUNTS,
    PORT,
    USER,
    DeploySpec,
    Plan,
    Target,
    yaml_text,
)

_UNLISTED_SECONDS = 10
"""For which a stopping pod still takes requests, while the Service learns of it."""
_STOPS_FIRST = (
    "An update stops a replica to free its GPU, and then starts the new one, so a single replica "
    "is down meanwhile. If the cluster has or can add a GPU, give --spare-gpu to start it first."
)
_STARTS_FIRST = (
    "An update starts a new replica first. With no GPU free, that pod stays Pending and the update "
    "stalls: then run this command again without --spare-gpu."
)
_COMPILES_AGAIN = (
    "Each new pod compiles the engine's kernels again. For pods to share them, give --claim, with "
    "the name of a ReadWriteMany claim."
)
_CACHE_GIB = 10
_SHARED = f"{MOUNTS}/shared"
_APPLY = "--dry-run=client -o yaml | kubectl apply -f -"


def plan(spec: DeploySpec) -> Plan:
    labels = {"app.kubernetes.io/name": spec.name}
    selector = {"selector": {"matchLabels": labels}}
    key = {"name": spec.secret or spec.name, "key": KEY}

    def resource(version: str, kind: str, fields: dict[str, Any]) -> dict[str, Any]:
        metadata = {"name": spec.name, "labels": labels}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": fields}

    rolling = {"maxSurge": int(spec.can_surge), "maxUnavailable": int(not spec.can_surge)}
    # No `replicas`: each apply would undo the autoscaler's count.
    deployment = selector | {
        "strategy": {"rollingUpdate": rolling},
        "progressDeadlineSeconds": 600 + DRAIN_SECONDS + spec.needs.start_seconds,
        "template": {"metadata": {"labels": labels}, "spec": _pod(spec, key)},
    }
    service = {"selector": labels, "ports": [{"name": "http", "port": PORT, "targetPort": "http"}]}
    # An entry of its own, because OKAZU_API_KEY may hold several keys.
    authorization = {"credentials": key | {"key": "METRICS_KEY"}}
    scraping: dict[str, object] = {"port": "http", "interval": "15s"}
    if not spec.is_anonymous:
        scraping["authorization"] = authorization
    files = {
        "okazu.yaml": yaml_text(
            resource("apps/v1", "Deployment", deployment),
            resource("v1", "Service", service),
            resource("policy/v1", "PodDisruptionBudget", selector | {"maxUnavailable": 1}),
            resource("autoscaling/v2", "HorizontalPodAutoscaler", _scaling(spec)),
        ),
        "monitor.yaml": yaml_text(
            resource(
                "monitoring.coreos.com/v1",
                "PodMonitor",
                selector | {"podMetricsEndpoints": [scraping]},
            )
        ),
    }
    if claims := _claim(spec) and not spec.claim:
        gib = math.ceil(spec.features.capture_mb / 1000) + (_CACHE_GIB if spec.needs.gpus else 1)
        room = {"storage": f"{gib}Gi"}
        fields = {"accessModes": ["ReadWriteMany"], "resources": {"requests": room}}
        files["claim.yaml"] = yaml_text(resource("v1", "PersistentVolumeClaim", fields))
    secret = (
        f"kubectl create secret generic {key['name']} --from-literal={KEY}=KEY1,KEY2 "
        "--from-literal=METRICS_KEY=KEY2"
    )
    steps = [
        *([] if spec.is_anonymous else [secret]),
        *_secret_steps(spec),
        *(["kubectl apply -f claim.yaml  # needs ReadWriteMany storage"] if claims else []),
        "kubectl apply -f okazu.yaml",
        "kubectl apply -f monitor.yaml  # to scale; needs Prometheus Operator, prometheus-adapter",
    ]
    return Plan(files, steps, [*rollout_notes(spec), *_claim_notes(spec)])


def cannot_carry(spec: DeploySpec) -> dict[str, str]:
    if spec.features.storage_folder and not spec.claim:
        return {
            "storage": "it is a folder. Give a URL, or a --claim whose `storage` is that folder."
        }
    return {}


def _claim(spec: DeploySpec) -> str | None:
    """The user's, or else one that is written here if the pods cannot do without."""
    return spec.claim or (spec.name if spec.features.capture else None)


def _claim_notes(spec: DeploySpec) -> list[str]:
    notes = [_COMPILES_AGAIN] if spec.needs.gpus and not _claim(spec) else []
    if spec.features.capture:
        notes.append(f"To fetch the captured requests, run `kubectl cp POD:{_SHARED}/capture DIR`.")
    if folder := spec.features.storage_folder:
        notes.append(f"{folder} must be the folder `storage` of the claim {spec.claim}.")
    return notes


def _secret_steps(spec: DeploySpec) -> list[str]:
    """They replace what is there, so that running one again carries a change to the pods."""
    features, create = spec.features, "kubectl create secret generic"
    steps = []
    if files := [f"--from-file={file_name(name)}={path}" for name, path in features.files.items()]:
        steps.append(f"{create} {spec.name}-files {shlex.join(files)} {_APPLY}")
        steps[-1] += "  # again after each change of the keys" if features.keys_file else ""
    if values := [f'--from-literal={name}="${name}"' for name in features.secrets]:
        steps.append(f"{create} {spec.name}-storage {' '.join(values)} {_APPLY}")
    return steps


def rollout_notes(spec: DeploySpec) -> list[str]:
    return [_STARTS_FIRST if spec.spare_gpu else _STOPS_FIRST] if spec.needs.gpus else []


def scheduling(platform: str, gpus: int) -> dict[str, Any]:
    """The fields that put a pod on a node that can run its image."""
    taints = ["nvidia.com/gpu"] if gpus else []
    if platform == ARM:
        taints.append("kubernetes.io/arch")  # GKE taints its Arm nodes.
    tolerations = [{"key": key, "operator": "Exists"} for key in taints]
    selector = {"nodeSelector": {"kubernetes.io/arch": platform.partition("/")[2]}}
    return selector | ({"tolerations": tolerations} if tolerations else {})


def _pod(spec: DeploySpec, key: dict[str, str]) -> dict[str, Any]:
    needs = spec.needs
    limits: dict[str, object] = {"cpu": needs.cores, "memory": f"{needs.memory_gib}Gi"}
    # With no limit, because a pod that passes one is evicted.
    disk = {"ephemeral-storage": f"{needs.disk_gib}Gi"}
    if needs.gpus:
        limits["nvidia.com/gpu"] = needs.gpus
    container: dict[str, Any] = {
        "name": "okazu",
        "image": spec.image,
        "ports": [{"name": "http", "containerPort": PORT}],
        "env": _variables(spec, key),
        "resources": {"requests": limits | disk, "limits": limits},
        "startupProbe": _probe("/readyz", 5, needs.start_seconds // 5 + 1),
        "readinessProbe": _probe("/readyz", 5, 2),
        # Not /readyz: okazu restarts a dead engine itself, and keeps its queue.
        "livenessProbe": _probe("/livez", 10, 6),
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_UNLISTED_SECONDS)]}}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod: dict[str, Any] = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "terminationGracePeriodSeconds": _UNLISTED_SECONDS + DRAIN_SECONDS,
        "containers": [container],
        **scheduling(spec.platform, needs.gpus),
    }
    for path, volume in _volumes(spec).items():
        pod.setdefault("volumes", []).append(volume)
        container.setdefault("volumeMounts", []).append({"name": volume["name"], "mountPath": path})
    if _claim(spec):
        pod["securityContext"] |= {"fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch"}
    return pod


def _variables(spec: DeploySpec, key: dict[str, str]) -> list[dict[str, Any]]:
    features = spec.features
    secrets = {} if spec.is_anonymous else {KEY: key}
    secrets |= {name: {"name": f"{spec.name}-storage", "key": name} for name in features.secrets}
    values = ({ANONYMOUS: "1"} if spec.is_anonymous else {}) | features.values
    values |= {name: f"{MOUNTS}/files/{file_name(name)}" for name in features.files}
    if features.capture:
        values[CAPTURE] = f"{_SHARED}/capture"
    if features.storage_folder:
        values[STORAGE] = f"{_SHARED}/storage"
    if spec.needs.gpus:
        values[CACHE_VARIABLE] = f"{_SHARED}/cache"
    return [
        *({"name": name, "valueFrom": {"secretKeyRef": ref}} for name, ref in secrets.items()),
        *({"name": name, "value": value.replace("$", "$$")} for name, value in values.items()),
    ]


def _volumes(spec: DeploySpec) -> dict[str, dict[str, Any]]:
    """By where each is mounted."""
    volumes: dict[str, dict[str, Any]] = {}
    if spec.needs.gpus:
        volumes["/dev/shm"] = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}
    if claim := _claim(spec):
        volumes[_SHARED] = {"name": "shared", "persistentVolumeClaim": {"claimName": claim}}
    elif spec.needs.gpus:  # A container that restarts still finds what it compiled.
        volumes[_SHARED] = {"name": "shared", "emptyDir": {}}
    if spec.features.files:  # As a folder, since a subPath never follows a change.
        secret = {"secretName": f"{spec.name}-files"}
        volumes[f"{MOUNTS}/files"] = {"name": "files", "secret": secret}
    return volumes


def _probe(path: str, period: int, failures: int) -> dict[str, object]:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _scaling(spec: DeploySpec) -> dict[str, Any]:
    target = {"type": "AverageValue", "averageValue": str(max(1, spec.needs.concurrency // 2))}
    return {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": spec.name},
        "minReplicas": spec.replicas,
        "maxReplicas": spec.max_replicas,
        "metrics": [
            {"type": "Pods", "pods": {"metric": {"name": "okazu_queue_depth"}, "target": target}}
        ],
        # An empty queue says nothing of how busy the slots are, so go down by one at a time.
        "behavior": {
            "scaleDown": {
                "stabilizationWindowSeconds": 600,
                "policies": [{"type": "Pods", "value": 1, "periodSeconds": 300}],
            }
        },
    }


TARGET = Target(
    plan,
    ("image", "platform", "max_replicas", "spare_gpu", "secret", "claim"),
    pulls_image=True,
    cannot_carry=cannot_carry,
)
