"""Child processes that cannot outlive this one, and that explain their failures."""

import logging
import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from okazu.errors import DISK_FIX, OkazuError
from okazu.host.tether import GRACE_SECONDS
from okazu.progress import Report, note, step

_log = logging.getLogger("bentoml.okazu")
_TETHER = Path(__file__).with_name("tether.py")
# As ninja, llama-quantize and LLM Compressor print it.
_COUNTER = re.compile(r"[\[(] *(\d+)/ *(\d+)[\])](?: okazu: (.*))?")
_NOTE = "[okazu] "
"""It starts a job's line for the user, which may quote their text, and so goes to no log."""
_PREFIX = re.compile(r"^(\(\w+ pid=\d+\) )?(ERROR [\d:\- ]+\[\S+\] )?")
_CAUSE = re.compile(
    r"^\S*(Error|Exception)\b|^[\w.]+\.(?-i:[A-Z])\w+: |\berror\b|^[\d.]+ E |\u00d7|╰"
    r"|^ *(cause|Caused by): ",
    re.IGNORECASE,
)
_ASIDE = re.compile(r"    |WARNING |W\d{4} ")
# These end a program without a word, so its last lines may have nothing to do with the cause.
_CRASHES = [128 + each for each in (signal.SIGILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE)]

# The service's own settings and secrets are no engine's business, and an engine's own variables
# would change it behind the declaration's back.
_WITHHELD = ("OKAZU_", "LLAMA_ARG_", "LLAMA_API_KEY", "VLLM_API_KEY", "PYTHONPATH", "PYTHONHOME")

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}

Fixes = Sequence[tuple[str, str]]
"""Patterns of a failure's output, each with what to do about it."""

_FIXES: Fixes = (
    # The last is all that llama-quantize says of a failed write.
    ("No space left on device|Disk quota exceeded|iostream error", f"The disk is full. {DISK_FIX}"),
    (
        "contains custom code|trust_remote_code ?=.?True|trust-remote-code",
        "The model needs its own code. Read that code, then set `trust_remote_code: true` in the "
        "model's declaration.",
    ),
)
NO_MEMORY = "out of memory|failed to allocate|can't allocate memory|MemoryError|ALLOC_FAILED"
_ENGINE_FIXES: Fixes = (
    (
        "exceeds available Mamba cache",
        "The GPU has too little memory for that many slots. Lower slots in the model's "
        "declaration.",
    ),
    (
        "Could not find nvcc|No module named 'flashinfer'",
        "This needs FlashInfer and a CUDA toolkit. Set OKAZU_VLLM_PYTHON to an environment that "
        "has both, or remove the option in engine_args that asks for it.",
    ),
    (
        f"{NO_MEMORY}|KV cache (is needed|memory)|Free memory on device",
        "There is too little memory. Lower context_length or slots in the model's declaration, or "
        "serve a quantized variant.",
    ),
    (
        "unrecognized arguments|invalid argument:|error while handling argument|error: argument",
        "Correct engine_args in the model's declaration.",
    ),
)


class Killed(OkazuError):
    """As the system ends a process when memory runs out."""


class Child:
    """A process in a group of its own, whose last lines of output are kept."""

    def __init__(
        self,
        argv: Sequence[object],
        env: Mapping[str, str] | None = None,
        *,
        pass_fds: Sequence[int] = (),
        report: Report | None = None,
    ) -> None:
        inherited = {key: v for key, v in os.environ.items() if not key.startswith(_WITHHELD)}
        watched, held = os.pipe()
        self._held = os.fdopen(held, "wb")
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", _TETHER, str(watched), *map(str, argv)],
                env=inherited | dict(env or {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=(watched, *pass_fds),
                start_new_session=True,
                text=True,
                errors="replace",
            )
        finally:
            os.close(watched)
        self.lines: deque[str] = deque(maxlen=500)
        self.report = report
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def cpu_seconds(self) -> float:
        """Of the command and its own children."""
        total = 0.0
        with suppress(psutil.Error):
            for each in psutil.Process(self._process.pid).children(recursive=True):
                total += sum(each.cpu_times()[:2])
        return total

    def own_memory(self) -> int:
        """The bytes of the command and its own children, without the files that they map."""
        total = 0
        with suppress(psutil.Error):
            for each in psutil.Process(self._process.pid).children(recursive=True):
                total += (found := each.memory_info()).rss - getattr(found, "shared", 0)
        return total

    def wait(self) -> int:
        try:
            return self._process.wait()
        finally:
            self.stop()

    def stop(self) -> None:
        if self._held.closed:
            return
        self._held.close()
        with suppress(subprocess.TimeoutExpired):  # The tether may be frozen too.
            self._process.wait(GRACE_SECONDS + 1)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # what the command left behind
        self._process.wait()
        self._reader.join(timeout=2)

    def failure(self, what: str, fix: str, known: Fixes = _ENGINE_FIXES) -> OkazuError:
        """Stop the process, and say what went wrong in its own words.

        A process that is no engine gives the failures that are `known` of it.
        """
        # A killed command's connections close a moment before the tether has its status.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        status = self._process.returncode
        self.stop()
        if status == 128 + signal.SIGKILL:
            return Killed(f"{what}: it was killed, as happens when memory runs out. {fix}")
        if status in _CRASHES:
            what += f" (it crashed with {signal.Signals(status - 128).name})"
        return explain(what, list(self.lines), fix, known)

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                if self.report and line.startswith(_NOTE):
                    note(line.removeprefix(_NOTE).rstrip())
                elif line := line.rstrip():
                    self.lines.append(line)
                    _log.debug("%s", line)
                    if self.report and (counter := _COUNTER.match(line)):
                        self.report(int(counter[1]), int(counter[2]), counter[3] or "")


def explain(what: str, lines: Sequence[str], fix: str, known: Fixes = ()) -> OkazuError:
    plain = [_PREFIX.sub("", line) for line in lines]
    # The first errors name the cause. The last ones tend to say only that a worker has gone.
    causes = [line for line in plain if _CAUSE.search(line) and not _ASIDE.match(line)]
    shown = "\n".join(f"  {line[:500]}" for line in [*dict.fromkeys(causes)][:4] or plain[-4:])
    fitting = (advice for pattern, advice in (*_FIXES, *known) if re.search(pattern, shown))
    return OkazuError(f"{what}:\n{shown}\n{next(fitting, fix)}")


def output_of(argv: Sequence[object], env: Mapping[str, str] | None = None) -> str:
    """The last of what a command prints, whether it fails or not."""
    child = Child(argv, env)
    child.wait()
    return "\n".join(child.lines)


def torch_instructions(python: Path) -> list[str]:
    """The vector instructions by which this environment's PyTorch picks its kernels."""
    report = "import torch; print('uses', torch.backends.cpu.get_cpu_capability())"
    return re.findall(r"^uses (.+)", output_of([python, "-I", "-c", report]), re.MULTILINE)


def run_tool(
    description: str,
    argv: Sequence[object],
    env: Mapping[str, str] | None = None,
    *,
    fix: str,
    known: Fixes = (),
) -> None:
    """Run a command to its end, with progress shown. `fix` is for a cause that is not `known`."""
    with step(description) as report:
        child = Child(argv, env, report=report)
        if child.wait():
            raise child.failure(f"{description} failed", fix, known)
