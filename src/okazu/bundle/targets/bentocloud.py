"""BentoCloud: a config for `bentoml deploy`. The Bento's own resources pick the instance type."""

from typing import Any

import bentoml
from bentoml.exceptions import CloudRESTApiClientError, NotFound

from okazu.bentoml_internals import CloudClientConfig
from okazu.bundle.building import bentoml_errors
from okazu.bundle.payload import LONGEST_ANSWER_SECONDS
from okazu.bundle.targets.contract import DeploySpec, Plan, Target, yaml_text
from okazu.errors import OkazuError

_FILE = "deployment.yaml"


def plan(spec: DeploySpec) -> Plan:
    steps = [
        "bentoml cloud login",
        f"bentoml deploy -f {_FILE}             # the first time",
        # Not `apply`, which updates only if the file names the deployment's cluster.
        f"bentoml deployment update -f {_FILE}  # after that",
    ]
    return Plan({_FILE: yaml_text(_config(spec, spec.cluster))}, steps)


def deploy(spec: DeploySpec) -> str | None:
    """Push the Bento, and create or replace its deployment."""
    if not _is_logged_in():
        return None
    with bentoml_errors("Check `bentoml cloud current-context`, and the config."):
        current = _current_cluster(spec)
        if current and not spec.is_named:
            raise OkazuError(
                f"BentoCloud already has a deployment {spec.name}. To replace it, give --name "
                f"{spec.name}. To keep it, give another --name."
            )
        deployment = bentoml.deployment.apply(config_dict=_config(spec, current or spec.cluster))
    return f"Follow it at {deployment.admin_console}"


def _config(spec: DeploySpec, cluster: str | None) -> dict[str, Any]:
    """With no cluster, BentoCloud takes the account's default one."""
    traffic = {"concurrency": spec.needs.concurrency, "timeout": LONGEST_ANSWER_SECONDS}
    service = {
        "scaling": {"min_replicas": spec.replicas, "max_replicas": spec.max_replicas},
        "deployment_strategy": "RollingUpdate",
        "cold_start_timeout": spec.needs.start_seconds,
        "config_overrides": {"traffic": traffic},
    }
    return {
        "name": spec.name,
        **({"cluster": cluster} if cluster else {}),
        "bento": spec.bento,
        # Clients send a BentoCloud token as their API key.
        "access_authorization": True,
        "secrets": [spec.secret] if spec.secret else [],
        "services": {spec.service: service},
    }


def _current_cluster(spec: DeploySpec) -> str | None:
    try:
        return str(bentoml.deployment.get(spec.name, spec.cluster).cluster)
    except NotFound:
        return None


def _is_logged_in() -> bool:
    try:
        CloudClientConfig.get_config().get_context()
    except CloudRESTApiClientError:
        return False
    return True


TARGET = Target(plan, ("max_replicas", "secret", "cluster"), deploy=deploy)
