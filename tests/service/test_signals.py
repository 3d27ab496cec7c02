import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.harness.processes import OKAZU, free_port, is_gone, serving, until

pytestmark = pytest.mark.whole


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


@pytest.mark.parametrize("after", [0, 0.5, 2])
def test_ctrl_c_during_the_start_prints_no_traceback(stub, fake, after):
    process = subprocess.Popen(
        [OKAZU, "serve", "--port", str(free_port())],
        cwd=stub,
        env=os.environ | {name: str(value) for name, value in fake.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    # Until Python has read okazu's first line, nothing of okazu's can act.
    until(
        lambda: (
            "pydantic" in Path(f"/proc/{process.pid}/maps").read_text()
            or process.poll() is not None
        )
    )
    time.sleep(after)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[0]
