"""BentoML's own server with default settings: who gets in, and what cannot take it down."""

import asyncio
import json
import resource
import socket
import sys
from collections import Counter
from contextlib import ExitStack, suppress

import aiohttp
import httpx
import pytest

from tests.harness.processes import BENTOML, free_port, only_error, run, started, until
from tests.harness.projects import ROOT, append
from tests.harness.stubs import stub_project

pytestmark = pytest.mark.suite("slow")
SERVICE = """
import bentoml, okazu

cors = {"enabled": True, "access_control_allow_origins": ["https://app.example"]}

@bentoml.service(service_class=okazu.Service, http={"cors": cors})
class Own:
    pass

svc = Own
"""
GET = b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n"
STALLS = {
    "nothing": b"",
    "half a head": GET,
    "half a second head": GET + b"\r\n" + GET,
    "half an unwanted body": GET + b"Content-Length: 10\r\n\r\nabc",
}
CHAT = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, fake):
    """Its worker has 1 GiB. The stalled connections begin now, so that no test waits for them."""
    project = stub_project(tmp_path_factory.mktemp("defaults"))
    append(project / "models/stub.yaml", "slots: 1")
    (project / "service.py").write_text(SERVICE)
    port, cap = free_port(), f"--data={2**30}"
    command = ["prlimit", cap, BENTOML, "serve", "--host", "127.0.0.1", "--port", port]
    with started(project, command, port, **fake) as server, ExitStack() as stack:
        assert server.worker().rlimit(resource.RLIMIT_DATA)[0] == 2**30
        server.stalled = {name: stack.enter_context(connected(server)) for name in STALLS}
        for name, connection in server.stalled.items():
            connection.sendall(STALLS[name])
        assert server.status("/v1/models") == 200
        for name in ("half a second head", "half an unwanted body"):
            assert b" 200 " in server.stalled[name].recv(10_000)
            server.stalled[name].sendall(b"x")  # This stops uvicorn's own timer.
        yield server


@pytest.fixture
def unharmed(server):
    worker = server.worker()
    yield server
    assert server.answer("stub", "Hi", max_tokens=2) == "base Hi"
    assert server.worker() == worker and "MemoryError" not in server.log


def connected(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 60)


def test_pages_and_proxies_are_refused_but_for_an_origin_that_bentoml_allows(server):
    def status(**headers):
        return server.call("POST", "/prompt", {"prompt": "Hi"}, headers=headers).status_code

    assert status(Origin="https://app.example") == status(Origin=server.url) == 200
    assert status(Origin="https://page.example") == status(Host="page.example") == 403
    assert status(**{"X-Forwarded-For": "192.0.2.7"}) == 401


def test_answers_too_large_for_the_memory_are_refused_at_once(unharmed):
    body = {"messages": [CHAT], "n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 768}
    before = unharmed.metric("okazu_completion_tokens_total")
    reply = unharmed.call("POST", "/v1/chat/completions", body)
    assert reply.status_code == 413 and "lower n, max_tokens or logprobs" in reply.text
    assert unharmed.metric("okazu_completion_tokens_total") == before
    fitting = unharmed.post("/v1/chat/completions", **body | {"max_tokens": 4}).json()
    assert [len(each["logprobs"]["content"]) for each in fitting["choices"]] == [4] * 128


def test_a_stream_that_is_read_may_outgrow_the_memory_and_one_that_is_not_ends(unharmed):
    body = {"prompt": "Hi", "n": 24, "logprobs": 20, "max_tokens": 768, "stream": True}
    assert unharmed.post("/v1/completions", **body).text.endswith("data: [DONE]\n\n")
    with httpx.stream("POST", f"{unharmed.url}/v1/completions", json=body | {"n": 128}) as reply:
        until(lambda: unharmed.metric("okazu_running") + unharmed.metric("okazu_queue_depth") == 0)
        assert unharmed.metric("okazu_completion_tokens_total") < 64 * 768
        assert reply.status_code == 200


@pytest.mark.parametrize(
    ("large", "statuses"),
    [
        ({"messages": [CHAT | {"name": "x" * 8_000_000}]}, {400, 429}),
        ({"messages": [CHAT], "user": "x" * 8_000_000}, {200, 429}),
        ({"messages": [CHAT], "metadata": [[]] * 2_000_000}, {413, 429}),
    ],
    ids=["name", "queued", "tiny values"],
)
def test_two_hundred_bodies_of_8_mb_wait_or_are_refused(unharmed, large, statuses):
    body, seen = json.dumps(large).encode(), Counter()

    async def flood():
        async with aiohttp.ClientSession(
            unharmed.url, connector=aiohttp.TCPConnector(limit=0)
        ) as session:
            holder = asyncio.create_task(session.post("/v1/completions", json={"prompt": "hang"}))
            await asyncio.to_thread(until, lambda: unharmed.metric("okazu_running") == 1)

            async def send():
                async with session.post("/v1/chat/completions", data=body) as reply:
                    seen[reply.status] += 1

            def has_settled():
                return seen.total() + unharmed.metric("okazu_queue_depth") == 200

            sent = asyncio.gather(*(send() for _ in range(200)))
            await asyncio.to_thread(until, has_settled, 120, 0.2)
            holder.cancel()
            await sent

    asyncio.run(flood())
    assert seen.keys() <= statuses and seen[200] < 10, seen


def test_a_head_without_end_is_refused(unharmed):
    with connected(unharmed) as connection, pytest.raises(ConnectionError):
        connection.sendall(GET + b"Cookie: ")
        for _ in range(100):
            connection.sendall(b"x" * 2**20)
    assert unharmed.call("GET", "/v1/models", headers={"Cookie": "x" * 60_000}).is_success


def test_other_machines_are_refused_and_a_full_disk_stops_nothing(stub, fake):
    command = ["unshare", "-rnm", sys.executable, "-m", "tests.harness.isolated", stub]
    assert json.loads(run(ROOT, *command, **fake).stdout) == {
        "outside /readyz": 200,
        "outside /v1/models": 401,
        "outside /metrics": 401,
        "full 0": 400,
        "full 1": 200,
        "full 2": 404,
        "counted": 3,
        "same worker": True,
    }


def test_plain_bentoml_serve_does_not_start_with_an_empty_key(stub):
    command = [BENTOML, "serve", "--host", "127.0.0.1", "--port", free_port()]
    done = run(stub, *command, status=1, OKAZU_API_KEY="")
    assert "OKAZU_API_KEY is set, but empty" in only_error(done.stderr)


@pytest.mark.parametrize("name", STALLS)
def test_a_stalled_connection_is_closed(server, name):
    with suppress(ConnectionResetError):
        while server.stalled[name].recv(10_000):  # It raises TimeoutError if it stays open.
            pass
