import signal
from pathlib import Path

import httpx
import openai
import pytest

from tests.harness.processes import is_gone, serving, until
from tests.harness.projects import CRON, CRON_PROMPT, append, example_project

pytestmark = [pytest.mark.usefixtures("on_llamacpp"), pytest.mark.suite("slow")]
ENDLESS = {"max_tokens": None, "extra_body": {"ignore_eos": True}}


class TestOneServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory, entries):
        """With one slot, in which an endless answer would take minutes."""
        project = example_project(tmp_path_factory.mktemp("running"))
        append(project / "models/smollm2-q8.yaml", "slots: 1\ncontext_length: 8192")
        with serving(project, "smollm2-q8") as server:
            yield server

    def test_the_service_is_small_and_has_no_torch(self, server):
        assert server.answer("cron", CRON_PROMPT) == CRON
        [worker] = server.process.children()
        for process in (server.process, worker):
            assert process.memory_info().rss < 200e6
            assert "torch" not in Path(f"/proc/{process.pid}/maps").read_text()

    def test_the_engine_listens_on_a_private_socket_only(self, server):
        assert server.engine().net_connections("inet") == []
        command = server.engine().cmdline()
        assert Path(command[command.index("--host") + 1]).parent.stat().st_mode & 0o077 == 0

    def test_a_disconnect_frees_the_slot(self, server):
        with server.ask("support", "Count.", stream=True, **ENDLESS) as stream:
            next(stream)
        with pytest.raises(openai.APITimeoutError):
            server.ask("support", "Count.", timeout=1, **ENDLESS)
        assert server.answer("cron", CRON_PROMPT, timeout=30) == CRON

    def test_a_killed_engine_fails_its_stream_and_comes_back_for_the_queue(self, server):
        stream = server.ask("support", "Count.", stream=True, **ENDLESS)
        next(stream)
        server.engine().kill()
        with pytest.raises(openai.APIError, match="stopped before the answer was complete"):
            list(stream)
        assert server.answer("cron", CRON_PROMPT) == CRON
        assert httpx.get(f"{server.url}/readyz").status_code == 200


def test_sigterm_lets_an_answer_in_flight_finish(project):
    with serving(project, "smollm2-q8") as server:
        stream = server.ask("cron", "Count.", stream=True, **ENDLESS | {"max_tokens": 150})
        next(stream)
        server.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(30) == 0


def assert_nothing_is_left_after(number, server):
    family = server.family()
    assert len(family) >= 4
    server.process.send_signal(number)
    until(lambda: all(map(is_gone, family)))


def test_an_interrupted_service_leaves_no_worker_or_engine(stub, fake):
    with serving(stub, **fake) as server:
        assert_nothing_is_left_after(signal.SIGINT, server)


@pytest.mark.parametrize(
    "engine", ["llamacpp", pytest.param("vllm", marks=pytest.mark.suite("vllm"))]
)
def test_a_killed_service_leaves_no_worker_or_engine(project, engine):
    with serving(project, "--engine", engine) as server:
        assert_nothing_is_left_after(signal.SIGKILL, server)
