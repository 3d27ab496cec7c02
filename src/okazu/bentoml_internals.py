"""Every private name of BentoML that okazu uses. ruff forbids them anywhere else.

They may move in any release, so pyproject.toml allows only the versions that the tests have passed
on. Each is imported on first use, because most commands need few of them.
"""

import importlib
from pathlib import Path
from typing import Any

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


def __getattr__(name: str) -> Any:
    if name not in MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(MODULES[name]), name)


def model_store_folder() -> Path:
    return Path(__getattr__("BentoMLContainer").model_store.get()._path)


def report_metrics_from_memory() -> None:
    """/metrics then reads prometheus_client's registry, and not its files."""
    __getattr__("BentoMLContainer").metrics_client.get().multiproc = False


def uses_uv_lock(image: Any) -> bool:
    return bool(image._uv_lock)


def set_defining_module(service: Any, module: str) -> None:
    """BentoML takes it from the call stack, where a subclass's frames mislead it."""
    service._caller_module = module
