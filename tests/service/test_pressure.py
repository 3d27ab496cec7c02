"""Overload, faults and changing adapters, on a fake engine that names the weights that it used."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import openai
import pytest

from okazu.store.lock import Lock
from tests.harness.commands import okazu
from tests.harness.inprocess import hosting
from tests.harness.processes import free_port, refusal, serving, until
from tests.harness.projects import append
from tests.harness.stubs import add_adapter, write_model

LIVE = {"OKAZU_ADMIN_KEY": "admin", "OKAZU_PATIENCE": 0.2}


def test_past_the_queue_its_deadline_or_a_rate_the_answer_is_429_or_503(stub):
    append(stub / "models/stub.yaml", "slots: 1")
    limits = {"OKAZU_MAX_QUEUE": 1, "OKAZU_QUEUE_TIMEOUT": 1, "OKAZU_RATE_LIMIT": "4 per hour"}
    with (
        hosting(stub, FAKE_TOKEN_SECONDS=0.1, **limits) as server,
        ThreadPoolExecutor() as pool,
    ):

        def refused():
            reply = server.call("POST", "/generate", {"prompt": "Hi"})
            assert int(reply.headers["Retry-After"]) >= 1
            return reply.status_code, reply.json()["error"]["code"]

        with server.ask("cron", "Hi", stream=True, max_tokens=2000):
            waiting = pool.submit(refused)
            until(lambda: server.metric("okazu_queue_depth") == 1)
            assert refused() == (429, "queue_full")
            assert waiting.result() == (503, "queue_timeout")
        assert server.answer("stub", "Hi", max_tokens=2) == "base Hi"
        assert refused() == (429, "rate_limit_exceeded")
        assert server.metric("okazu_errors_total", code="queue_timeout") == 1
        assert server.call("GET", "/admin/adapters").status_code == 404


def test_a_client_that_does_not_read_holds_no_slot(stub):
    append(stub / "models/stub.yaml", "slots: 1")
    body = b'{"prompt": "Hi", "max_tokens": 50000, "stream": true}'
    with hosting(stub) as server, socket.socket() as idle:
        idle.connect(("127.0.0.1", httpx.URL(server.url).port))
        idle.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
            % (len(body), body)
        )
        until(lambda: server.metric("okazu_requests_total") == 1)
        assert server.answer("stub", "Hi", max_tokens=2) == "base Hi"


@pytest.mark.suite("slow")
def test_one_models_hang_or_crash_stops_no_other_and_its_queue_survives(stub):
    append(stub / "models/stub-q4.yaml", "slots: 1")
    options = {"OKAZU_HANG_TIMEOUT": 2, "FAKE_TOKEN_SECONDS": 0.01}
    with (
        hosting(stub, "stub-q4", "stub-q8", **options) as server,
        ThreadPoolExecutor() as pool,
    ):
        hung = pool.submit(server.answer, "stub-q4", "hang")
        until(lambda: server.metric("okazu_running") == 1)
        queued = pool.submit(server.answer, "stub-q4", "next", max_tokens=2)
        assert server.answer("stub-q8", "other", max_tokens=2) == "base other"
        assert not hung.done()
        assert hung.exception().status_code == 503 and queued.result() == "base next"
        assert server.metric("okazu_restarts_total", model="stub-q4", cause="hung") == 1
        with pytest.raises(openai.InternalServerError, match="stopped before"):
            server.answer("stub-q4", "die")
        until(lambda: server.status("/readyz") == 503)  # It waits a second, this time.
        assert server.answer("stub-q8", "other", max_tokens=2) == "base other"
        assert server.answer("stub-q4:cron", "again").startswith("cron:")


@pytest.mark.suite("slow")
def test_no_cut_off_stream_looks_complete(stub, fake):
    """Under BentoML, whose middleware could end a response that okazu aborts."""
    append(stub / "models/stub.yaml", "slots: 3")
    body = {"prompt": "Hi", "max_tokens": 1000, "stream": True}
    with serving(stub, FAKE_TOKEN_SECONDS=0.05, **fake) as server, ExitStack() as stack:
        replies = {
            route: stack.enter_context(httpx.stream("POST", server.url + route, json=body))
            for route in ("/v1/completions", "/generate", "/completion")
        }
        server.engine().kill()
        for route, reply in replies.items():
            lines, aborted = [], False
            try:
                lines.extend(filter(None, reply.iter_lines()))
            except httpx.RemoteProtocolError:
                aborted = True
            assert "engine_stopped" in lines[-1] and aborted == (route != "/v1/completions"), route


@pytest.mark.suite("slow")
def test_models_that_cannot_fit_together_are_refused_at_start(stub, fake):
    write_model(stub / "models/stub.gguf", layers=1000)
    for name, weight_type in (("q4", "q4_0"), ("q8", "q8_0")):
        write_model(stub / f"models/stub-{name}.gguf", weight_type, layers=1000)
        append(stub / f"models/stub-{name}.yaml", "slots: 1024\ncontext_length: 8192")
    error = refusal(stub, "serve", "stub-q4", "stub-q8", "--port", free_port(), **fake)
    assert "but may use only" in error and "serve fewer models" in error


def test_adapters_past_the_limit_load_on_demand_and_a_bad_one_fails_alone(stub):
    for name in ("a", "b", "c", "zbad"):
        add_adapter(stub, name)
    options = {"OKAZU_MAX_RESIDENT": 2, "OKAZU_PATIENCE": 0.2, "FAKE_BAD_ADAPTER": "zbad"}
    with (
        hosting(stub, FAKE_TOKEN_SECONDS=0.002, **options) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        names = ["a", "b", "c", "cron", "support"] * 4
        answers = pool.map(lambda name: server.answer(name, "Hi"), names)
        assert [answer.partition(":")[0] for answer in answers] == names
        with pytest.raises(openai.InternalServerError, match="could not load the adapter zbad"):
            server.answer("zbad", "Hi")
        assert server.answer("a", "Hi").startswith("a:")
        assert server.metric("okazu_resident_adapters") == 2


def assert_replaced_under_load(server, project, model, count):
    tags = [each.stable.served.tag for each in Lock.of(project).models[model].adapters.values()]
    with ThreadPoolExecutor() as pool:
        prompt, done, began, ended = (
            "My kettle leaks on Mondays at 6:30",
            threading.Event(),
            [0],
            [0],
        )
        expected = [server.answer(name, prompt, max_tokens=4) for name in ("cron", "support")]
        assert len(set(expected)) == 2

        def load():
            asked = 0
            while not done.is_set():
                first, answer = ended[0], server.answer("cron", prompt, max_tokens=4)
                # The weights of some version between its sending and its answer.
                assert answer in {expected[each % 2] for each in range(first, began[0] + 1)}
                asked += 1
            return asked

        users = [pool.submit(load) for _ in range(4)]
        try:
            for version in range(1, count + 1):
                began[0] = version
                reply = server.call(
                    "PUT", "/admin/adapters/cron", {"tag": tags[version % 2]}, key="admin"
                )
                assert reply.status_code == 200, reply.text
                ended[0] = version
                assert server.answer("cron", prompt, max_tokens=4) == expected[version % 2]
                assert server.status("/readyz") == 200
        finally:
            done.set()
        assert sum(user.result() for user in users) > count


def test_replacements_under_load_fail_no_request_and_mix_no_weights(stub):
    with hosting(stub, FAKE_TOKEN_SECONDS=0.01, **LIVE) as server:
        assert_replaced_under_load(server, stub, "stub", 6)


@pytest.mark.suite("stress")
def test_fifty_replacements_on_the_real_engine_mix_no_weights(project):
    with serving(project, "smollm2-q8", **LIVE) as server:
        assert_replaced_under_load(server, project, "smollm2-q8", 50)


def test_a_request_in_flight_ends_on_the_weights_that_it_began_with(stub):
    options = {"OKAZU_ADMIN_KEY": "admin", "FAKE_TOKEN_SECONDS": 0.02}
    with hosting(stub, **options) as server:
        tag = Lock.of(stub).models["stub"].adapters["support"].stable.served.tag
        stream = server.ask("cron", "Hi", stream=True, max_tokens=50)
        assert server.call("PUT", "/admin/adapters/cron", {"tag": tag}, key="admin").is_success
        chunks = [chunk.choices[0] for chunk in stream]
        assert chunks[0].delta.content.startswith("cron:") and len(chunks) == 51
        assert server.answer("cron", "Hi").startswith(tag)


def test_a_change_that_was_overtaken_does_not_take_effect(stub):
    options = {"OKAZU_ADMIN_KEY": "admin", "FAKE_TOKEN_SECONDS": 0.02}
    with hosting(stub, **options) as server, ThreadPoolExecutor() as pool:
        body = {"tag": Lock.of(stub).models["stub"].adapters["support"].stable.served.tag}
        with server.ask("support", "Hi", stream=True, max_tokens=2000):
            slow = pool.submit(server.call, "PUT", "/admin/adapters/cron", body, key="admin")
            until(lambda: server.metric("okazu_queue_depth") == 1)
            assert server.call("DELETE", "/admin/adapters/cron", key="admin").is_success
        assert slow.result().status_code == 409
        assert "cron" not in [model.id for model in server.client.models.list()]


def test_an_adapter_that_leaves_the_store_fails_alone_after_a_restart(stub):
    add_adapter(stub, "gone")
    with hosting(stub) as server:
        assert "A running server is using gone" in okazu(stub, "remove", "gone", status=1).stderr
        server.runner.table.store.delete(server.runner.routes.find("gone").tag)
        with pytest.raises(openai.InternalServerError):
            server.answer("stub", "die")
        assert server.answer("cron", "Hi").startswith("cron:")
        with pytest.raises(openai.InternalServerError, match="could not load the adapter gone"):
            server.answer("gone", "Hi")
        assert server.metric("okazu_restarts_total") == 1
