"""BentoCloud: a config for `bentoml deploy`. The Bento's own resources pick the instance type."""

from okazu.bundle.payload import LONGEST_ANSWER_SECONDS
from okazu.bundle.targets.order import Order, Plan, yaml_text

CONFIG = "deployment.yaml"


def plan(order: Order) -> Plan:
    traffic = {"concurrency": order.needs.concurrency, "timeout": LONGEST_ANSWER_SECONDS}
    service = {
        "scaling": {"min_replicas": order.replicas, "max_replicas": order.max_replicas},
        "deployment_strategy": "RollingUpdate",
        "cold_start_timeout": order.needs.start_seconds,
        "config_overrides": {"traffic": traffic},
    }
    config = {
        "name": order.name,
        "bento": order.bento,
        # Clients send a BentoCloud token as their API key.
        "access_authorization": True,
        "secrets": [order.secret] if order.secret else [],
        "services": {order.service: service},
    }
    return Plan({CONFIG: yaml_text(config)}, f"bentoml cloud login\nbentoml deploy -f {CONFIG}")
