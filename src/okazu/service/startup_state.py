"""What the deployment hook prepared, for the worker. Another process may rewrite the lock."""

import atexit
import os
import tempfile
from pathlib import Path

from okazu.errors import OkazuError
from okazu.store.lock import Lock

_FILE = "_OKAZU_SERVED"


def hand_over(served: Lock) -> None:
    handle, os.environ[_FILE] = tempfile.mkstemp(prefix="okazu-", suffix=".json")
    atexit.register(Path(os.environ[_FILE]).unlink, missing_ok=True)
    with os.fdopen(handle, "w", encoding="utf-8") as file:
        file.write(served.text())


def handed_over() -> Lock:
    if not (file := Path(os.environ.get(_FILE, ""))).is_file():
        raise OkazuError(
            "The worker lacks what the service prepared at its start. Start the service again, "
            "with `okazu serve` or `bentoml serve`."
        )
    return Lock.read(file, fix="Start the service again.")
