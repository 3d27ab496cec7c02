"""PyTorch's imports take longer than most work on a tiny model, so its processes are used again."""

import atexit
import json
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from okazu.engines import transformers
from okazu.engines.installs.environments import tools_python
from okazu.errors import OkazuError
from okazu.host.hardware import Hardware
from okazu.prepare.job_runner import JobRunner
from okazu.settings import load_settings

_IDLE = {}


class WarmJobs(JobRunner):
    """For commands in the tests' own process. A job's process waits for the next command."""

    def run(self, *arguments, **options):
        try:
            return super().run(*arguments, **options)
        except OkazuError:
            raise
        except BaseException:  # After a test's time limit, the reply must not reach the next test.
            super().close()
            raise

    def close(self):
        # One on a GPU would hold its memory. Another takes the place of any that waits.
        if self._running and not self._running.setup.gpus:
            key = self._key(self._running.setup)
            _IDLE[key], self._running = self._running, _IDLE.get(key)
        super().close()

    def _started(self, setup):
        if not self._running or self._running.setup != setup:
            self.close()
            self._running = _IDLE.pop(self._key(setup), None)
            if self._running and not self._running.child.running:
                super().close()
        return super()._started(setup)

    def _key(self, setup):
        """Another process is needed where what it reads at its start differs."""
        own = {name: text for name, text in os.environ.items() if name.startswith("HF_")}
        python = getattr(self._settings, f"{setup.tools}_python")
        return setup, self._settings.home, python, frozenset(own.items())


@cache
def _worker(python):
    log = tempfile.TemporaryFile("w+")  # noqa: SIM115
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    command = [python, "-P", Path(__file__).with_name("torch_worker.py")]
    process = subprocess.Popen(command, env=os.environ | transformers.ENV, text=True, **pipes)
    atexit.register(process.communicate)
    return process, log


def with_torch(script, *arguments, stdin="", quantizers=False):
    """What one of the harness's `torch_*.py` prints."""
    settings = load_settings()
    python = (
        transformers.install(settings, Hardware.detect()) if quantizers else tools_python(settings)
    )
    process, log = _worker(python)
    asked = [[Path(__file__).with_name(script), *arguments], stdin]
    try:
        print(json.dumps(asked, default=str), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            log.seek(0)
            pytest.fail(log.read()[-5000:])
    except BaseException:  # After a test's time limit, the reply must not reach the next test.
        process.kill()
        _worker.cache_clear()
        raise
    return json.loads(line)
