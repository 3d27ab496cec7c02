"""Overload, faults and changing adapters, on a fake engine that names the weights that it used."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from okazu.store.lock import Lock
from tests.harness.processes import free_port, okazu, refusal, serving, until
from tests.harness.projects import append


def test_past_the_queue_its_deadline_or_a_rate_the_answer_is_429_or_503(project, fake):
    append(project / "models/smollm2.yaml", "slots: 1")
    limits = {"OKAZU_MAX_QUEUE": 1, "OKAZU_QUEUE_TIMEOUT": 2, "OKAZU_RATE_LIMIT": "4 per hour"}
    with (
        serving(project, FAKE_TOKEN_SECONDS=0.1, **limits, **fake) as server,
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
        assert server.answer("smollm2", "Hi", max_tokens=2) == "base Hi"
        assert refused() == (429, "rate_limit_exceeded")
        assert server.metric("okazu_errors_total", code="queue_timeout") == 1
        assert server.call("GET", "/admin/adapters").status_code == 404


def test_a_client_that_does_not_read_holds_no_slot(project, fake):
    append(project / "models/smollm2.yaml", "slots: 1")
    body = b'{"prompt": "Hi", "max_tokens": 50000, "stream": true}'
    with serving(project, **fake) as server, socket.socket() as idle:
        idle.connect(("127.0.0.1", httpx.URL(server.url).port))
        idle.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b"
            % (len(body), body)
        )
        until(lambda: server.metric("okazu_requests_total") == 1)
        assert server.answer("smollm2", "Hi", max_tokens=2) == "base Hi"


def test_one_models_hang_or_crash_stops_no_other_and_its_queue_survives(project, fake):
    append(project / "models/smollm2-q4.yaml", "slots: 1")
    options = {"OKAZU_HANG_TIMEOUT": 2, "FAKE_TOKEN_SECONDS": 0.01, **fake}
    with (
        serving(project, "smollm2-q4", "smollm2-q8", **options) as server,
        ThreadPoolExecutor() as pool,
    ):
        hung = pool.submit(server.answer, "smollm2-q4", "hang")
        until(lambda: server.metric("okazu_running") == 1)
        queued = pool.submit(server.answer, "smollm2-q4", "next", max_tokens=2)
        assert server.answer("smollm2-q8", "other", max_tokens=2) == "base other"
        assert not hung.done()
        assert hung.exception().status_code == 503 and queued.result() == "base next"
        assert server.metric("okazu_restarts_total", model="smollm2-q4", cause="hung") == 1
        with pytest.raises(openai.InternalServerError, match="stopped before"):
            server.answer("smollm2-q4", "die")
        until(lambda: server.status("/readyz") == 503)  # It waits a second, this time.
        assert server.answer("smollm2-q8", "other", max_tokens=2) == "base other"
        assert server.answer("smollm2-q4:cron", "again").startswith("cron.gguf:")


@pytest.mark.parametrize("route", ["/v1/completions", "/generate", "/completion"])
def test_no_cut_off_stream_looks_complete(project, fake, route):
    body = {"prompt": "Hi", "max_tokens": 1000, "stream": True}
    with (
        serving(project, FAKE_TOKEN_SECONDS=0.05, **fake) as server,
        httpx.stream("POST", server.url + route, json=body) as reply,
    ):
        lines, aborted = [], False
        server.engine().kill()
        try:
            lines.extend(filter(None, reply.iter_lines()))
        except httpx.RemoteProtocolError:
            aborted = True
    assert "engine_stopped" in lines[-1] and aborted == (route != "/v1/completions")


def test_models_that_cannot_fit_together_are_refused_at_start(project):
    for name in ("q4", "q8"):
        append(project / f"models/smollm2-{name}.yaml", "slots: 1024\ncontext_length: 8192")
    error = refusal(project, "serve", "smollm2-q4", "smollm2-q8", "--port", free_port())
    assert "but may use only" in error and "serve fewer models" in error


def test_adapters_past_the_limit_load_on_demand_and_a_bad_one_fails_alone(project, fake):
    for name in ("a", "b", "c", "zbad"):
        (project / f"adapters/{name}.yaml").write_text("base: smollm2\nsource: ./cron")
    options = {"OKAZU_MAX_RESIDENT": 2, "OKAZU_PATIENCE": 0.2, "FAKE_BAD_ADAPTER": "zbad", **fake}
    with (
        serving(project, FAKE_TOKEN_SECONDS=0.002, **options) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        names = ["a", "b", "c", "cron", "support"] * 4
        answers = pool.map(lambda name: server.answer(name, "Hi"), names)
        assert [answer.partition(".")[0] for answer in answers] == names
        with pytest.raises(openai.InternalServerError, match="could not load the adapter zbad"):
            server.answer("zbad", "Hi")
        assert server.answer("a", "Hi").startswith("a.gguf")
        assert server.metric("okazu_resident_adapters") == 2


@pytest.mark.parametrize(
    ("real", "count"), [(False, 6), pytest.param(True, 50, marks=pytest.mark.full)]
)
def test_replacements_under_load_fail_no_request_and_mix_no_weights(project, fake, real, count):
    okazu(project, "prepare", "smollm2-q8")
    tags = [each.served for each in Lock.of(project).models["smollm2-q8"].adapters.values()]
    env = {} if real else {"FAKE_TOKEN_SECONDS": 0.01, **fake}
    env |= {"OKAZU_ADMIN_KEY": "admin", "OKAZU_PATIENCE": 0.2}
    with serving(project, "smollm2-q8", **env) as server, ThreadPoolExecutor() as pool:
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


def test_a_request_in_flight_ends_on_the_weights_that_it_began_with(project, fake):
    options = {"OKAZU_ADMIN_KEY": "admin", "FAKE_TOKEN_SECONDS": 0.02, **fake}
    with serving(project, **options) as server:
        tag = Lock.of(project).models["smollm2"].adapters["support"].served
        stream = server.ask("cron", "Hi", stream=True, max_tokens=100)
        assert server.call("PUT", "/admin/adapters/cron", {"tag": tag}, key="admin").is_success
        chunks = [chunk.choices[0] for chunk in stream]
        assert chunks[0].delta.content.startswith("cron.gguf") and len(chunks) == 101
        assert server.answer("cron", "Hi").startswith(tag)


def test_a_change_that_was_overtaken_does_not_take_effect(project, fake):
    options = {"OKAZU_ADMIN_KEY": "admin", "FAKE_TOKEN_SECONDS": 0.02, **fake}
    with serving(project, **options) as server, ThreadPoolExecutor() as pool:
        body = {"tag": Lock.of(project).models["smollm2"].adapters["support"].served}
        with server.ask("support", "Hi", stream=True, max_tokens=2000):
            slow = pool.submit(server.call, "PUT", "/admin/adapters/cron", body, key="admin")
            until(lambda: server.metric("okazu_queue_depth") == 1)
            assert server.call("DELETE", "/admin/adapters/cron", key="admin").is_success
        assert slow.result().status_code == 409
        assert "cron" not in [model.id for model in server.client.models.list()]


def test_an_adapter_that_leaves_the_store_fails_alone_after_a_restart(project, fake):
    (project / "adapters/gone.yaml").write_text("base: smollm2\nsource: ./cron")
    with serving(project, **fake) as server:
        okazu(project, "remove", "gone", "--yes")
        with pytest.raises(openai.InternalServerError):
            server.answer("smollm2", "die")
        assert server.answer("cron", "Hi").startswith("cron.gguf")
        with pytest.raises(openai.InternalServerError, match="could not load the adapter gone"):
            server.answer("gone", "Hi")
        assert server.metric("okazu_restarts_total") == 1
