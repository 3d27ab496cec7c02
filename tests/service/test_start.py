import socket
import time

import bentoml
import pytest

from tests.harness.hub import hub
from tests.harness.processes import BENTOML, free_port, okazu, refusal, run, serving
from tests.harness.projects import CRON, CRON_PROMPT, append
from tests.harness.stubs import add_adapter

pytestmark = [pytest.mark.usefixtures("on_llamacpp"), pytest.mark.suite("slow")]


@pytest.mark.parametrize("target", [(), ("service:svc",)], ids=["bare", "service:svc"])
def test_plain_bentoml_serve_prepares_what_is_missing(stub, fake, target):
    name = f"added{len(target)}"
    add_adapter(stub, name)
    with serving(stub, *target, program=BENTOML, **fake) as server:
        assert server.answer(name, "Hi").startswith(f"{name}:")
    assert bentoml.models.list(name)


def test_a_second_start_asks_nothing_of_the_network(project):
    okazu(project, "prepare")
    with hub({}) as (url, requests):
        env = dict.fromkeys(
            ["HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], url
        )
        with serving(project, program=BENTOML, BENTOML_DO_NOT_TRACK="", **env) as server:
            assert server.answer("cron", CRON_PROMPT) == CRON
    assert requests == []


def test_a_typo_in_a_declaration_stops_the_start_with_one_message(stub):
    append(stub / "adapters/cron.yaml", "revison: main")
    error = run(
        stub, BENTOML, "serve", "--host", "127.0.0.1", "--port", free_port(), status=1
    ).stderr
    assert error == "Error: adapters/cron.yaml: unknown key revison. Did you mean revision?\n"


def test_a_busy_port_is_reported_before_anything_is_prepared(stub):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for error in (
            refusal(stub, "serve", "--port", port),
            run(stub, BENTOML, "serve", "--host", "127.0.0.1", "--port", port, status=1).stderr,
        ):
            assert f"Port {port} is in use" in error and "another --port" in error
    assert not (stub / "okazu.lock").exists()


def test_an_engine_that_cannot_start_ends_the_service_with_its_cause(project):
    append(project / "models/smollm2.yaml", "engine_args: --no-such-flag")
    done = okazu(project, "serve", "--port", free_port(), status=1)
    assert (done.stdout + done.stderr).count("--no-such-flag") == 1
    assert "Correct engine_args" in done.stdout + done.stderr


def test_an_engine_that_fails_on_an_adapter_never_counts_as_ready(stub, fake):
    with serving(stub, wait=False, FAKE_BAD_ADAPTER=".gguf", **fake) as server:
        while server.process.poll() is None:
            assert server.status("/readyz") != 200
            time.sleep(0.01)
        assert server.process.returncode == 1
        assert "the adapter kernel failed" in server.log
