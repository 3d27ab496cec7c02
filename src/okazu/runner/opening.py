"""The one way to get a runner: for the worker, Ray, `okazu.LLM`, `batch` and `verify`."""

import sys
from typing import Literal

from okazu.host.hardware import Hardware
from okazu.runner.runner import Runner
from okazu.settings import Settings
from okazu.store.entries import Store
from okazu.store.lock import Lock
from okazu.store.shared import Storage

Role = Literal["server", "local", "check"]
"""A local runner's caller would rather wait than fail. A check's engine is never restarted."""
# Their answers come from the project's own versions, and are no traffic to learn from.
_PRIVATE = {"admin_key": (), "storage": None, "capture": None}
_CHANGES: dict[Role, dict[str, object]] = {
    "server": {},
    "local": {**_PRIVATE, "max_queue": 10**6, "queue_timeout": 86400},
    "check": {**_PRIVATE, "max_resident": sys.maxsize},
}


def open_runner(
    lock: Lock,
    settings: Settings,
    role: Role = "server",
    hardware: Hardware | None = None,
    storage: Storage | None = None,
) -> Runner:
    """It starts nothing, and refuses what could not start. OKAZU_STORAGE wins over `storage`."""
    settings = settings.model_copy(update=_CHANGES[role])
    if settings.storage:
        (storage := Storage(settings.storage, lock.project)).check_kind()
    if role == "local":  # A canary is for live traffic.
        lock = lock.with_models(
            {name: model.without_canaries() for name, model in lock.models.items()}
        )
    hardware = hardware or Hardware.detect()
    return Runner(lock, Store.open(), settings, hardware, storage, checking=role == "check")
