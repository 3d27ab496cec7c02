"""What must hold on each real engine: live adapters, and recovery from a kill or a freeze."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.api.conftest import served_by
from tests.harness.processes import okazu, until
from tests.harness.projects import CRON, CRON_PROMPT, TICKET, TICKET_PROMPT

ENDLESS = {"max_tokens": 400, "extra_body": {"ignore_eos": True}}


@served_by(vllm="vllm")
def test_an_adapter_is_added_replaced_and_removed_under_load(server):
    project, done = server.project, threading.Event()

    def live(*arguments):
        return okazu(project, "live", *arguments, "--url", server.url, OKAZU_ADMIN_KEY="admin")

    def load():
        answers = []
        while not done.wait(2):
            answers.append(server.answer("cron", CRON_PROMPT))
        return answers

    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(load)
        try:
            (project / "adapters/new.yaml").write_text("base: smollm2\nsource: ./cron")
            live("add", "new")
            assert server.answer("new", CRON_PROMPT) == CRON
            (project / "adapters/new.yaml").write_text("base: smollm2\nsource: ./support")
            live("add", "new")
            assert json.loads(server.answer("new", TICKET_PROMPT)) == TICKET
            assert "category" not in server.answer("smollm2", TICKET_PROMPT, max_tokens=8)
            assert "new" in live("list").stdout
            live("remove", "new")
        finally:
            done.set()
            (project / "adapters/new.yaml").unlink()
    assert set(beside.result()) == {CRON}
    with pytest.raises(openai.NotFoundError):
        server.answer("new", CRON_PROMPT)
    restarts = server.metric("okazu_restarts_total", cause="adapters")
    assert restarts == (2 * server.replicas if server.engine_name == "transformers" else 0)


@served_by(vllm="vllm")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
def test_an_engine_that_dies_or_freezes_mid_stream_recovers(server, number):
    stream = server.ask("smollm2", "Count.", stream=True, **ENDLESS)
    next(stream)
    server.computing().send_signal(number)
    with pytest.raises(openai.APIError, match="stopped before the answer was complete"):
        for chunk in stream:
            assert chunk.choices[0].finish_reason is None
    until(lambda: server.status("/readyz") == 503 or server.engine_name == "llamacpp")
    assert server.answer("cron", CRON_PROMPT) == CRON
    assert server.status("/readyz") == 200
