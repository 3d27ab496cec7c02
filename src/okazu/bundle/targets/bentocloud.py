"""BentoCloud: a config for `bentoml deploy`. The Bento's own resources pick the instance type."""

import shlex
from http import HTTPStatus
from typing import Any

import bentoml
from bentoml.cloud import BentoCloudClient
from bentoml.exceptions import CloudRESTApiClientError, NotFound

from okazu.bentoml_internals import CloudClientConfig
from okazu.bundle.building import bentoml_errors
from okazu.bundle.features import file_name
from okazu.bundle.payload import LONGEST_ANSWER_SECONDS
from okazu.bundle.targets.contract import FOLDER_IS_LOCAL, DeploySpec, Plan, Target, yaml_text
from okazu.errors import OkazuError

_FILE = "deployment.yaml"
_FILES = "/home/bentoml/okazu-files"
"""BentoCloud mounts a secret only within BENTOML_HOME."""
_TWO_KEYS = (
    "Clients send their named key as X-API-Key, beside the BentoCloud token. The replicas get a "
    "copy of the keys, so deploy again after each change."
)


def plan(spec: DeploySpec) -> Plan:
    steps = [
        "bentoml cloud login",
        *_secret_steps(spec),
        f"bentoml deploy -f {_FILE}             # the first time",
        # Not `apply`, which updates only if the file names the deployment's cluster.
        f"bentoml deployment update -f {_FILE}  # after that",
    ]
    return Plan({_FILE: yaml_text(_config(spec, spec.cluster))}, steps, _notes(spec))


def _notes(spec: DeploySpec) -> list[str]:
    notes = [_TWO_KEYS] if spec.features.keys_file else []
    if spec.gpu:
        notes.append(
            f"BentoCloud picks the machine by the Bento. To get the {spec.gpu.name}, give the "
            "deployment an instance type from `bentoml deployment list-instance-types`."
        )
    return notes


def cannot_carry(spec: DeploySpec) -> dict[str, str]:
    reasons = {"storage": FOLDER_IS_LOCAL} if spec.features.storage_folder else {}
    if spec.features.capture:
        reasons["capture"] = "BentoCloud gives them no folder that lasts. Use another target."
    return reasons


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
        _put_secrets(spec, current or spec.cluster)
        deployment = bentoml.deployment.apply(config_dict=_config(spec, current or spec.cluster))
    return "\n".join([f"Follow it at {deployment.admin_console}", *_notes(spec)])


def _secrets(spec: DeploySpec) -> dict[str, str]:
    """The name of each secret that the features need, by its type."""
    names = {"mountfile": f"{spec.name}-files"} if spec.features.files else {}
    return names | ({"env": f"{spec.name}-storage"} if spec.features.secrets else {})


def _secret_steps(spec: DeploySpec) -> list[str]:
    files = [f"{file_name(name)}=@{path}" for name, path in spec.features.files.items()]
    arguments = {
        "mountfile": shlex.join(["--type", "file", "--path", _FILES, *files]),
        "env": " ".join(f'{name}="${name}"' for name in spec.features.secrets),
    }
    cluster = f" --cluster {shlex.quote(spec.cluster)}" if spec.cluster else ""
    return [
        f"bentoml secret create {name}{cluster} {arguments[kind]}  # to change it: secret apply"
        for kind, name in _secrets(spec).items()
    ]


def _put_secrets(spec: DeploySpec, cluster: str | None) -> None:
    features = spec.features
    items = {
        "mountfile": [(file_name(name), path.read_text()) for name, path in features.files.items()],
        "env": [(name, features.value_of(name)) for name in features.secrets],
    }
    for kind, name in _secrets(spec).items():
        secrets = BentoCloudClient.for_context().secret
        put = secrets.update if _has_secret(name, cluster) else secrets.create
        path = _FILES if kind == "mountfile" else None
        put(name, kind, cluster, path=path, key_vals=items[kind], stage="runtime")


def _config(spec: DeploySpec, cluster: str | None) -> dict[str, Any]:
    """With no cluster, BentoCloud takes the account's default one."""
    traffic = {"concurrency": spec.needs.concurrency, "timeout": LONGEST_ANSWER_SECONDS}
    service: dict[str, Any] = {
        "scaling": {"min_replicas": spec.replicas, "max_replicas": spec.max_replicas},
        "deployment_strategy": "RollingUpdate",
        "cold_start_timeout": spec.needs.start_seconds,
        "config_overrides": {"traffic": traffic},
    }
    paths = {name: f"{_FILES}/{file_name(name)}" for name in spec.features.files}
    # On the service, because BentoML puts the Bento's own envs in place of the deployment's.
    if values := spec.features.values | paths:
        service["envs"] = [{"name": name, "value": value} for name, value in values.items()]
    return {
        "name": spec.name,
        **({"cluster": cluster} if cluster else {}),
        "bento": spec.bento,
        # Clients send a BentoCloud token as their API key.
        "access_authorization": True,
        "secrets": [*filter(None, [spec.secret]), *_secrets(spec).values()],
        "services": {spec.service: service},
    }


def _has_secret(name: str, cluster: str | None) -> bool:
    try:
        BentoCloudClient.for_context().secret.get(name, cluster)
    except CloudRESTApiClientError as error:
        if error.error_code != HTTPStatus.NOT_FOUND and "record not found" not in str(error):
            raise
        return False
    return True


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


TARGET = Target(
    plan, ("max_replicas", "secret", "cluster"), deploy=deploy, cannot_carry=cannot_carry
)
