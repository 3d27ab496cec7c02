"""Every private name of BentoML that okazu uses. ruff forbids them anywhere else.

They may move in any release. pyproject.toml allows the patches after the tested version, so that a
user can take a security fix, and a server checks all the names when it starts on one of those.
Each is imported on first use, because most commands need few of them.
"""

import importlib
from importlib.metadata import version
from operator import attrgetter
from pathlib import Path
from typing import Any

from okazu.errors import OkazuError

TESTED_VERSION = "1.4.40"

MODULES = {
    "Service": "_bentoml_sdk",
    "cli": "bentoml_cli.cli",
    "BentoMLContainer": "bentoml._internal.configuration.containers",
    "server_context": "bentoml._internal.context",
    "do_not_track": "bentoml._internal.utils.analytics.usage_stats",
    "join_paths": "bentoml._internal.utils.uri",
    "MODEL_YAML_FILENAME": "bentoml._internal.models.model",
    "ModelInfo": "bentoml._internal.models.model",
    "BentoEnvSchema": "bentoml._internal.bento.build_config",
    "CONTAINER_METADATA": "bentoml._internal.container.frontend.dockerfile",
    "construct_containerfile": "bentoml._internal.container",
    "enable_buildkit": "bentoml._internal.container",
    "CloudClientConfig": "bentoml._internal.cloud.config",
    "AccessLogMiddleware": "bentoml._internal.server.http.access",
    "RunnerTrafficMetricsMiddleware": "bentoml._internal.server.http.instruments",
    "TimeoutMiddleware": "bentoml._internal.server.http.traffic",
    # BentoML's own dependency, not okazu's.
    "OpenTelemetryMiddleware": "opentelemetry.instrumentation.asgi",
}
ATTRIBUTES = {
    "Service": ("_caller_module",),
    "BentoMLContainer": ("model_store.get", "metrics_client.get", "http.host", "http.port"),
    "server_context": ("worker_index",),
    "do_not_track": ("cache_clear",),
    "CloudClientConfig": ("get_config",),
}
"""What okazu uses of those names. Each is checked when its owner is imported."""


class UnsupportedBentoML(OkazuError, ImportError):
    """As an ImportError that names `bentoml`, it gets no traceback from BentoML's commands."""

    def __init__(self, missing: str) -> None:
        super().__init__(
            f"BentoML {version('bentoml')} has no {missing}, which okazu needs. Upgrade okazu, or "
            f'run `pip install "bentoml=={TESTED_VERSION}"`. For an image, then build the Bento '
            "again."
        )
        self.name = "bentoml"


def __getattr__(name: str) -> Any:
    if name not in MODULES:
        raise AttributeError(name)
    path = f"{MODULES[name]}.{name}"
    try:
        found = getattr(importlib.import_module(MODULES[name]), name)
    except (ImportError, AttributeError) as error:
        raise UnsupportedBentoML(f"{path} ({error})") from error
    for attribute in ATTRIBUTES.get(name, ()):
        _attribute(found, path, attribute)
    return found


def check_private_names() -> None:
    """Refuse a BentoML that lacks one. For the tested version, the tests have answered that."""
    if version("bentoml") == TESTED_VERSION:
        return
    for name in MODULES:
        __getattr__(name)
    model_store_folder()
    _metrics_client()
    uses_uv_lock(importlib.import_module("bentoml.images").Image())


def model_store_folder() -> Path:
    store = __getattr__("BentoMLContainer").model_store.get()
    return Path(_attribute(store, "ModelStore", "_path"))


def report_metrics_from_memory() -> None:
    """/metrics then reads prometheus_client's registry, and not its files."""
    _metrics_client().multiproc = False


def uses_uv_lock(image: Any) -> bool:
    return bool(_attribute(image, "Image", "_uv_lock"))


def set_defining_module(service: Any, module: str) -> None:
    """BentoML takes it from the call stack, where a subclass's frames mislead it."""
    service._caller_module = module


def _metrics_client() -> Any:
    client = __getattr__("BentoMLContainer").metrics_client.get()
    _attribute(client, "PrometheusClient", "multiproc")  # To set a missing one raises nothing.
    return client


def _attribute(owner: object, owner_name: str, attribute: str) -> Any:
    try:
        return attrgetter(attribute)(owner)
    except AttributeError as error:
        raise UnsupportedBentoML(f"{owner_name}.{attribute}") from error
