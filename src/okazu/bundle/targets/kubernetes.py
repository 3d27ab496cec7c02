"""Kubernetes: a Deployment with probes and a drain, scaled on the depth of its queue."""

from typing import Any

from okazu.bundle.targets.order import DRAIN_SECONDS, KEY, PORT, USER, Order, Plan, yaml_text

_UNLISTED_SECONDS = 10
"""For which a stopping pod still takes requests, while the Service learns of it."""


def plan(order: Order) -> Plan:
    labels = {"app.kubernetes.io/name": order.name}
    selector = {"selector": {"matchLabels": labels}}
    key = {"name": order.secret or order.name, "key": KEY}

    def resource(version: str, kind: str, spec: dict[str, Any]) -> dict[str, Any]:
        metadata = {"name": order.name, "labels": labels}
        return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}

    # No `replicas`: each apply would undo the autoscaler's count.
    deployment = selector | {
        "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
        "progressDeadlineSeconds": 600 + order.needs.start_seconds,
        "template": {"metadata": {"labels": labels}, "spec": _pod(order, key)},
    }
    service = {"selector": labels, "ports": [{"name": "http", "port": PORT, "targetPort": "http"}]}
    # An entry of its own, because OKAZU_API_KEY may hold several keys.
    authorization = {"credentials": key | {"key": "METRICS_KEY"}}
    scraping = {"port": "http", "interval": "15s", "authorization": authorization}
    files = {
        "okazu.yaml": yaml_text(
            resource("apps/v1", "Deployment", deployment),
            resource("v1", "Service", service),
            resource("policy/v1", "PodDisruptionBudget", selector | {"maxUnavailable": 1}),
            resource("autoscaling/v2", "HorizontalPodAutoscaler", _scaling(order)),
        ),
        "monitor.yaml": yaml_text(
            resource(
                "monitoring.coreos.com/v1",
                "PodMonitor",
                selector | {"podMetricsEndpoints": [scraping]},
            )
        ),
    }
    steps = (
        f"kubectl create secret generic {key['name']} --from-literal={KEY}=KEY1,KEY2 "
        "--from-literal=METRICS_KEY=KEY2\n"
        "kubectl apply -f okazu.yaml\n"
        "kubectl apply -f monitor.yaml  # to scale, with Prometheus Operator and prometheus-adapter"
    )
    return Plan(files, steps)


def _pod(order: Order, key: dict[str, str]) -> dict[str, Any]:
    needs = order.needs
    limits: dict[str, object] = {"cpu": needs.cores, "memory": f"{needs.memory_gib}Gi"}
    container: dict[str, Any] = {
        "name": "okazu",
        "image": order.image,
        "ports": [{"name": "http", "containerPort": PORT}],
        "env": [{"name": KEY, "valueFrom": {"secretKeyRef": key}}],
        "resources": {"requests": limits, "limits": limits},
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
    }
    if needs.gpus:
        limits["nvidia.com/gpu"] = needs.gpus
        container["volumeMounts"] = [{"name": "shm", "mountPath": "/dev/shm"}]
        pod["volumes"] = [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}]
        pod["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists"}]
    return pod


def _probe(path: str, period: int, failures: int) -> dict[str, object]:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _scaling(order: Order) -> dict[str, Any]:
    target = {"type": "AverageValue", "averageValue": str(max(1, order.needs.concurrency // 2))}
    return {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": order.name},
        "minReplicas": order.replicas,
        "maxReplicas": order.max_replicas,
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
