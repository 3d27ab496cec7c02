"""`unshare -rn python -m tests.harness.agents PROJECT`: run programs where only loopback exists.

It serves the project on the fake engine, and reads a JSON object of shell scripts from standard
input. Each runs in PROJECT/work, with the server in place of localhost:3000, an empty home, and no
variable but PATH. It prints each one's status and output, and the status of every request.
"""

import fcntl
import json
import logging
import os
import socket
import struct
import subprocess
import sys
import tempfile
from logging.handlers import BufferingHandler
from pathlib import Path

from tests.harness.inprocess import hosting

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def outcome(script, project, url):
    log = logging.getLogger("bentoml.okazu.access")
    log.setLevel(logging.INFO)
    log.handlers = [lines := BufferingHandler(10_000)]
    done = subprocess.run(
        ["sh", "-ec", script.replace("http://localhost:3000", url)],
        cwd=project / "work",
        env={"PATH": os.environ["PATH"], "HOME": tempfile.mkdtemp(dir=project)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    posts = [line.fields["status"] for line in lines.buffer if line.fields["method"] == "POST"]
    return {"status": done.returncode, "answer": done.stdout, "log": done.stderr, "posts": posts}


def main(project):
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))
    scripts = json.load(sys.stdin)
    with hosting(project, OKAZU_API_KEY="made-up") as server:
        found = {name: outcome(script, project, server.url) for name, script in scripts.items()}
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
