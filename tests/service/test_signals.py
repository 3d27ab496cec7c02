import os
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.harness.processes import OKAZU, free_port, is_gone, serving, until
from tests.harness.stubs import fake_program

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


def test_a_draining_server_refuses_new_connections_and_answers_those_that_it_took(stub, tmp_path):
    def is_refused():
        try:
            socket.create_connection(address).close()
        except ConnectionError:
            return True
        return False

    slow = {"OKAZU_LLAMA_SERVER": fake_program(tmp_path, FAKE_TOKEN_SECONDS=0.1)}
    with serving(stub, **slow, OKAZU_ENGINE="llamacpp") as server:
        address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
        endless = {"max_tokens": None, "extra_body": {"ignore_eos": True}}
        with server.ask("cron", "Count.", stream=True, **endless) as stream:
            next(stream)
            with socket.create_connection(address) as taken:
                assert server.status("/livez") == 200  # The worker has accepted both by now.
                server.process.terminate()
                until(is_refused, 10)
                taken.sendall(b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n")
                assert taken.recv(100).startswith(b"HTTP/1.1 200")
            assert next(stream) and server.process.poll() is None
        assert server.process.wait(30) == 0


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
