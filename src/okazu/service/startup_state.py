"""What the deployment hook prepared, for the worker. Another process may rewrite the lock."""

import atexit
import os
import tempfile
from pathlib import Path

from okazu.settings import Settings
from okazu.store.lock import Lock

_FILE = "_OKAZU_SERVED"


def hand_over(served: Lock) -> None:
    handle, os.environ[_FILE] = tempfile.mkstemp(prefix="okazu-", suffix=".json")
    atexit.register(Path(os.environ[_FILE]).unlink, missing_ok=True)
    with os.fdopen(handle, "w", encoding="utf-8") as file:
        file.write(served.text())


def handed_over(project: Path, settings: Settings) -> Lock:
    if (name := os.environ.get(_FILE)) and Path(name).exists():
        return Lock.read(Path(name), fix="Start the service again.")
    return Lock.of(project).select(settings.models)
