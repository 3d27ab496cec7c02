"""Answer jobs on a socket, one JSON line each: `main.py FD [PACKAGE TO HIDE...]`.

Any failure but a refusal ends the process, and its output then tells the cause.
"""

import importlib
import importlib.util
import json
import os
import socket
import sys
import tempfile
from pathlib import Path

PACKAGE = "okazu_jobs"


def main() -> None:
    sys.modules.update(dict.fromkeys(sys.argv[2:]))  # type: ignore[arg-type]
    # Load this folder alone. With okazu's parent folder on the path, okazu's own dependencies
    # would stand in for this environment's.
    spec = importlib.util.spec_from_file_location(PACKAGE, Path(__file__).with_name("__init__.py"))
    assert spec and spec.loader
    jobs = sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(jobs)
    os.chdir(tempfile.gettempdir())  # Some libraries write logs wherever they stand.
    channel = socket.socket(fileno=int(sys.argv[1]))
    for line in channel.makefile():
        job, arguments = json.loads(line)
        module, function = job.split(".")
        run = getattr(importlib.import_module(f"{PACKAGE}.{module}"), function)
        try:
            reply = {"result": run(**arguments)}
        except jobs.Refusal as refusal:
            reply = {"refusal": str(refusal)}
        channel.sendall(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    main()
