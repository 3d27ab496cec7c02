"""Keys, limits and hostile input, on a fake engine where the engine does not matter."""

import asyncio
import io
import json
import random
import socket
import sys
import tarfile

import aiohttp
import httpx
import pytest

from okazu.store.archives import pack
from okazu.store.entries import Store
from okazu.store.lock import Lock
from okazu.store.manifest import RESCALED_FOR, Description
from tests.harness.processes import run, serving, until
from tests.harness.projects import append
from tests.harness.stubs import stub_project
from tests.harness.tools import environment

pytestmark = pytest.mark.suite("slow")
DOORS = {"/", "/playground/"}
OPEN = {"/livez", "/readyz", "/healthz", "/health"}
OPEN |= {"/playground", "/playground/page.css"}
SCRIPTS = "asking card chat compare composer dom feedback images models page saved server"
OPEN |= {f"/playground/{name}.js" for name in SCRIPTS.split()}
KEYS = {"OKAZU_API_KEY": "first-key,second-key", "OKAZU_ADMIN_KEY": "admin-key"}
WALK = """
import json, bentoml
def walk(routes, prefix):
    for route in routes:
        if inner := getattr(route, "routes", None):
            yield from walk(inner, prefix + route.path)
        else:
            yield prefix + route.path_format, sorted(getattr(route, "methods", None) or ["GET"])
print(json.dumps(list(walk(bentoml.load(".").to_asgi().routes, ""))))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, fake):
    project = stub_project(tmp_path_factory.mktemp("guards"))
    method = "\n    @bentoml.task\n    def double(self, x: int) -> int:\n        return 2 * x"
    append(project / "service.py", method)
    with serving(project, **KEYS, **fake) as server:
        server.project = project
        yield server


def growth(server, action):
    """How far the worker's peak memory rises."""
    worker = server.worker()
    with open(f"/proc/{worker.pid}/clear_refs", "w") as file:  # noqa: PTH123
        file.write("5")
    before = worker.memory_info().rss
    action()
    with open(f"/proc/{worker.pid}/status") as file:  # noqa: PTH123
        return next(int(line.split()[1]) for line in file if "VmHWM" in line) * 1024 - before


def test_every_route_of_the_real_app_is_closed_without_its_key(server):
    table = json.loads(
        run(server.project, sys.executable, "-c", WALK, **KEYS).stdout.splitlines()[-1]
    )
    paths = {path for path, _ in table}
    assert paths > OPEN | {"/", "/metrics", "/double/submit", "/admin/entries", "/v1/generate"}
    for path, methods in table:
        other = "first-key" if path.startswith("/admin/") else "admin-key"
        for method in methods:
            route = path.replace("{", "").replace("}", "")
            bare = httpx.request(method, server.url + route, verify=False).status_code
            statuses = bare, server.call(method, route, key=other).status_code
            assert statuses == (307 if path in DOORS else 200 if path in OPEN else 401,) * 2, (
                method,
                path,
            )
    for key, status in (("second-key", 200), ("first", 401), (KEYS["OKAZU_API_KEY"], 401)):
        assert server.call("POST", "/double", {"x": 4}, key=key).status_code == status
    assert not any("-key" in value for value in server.engine().environ().values())


def test_the_log_is_json_with_ids_and_without_prompts_or_keys(server):
    body, headers = {"model": "cron", "prompt": "my secret"}, {"X-Request-ID": "mine-1"}
    reply = server.call("POST", "/generate?key=first-key", body, key="second-key", headers=headers)
    assert reply.headers["X-Request-ID"] == "mine-1" and "my secret" in reply.text
    [line] = until(lambda: [each for each in server.log.splitlines() if "mine-1" in each])
    wanted = {"model": "stub:cron", "status": 200, "key": 2, "completion_tokens": 16}
    assert json.loads(line).items() >= wanted.items()
    assert "secret" not in server.log and "-key" not in server.log
    labels = {"model": "stub", "adapter": "cron"}
    assert server.metric("okazu_completion_tokens_total", **labels) == 16
    for name in ("queue_wait", "time_to_first_token"):
        assert server.metric(f"okazu_{name}_seconds_count", **labels) == 1


@pytest.mark.parametrize("route", ["/v1/completions", "/prompt", "/admin/entries"])
@pytest.mark.parametrize("length", [{}, {"Content-Length": str(2**30)}], ids=["chunked", "sized"])
def test_a_body_of_a_gigabyte_is_refused_early_in_bounded_memory(server, route, length):
    async def send():
        sent = 0

        async def body():
            nonlocal sent
            for sent in range(1024):  # noqa: B007
                yield b"x" * 2**20

        key = "admin-key" if "admin" in route else "first-key"
        headers = {"Authorization": f"Bearer {key}", **length}
        # A kept connection: one that the server closes can be reset before its answer is read.
        async with (
            aiohttp.ClientSession(server.url) as session,
            session.post(route, data=body(), headers=headers) as reply,
        ):
            assert reply.status in (400, 413) and sent < 100

    assert growth(server, lambda: asyncio.run(send())) < 50e6


@pytest.mark.parametrize("key", ["first-key", "wrong"])
def test_a_client_that_never_reads_can_send_only_so_much_of_a_refused_body(server, key):
    head = f"POST /prompt HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 30) as connection:
        connection.sendall(f"{head}Transfer-Encoding: chunked\r\n\r\n".encode())
        with pytest.raises(ConnectionError):
            for _ in range(100):
                connection.sendall(b"100000\r\n" + b"x" * 2**20 + b"\r\n")


def test_deep_json_is_refused(server):
    reply = server.call("POST", "/generate", content=b'{"prompt":' + b"[" * 10**6)
    assert reply.status_code == 400 and "recursion limit" in reply.text


def archive(name, kind=tarfile.REGTYPE, content=b""):
    member, buffer = tarfile.TarInfo(name), io.BytesIO()
    member.type, member.linkname, member.size = kind, "../okazu.json", len(content)
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as tar:
        tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (archive("../a"), "not a plain file"),
        (archive("/a"), "not a plain file"),
        (archive("a", tarfile.SYMTYPE), "not a plain file"),
        (archive("a", tarfile.LNKTYPE), "not a plain file"),
        (archive("a" * 200_000), "header is too long"),
        (archive("okazu.json", content=b"[]"), "no okazu.json"),
    ],
    ids=range(6),
)
def test_an_upload_with_more_than_plain_files_is_refused(server, content, message):
    reply = server.call("POST", "/admin/entries", content=content, key="admin-key")
    assert reply.status_code == 400 and message in reply.text


def in_peft_form(adapter, root):
    def make(draft):
        (draft / "adapter_model.safetensors").write_text("weights")
        return Description(adapter=adapter.adapter.model_copy(update={"format": "peft"}))

    store = Store.open()
    return store.ensure("peft", "adapter", {}, make, parent=store.get(root))


def rescaled_form(adapter):
    def make(draft):
        (draft / "adapter.gguf").write_bytes(adapter.weights.read_bytes())
        return Description(adapter=adapter.adapter)

    return Store.open().ensure("rescaled", "form", {RESCALED_FOR: "another"}, make, parent=adapter)


def test_only_a_whole_entry_for_this_base_and_engine_is_taken(server):
    def put(**body):
        reply = server.call("PUT", "/admin/adapters/new", body, key="admin-key")
        return reply.status_code, reply.text

    def upload(content):
        return server.call("POST", "/admin/entries", content=content, key="admin-key")

    locked, buffer = Lock.of(server.project).models["stub"], io.BytesIO()
    entry = Store.open().get(locked.adapters["cron"].stable.served.tag)
    pack(entry, buffer)
    whole = buffer.getvalue()
    tensor = entry.weights.read_bytes()[-64:]
    assert "does not match its okazu.json" in upload(whole.replace(tensor, tensor[::-1])).text
    other = upload(whole.replace(entry.manifest.root.encode(), b"0" * 64)).json()
    assert "another base" in put(**other)[1]
    assert "other scales" in put(tag=rescaled_form(entry).tag)[1]
    assert "not in the form" in put(tag=in_peft_form(entry, locked.root.tag).tag)[1]
    assert "is not an adapter" in put(tag=locked.served.tag)[1]
    assert put(tag=str(entry.path))[0] == put(tag=entry.tag, source="./cron")[0] == 400
    code = {"output": [{"function": "a.py:f"}], "code": {"a.py:f": "f = str"}}
    assert "is new code" in put(tag=entry.tag, behaviour=code)[1]
    assert "is new code" in put(tag=entry.tag, behaviour={"code": code["code"]})[1]
    assert "not valid Jinja" in put(tag=entry.tag, chat_template="{% if %}")[1]
    assert put(**upload(whole).json())[0] == 200
    assert server.answer("new", "Hi").startswith("upload:")


@pytest.mark.parametrize("count", [3000, pytest.param(100_000, marks=pytest.mark.suite("stress"))])
def test_random_urls_do_not_grow_the_process(server, count):
    draw = random.Random(0)

    async def visit(total):
        async def user(session):
            for _ in range(total // 10):
                start, key = draw.choice(["", "/v1/models"]), draw.choice(["first-key", "no"])
                headers = {"Authorization": f"Bearer {key}"}
                async with session.get(f"{start}/{draw.random()}", headers=headers) as reply:
                    assert reply.status in (401, 404)
                    # Unread, it may reset the connection, which uvicorn then holds for 5 seconds.
                    await reply.read()

        async with aiohttp.ClientSession(server.url) as session:
            await asyncio.gather(*(user(session) for _ in range(10)))

    asyncio.run(visit(1000))
    metrics = len(server.call("GET", "/metrics").text)
    assert growth(server, lambda: asyncio.run(visit(count))) < 3e6
    assert len(server.call("GET", "/metrics").text) < 1.1 * metrics


@pytest.mark.suite("stress")
def test_schemathesis_finds_no_500(project):
    append(project / "models/smollm2-q4.yaml", "context_length: 64")
    with serving(project, "smollm2-q4", OKAZU_ADMIN_KEY="admin-key") as server:
        command = [environment("schemathesis==4.32.5") / "schemathesis", "run", "--seed", 1]
        command += [f"{server.url}/openapi.json", "--checks", "not_a_server_error", "-n", 100]
        command += ["-H", "Authorization: Bearer admin-key", "--request-timeout", 300]
        print(run(project, *command, "--phases", "coverage,fuzzing").stdout)
        assert server.metric("okazu_restarts_total") == 0
        assert server.metric("okazu_completion_tokens_total") > 0
