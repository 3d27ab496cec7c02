"""Kubernetes: a Deployment with probes and a drain, scaled on the depth of its queue."""

from typing import Any

from okazu.bundle.targets import pods
from okazu.bundle.targets.contract import (
    ANONYMOUS,
    DRAIN_SECONDS,
    KEY,
    PORT,
    USER,
    DeploySpec,
    Plan,
    Target,
    yaml_text,
)

_UNLISTED_SECONDS = 10
"""For which a stopping pod still takes requests, while the Service learns of it."""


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
    secret = (
        f"kubectl create secret generic {key['name']} --from-literal={KEY}=KEY1,KEY2 "
        "--from-literal=METRICS_KEY=KEY2"
    )
    steps = [
        *([] if spec.is_anonymous else [secret]),
        *pods.first_steps(spec),
        "kubectl apply -f okazu.yaml",
        "kubectl apply -f monitor.yaml  # to scale; needs Prometheus Operator, prometheus-adapter",
    ]
    notes = [*pods.rollout_notes(spec), *pods.claim_notes(spec)]
    return Plan(files | pods.claim_file(spec), steps, notes)


def _pod(spec: DeploySpec, key: dict[str, str]) -> dict[str, Any]:
    needs = spec.needs
    limits: dict[str, object] = {"cpu": needs.cores, "memory": f"{needs.memory_gib}Gi"}
    # With no limit, because a pod that passes one is evicted.
    disk = {"ephemeral-storage": f"{needs.disk_gib}Gi"}
    if needs.gpus:
        limits["nvidia.com/gpu"] = needs.gpus
    keyed = {"name": KEY, "valueFrom": {"secretKeyRef": key}}
    container: dict[str, Any] = {
        "name": "okazu",
        "image": spec.image,
        "ports": [{"name": "http", "containerPort": PORT}],
        "env": [{"name": ANONYMOUS, "value": "1"} if spec.is_anonymous else keyed],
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
        **pods.scheduling(spec.platform, needs.gpus),
    }
    return pods.with_features(pod, spec)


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
    cannot_carry=pods.cannot_carry,
)
