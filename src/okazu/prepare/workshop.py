"""The child process that does whatever needs torch. It starts on first use, and is then reused,
because its imports take longer than converting an adapter does."""

import json
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from okazu.engines.child import OFFLINE, Child
from okazu.engines.installs.environments import tools_python
from okazu.errors import OkazuError
from okazu.progress import step
from okazu.settings import Settings

_MAIN = Path(__file__).with_name("jobs") / "main.py"


class Workshop:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._child: Child | None = None
        self._near, self._far = socket.socketpair()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.stop()
        self._near.close()
        self._far.close()

    def run(self, description: str, job: str, *, fix: str, **arguments: object) -> Any:
        """Call `module.function` of the jobs package, and return what it returns."""
        if not self._child:
            command = [tools_python(self._settings), "-P", _MAIN, self._far.fileno()]
            self._child = Child(command, OFFLINE, pass_fds=[self._far.fileno()])
            self._far.close()
        self._child.lines.clear()
        line = ""
        with step(description), suppress(ConnectionError), self._near.makefile() as replies:
            self._near.sendall(json.dumps([job, arguments], default=str).encode() + b"\n")
            line = replies.readline()
        if not line:
            self._child.wait()
            raise self._child.failure(f"{description} failed", fix)
        reply = json.loads(line)
        if "refusal" in reply:
            raise OkazuError(reply["refusal"])
        return reply["result"]
