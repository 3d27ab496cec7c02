import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.harness.processes import OKAZU, free_port, is_gone, serving, until

pytestmark = pytest.mark.suite("slow")


@pytest.fixture
def without_nohup():
    usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, usual)


def test_a_hangup_is_a_clean_stop(stub, fake, without_nohup):
    with serving(stub, **fake) as server:
        family = server.family()
        for each in (server.process, server.worker()):  # as when the terminal closes
            each.send_signal(signal.SIGHUP)
        assert server.process.wait(30) == 0
        until(lambda: all(map(is_gone, family)))
        assert "Traceback" not in server.log


@pytest.fixture
def starting(stub, fake):
    process = psutil.Popen(
        [OKAZU, "serve", "--port", str(free_port())],
        cwd=stub,
        env=os.environ | {name: str(value) for name, value in fake.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    yield process
    if process.poll() is None:
        process.kill()


@pytest.mark.parametrize("after", [0, 0.5, 2])
def test_ctrl_c_during_the_start_prints_no_traceback(starting, after):
    # Until Python has read okazu's first line, nothing of okazu's can act.
    maps = Path(f"/proc/{starting.pid}/maps")
    until(lambda: "pydantic" in maps.read_text() or starting.poll() is not None)
    time.sleep(after)
    os.killpg(starting.pid, signal.SIGINT)
    assert "Traceback" not in starting.communicate(timeout=60)[0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_is_not_lost_while_the_worker_is_spawned(starting, number):
    def has_worker():
        with suppress(psutil.NoSuchProcess):
            return any("--service-name" in each.cmdline() for each in starting.children())

    # circus is busy for only a tenth of a second.
    until(lambda: starting.poll() is not None or has_worker(), seconds=120, every=0.005)
    starting.send_signal(number)
    assert "Traceback" not in starting.communicate(timeout=60)[0]
