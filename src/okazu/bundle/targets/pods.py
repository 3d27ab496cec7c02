"""What the pods of a Deployment and those of KubeRay share: their nodes, volumes and secrets."""

import math
import shlex
from typing import Any

from okazu.bundle.features import CAPTURE, STORAGE, file_name
from okazu.bundle.platforms import ARM
from okazu.bundle.targets.contract import CACHE_VARIABLE, MOUNTS, USER, DeploySpec, yaml_text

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


def cannot_carry(spec: DeploySpec) -> dict[str, str]:
    if spec.features.storage_folder and not spec.claim:
        return {
            "storage": "it is a folder. Give a URL, or a --claim whose `storage` is that folder."
        }
    return {}


def claim_file(spec: DeploySpec) -> dict[str, str]:
    if spec.claim or not _claim(spec):
        return {}
    gib = math.ceil(spec.features.capture_mb / 1000) + (_CACHE_GIB if spec.needs.gpus else 1)
    claim = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": spec.name, "labels": {"app.kubernetes.io/name": spec.name}},
        "spec": {
            "accessModes": ["ReadWriteMany"],
            "resources": {"requests": {"storage": f"{gib}Gi"}},
        },
    }
    return {"claim.yaml": yaml_text(claim)}


def _claim(spec: DeploySpec) -> str | None:
    """The user's, or else one that is written here if the pods cannot do without."""
    return spec.claim or (spec.name if spec.features.capture else None)


def claim_notes(spec: DeploySpec) -> list[str]:
    notes = [_COMPILES_AGAIN] if spec.needs.gpus and not _claim(spec) else []
    if spec.features.capture:
        notes.append(f"To fetch the captured requests, run `kubectl cp POD:{_SHARED}/capture DIR`.")
    if folder := spec.features.storage_folder:
        notes.append(f"{folder} must be the folder `storage` of the claim {spec.claim}.")
    return notes


def first_steps(spec: DeploySpec) -> list[str]:
    """They replace what is there, so that running one again carries a change to the pods."""
    features, create = spec.features, "kubectl create secret generic"
    steps = []
    if files := [f"--from-file={file_name(name)}={path}" for name, path in features.files.items()]:
        steps.append(f"{create} {spec.name}-files {shlex.join(files)} {_APPLY}")
        steps[-1] += "  # again after each change of the keys" if features.keys_file else ""
    if values := [f'--from-literal={name}="${name}"' for name in features.secrets]:
        steps.append(f"{create} {spec.name}-storage {' '.join(values)} {_APPLY}")
    if claim_file(spec):
        steps.append("kubectl apply -f claim.yaml  # needs ReadWriteMany storage")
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


def with_features(pod: dict[str, Any], spec: DeploySpec) -> dict[str, Any]:
    """It adds to the pod, and to its one container."""
    [container] = pod["containers"]
    container["env"] += _variables(spec)
    for path, volume in _volumes(spec).items():
        pod.setdefault("volumes", []).append(volume)
        container.setdefault("volumeMounts", []).append({"name": volume["name"], "mountPath": path})
    if _claim(spec):
        pod["securityContext"] |= {"fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch"}
    return pod


def _variables(spec: DeploySpec) -> list[dict[str, Any]]:
    features = spec.features
    secrets = {name: {"name": f"{spec.name}-storage", "key": name} for name in features.secrets}
    values = features.values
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
