"""The child process that does whatever needs torch. It starts on first use, and is then reused,
because its imports take longer than converting an adapter does."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from okazu.engines.installs.environments import (
    gpus_for,
    tools_python,
    training_python,
    transformers_python,
)
from okazu.engines.transformers import ENV
from okazu.errors import OkazuError
from okazu.host.child import Child
from okazu.host.gpus import Gpu
from okazu.host.hardware import Hardware
from okazu.progress import step
from okazu.settings import Settings

Tools = Literal["tools", "transformers", "training"]
"""The environment that a job needs."""

_MAIN = Path(__file__).with_name("jobs") / "main.py"


class JobRunner:
    def __init__(self, settings: Settings, hardware: Hardware) -> None:
        self._settings, self._hardware = settings, hardware
        self._running: tuple[tuple[Tools, int], Child, socket.socket] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give back its memory. A later job starts it again."""
        if self._running:
            _, child, channel = self._running
            self._running = None
            child.stop()
            channel.close()

    def threads(self, declared: int | None) -> int:
        given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return declared or (int(given) if given.isdecimal() else 0) or len(self._hardware.cores)

    def gpus(self, tools: Tools) -> tuple[Gpu, ...]:
        """Those that the jobs of this environment see."""
        return gpus_for(getattr(self._settings, f"{tools}_python"), self._hardware)

    def run(
        self,
        description: str,
        job: str,
        *,
        fix: str,
        tools: Tools = "tools",
        threads: int | None = None,
        **arguments: object,
    ) -> Any:
        """Call `module.function` of the jobs package, and return what it returns.

        `threads` is what the model's declaration says.
        """
        child, channel = self._started(tools, self.threads(threads))
        child.lines.clear()
        line = ""
        with (
            step(description, shown=bool(description)) as child.report,
            suppress(ConnectionError),
            channel.makefile() as replies,
        ):
            channel.sendall(json.dumps([job, arguments], default=str).encode() + b"\n")
            line = replies.readline()
        if not line:
            child.wait()
            raise child.failure(f"{description or job} failed", fix)
        reply = json.loads(line)
        if "refusal" in reply:
            raise OkazuError(reply["refusal"])
        return reply["result"]

    def _started(self, tools: Tools, threads: int) -> tuple[Child, socket.socket]:
        if not self._running or self._running[0] != (tools, threads):
            self.close()
            if tools == "tools":
                python = tools_python(self._settings)
            else:
                find = training_python if tools == "training" else transformers_python
                python = find(self._settings, self._hardware)
            env = ENV | {"OMP_NUM_THREADS": str(threads)}
            env |= self._hardware.showing(self.gpus(tools))
            near, far = socket.socketpair()
            with far:
                child = Child([python, "-P", _MAIN, far.fileno()], env, pass_fds=[far.fileno()])
            self._running = (tools, threads), child, near
        return self._running[1:]
