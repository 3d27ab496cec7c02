"""The child process that does whatever needs torch. It starts on first use, and is then reused,
because its imports take longer than converting an adapter does."""

import json
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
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
from okazu.host.child import NO_MEMORY, Child
from okazu.host.gpus import Gpu, read_nvml
from okazu.host.hardware import Hardware
from okazu.host.toolchain import have_bfloat16, triton_obstacle
from okazu.progress import step
from okazu.settings import Settings

Tools = Literal["tools", "transformers", "training"]
"""The environment that a job needs."""

_MAIN = Path(__file__).with_name("jobs") / "main.py"
_MEMORY_FIX = "Stop what else uses the memory, or use a machine that has more."


@dataclass(frozen=True)
class Setup:
    """What a process takes at its start. A job that needs another setup gets another process."""

    tools: Tools
    threads: int
    gpus: tuple[Gpu, ...]


@dataclass(frozen=True)
class Worker:
    setup: Setup
    child: Child
    channel: socket.socket

    def stop(self) -> None:
        self.child.stop()
        self.channel.close()


class JobRunner:
    def __init__(self, settings: Settings, hardware: Hardware) -> None:
        self._settings, self._hardware = settings, hardware
        self._running: Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give back its memory. A later job starts it again."""
        if self._running:
            worker, self._running = self._running, None
            worker.stop()

    def threads(self, declared: int | None) -> int:
        given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return declared or (int(given) if given.isdecimal() else 0) or len(self._hardware.cores)

    def gpus(self, tools: Tools) -> tuple[Gpu, ...]:
        """Those that this environment can use, with what is free on them now."""
        if self._running and self._running.setup.gpus:
            self.close()  # Or the last job's memory would count as another program's.
        hardware = replace(self._hardware, gpus=read_nvml().gpus if self._hardware.gpus else ())
        return gpus_for(getattr(self._settings, f"{tools}_python"), hardware)

    def run(
        self,
        description: str,
        job: str,
        *,
        fix: str,
        memory_fix: str = _MEMORY_FIX,
        tools: Tools = "tools",
        threads: int | None = None,
        gpus: Sequence[Gpu] = (),
        **arguments: object,
    ) -> Any:
        """Call `module.function` of the jobs package, and return what it returns.

        `threads` is what the model's declaration says. The job sees no GPUs but `gpus`.
        """
        worker = self._started(Setup(tools, self.threads(threads), tuple(gpus)))
        child, channel, line = worker.child, worker.channel, ""
        child.lines.clear()
        with (
            step(description, shown=bool(description)) as child.report,
            suppress(ConnectionError),
            channel.makefile() as replies,
        ):
            channel.sendall(json.dumps([job, arguments], default=str).encode() + b"\n")
            line = replies.readline()
        if not line:
            child.wait()
            self.close()
            known = [(NO_MEMORY, f"There is too little memory. {memory_fix}")]
            raise child.failure(f"{description or job} failed", fix, known)
        reply = json.loads(line)
        if "refusal" in reply:
            raise OkazuError(reply["refusal"])
        return reply["result"]

    def _started(self, setup: Setup) -> Worker:
        if not self._running or self._running.setup != setup:
            self.close()
            if setup.tools == "tools":
                python = tools_python(self._settings)
            else:
                find = training_python if setup.tools == "training" else transformers_python
                python = find(self._settings, self._hardware)
            env = ENV | {"OMP_NUM_THREADS": str(setup.threads)} | self._hardware.showing(setup.gpus)
            near, far = socket.socketpair()
            with far:
                command = [python, "-P", _MAIN, far.fileno(), *_hidden_packages(setup.gpus)]
                self._running = Worker(setup, Child(command, env, pass_fds=[far.fileno()]), near)
        return self._running


def _hidden_packages(gpus: Sequence[Gpu]) -> list[str]:
    """Triton needs a compiler, and builds no kernel with bfloat16 for a GPU that lacks it.

    PyTorch, TRL and LLM Compressor use it if it is there, and otherwise do the same in PyTorch.
    """
    return ["triton"] if triton_obstacle() or not have_bfloat16(gpus) else []
