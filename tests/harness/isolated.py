"""`unshare -rnm python -m tests.harness.isolated PROJECT`: plain `bentoml serve`, with no key.

It has a network of its own with a second address, and a small disk of its own, which then fills.
It prints the replies' statuses as JSON.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

import httpx

from tests.harness.processes import BENTOML, started

SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1
OUTSIDE = "192.0.2.7"

with socket.socket() as control:
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    address = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(OUTSIDE))
    fcntl.ioctl(control, SIOCSIFADDR, address)
project = Path(sys.argv[1])
(home := project.with_name("home")).mkdir()
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", home], check=True)

with (
    redirect_stdout(sys.stderr),
    started(project, [BENTOML, "serve"], 3000, BENTOML_HOME=home) as server,
    httpx.Client(base_url=f"http://{OUTSIDE}:3000", trust_env=False) as outside,
):
    worker, seen = server.worker(), {}
    for path in ("/readyz", "/v1/models", "/metrics"):
        seen[f"outside {path}"] = outside.get(path, headers={"Host": "localhost"}).status_code
    with suppress(OSError):
        (home / "filler").write_bytes(bytes(9 * 2**20))
    for body in ({"prompt": "Hi"}, {}, {"prompt": "Hi", "model": "absent"}):  # each a new series
        seen[f"full {len(body)}"] = server.call("POST", "/prompt", body).status_code
    seen["counted"] = server.metric("bentoml_service_request_total", endpoint="/prompt")
    seen["same worker"] = server.worker() == worker
print(json.dumps(seen))
