"""Named keys on the real service. To a limited key, another team's adapter does not exist."""

import json
import sys
from pathlib import Path

import bentoml
import pytest

from tests.harness.commands import okazu, refusal
from tests.harness.inprocess import hosting
from tests.harness.processes import run, serving, until
from tests.harness.stubs import add_adapter, stub_project
from tests.service.test_guards import WALK

pytestmark = pytest.mark.suite("slow")
SECRET = "zebra-private"
OWN_METHOD = """
import bentoml, okazu

@bentoml.service(service_class=okazu.Service)
class Own:
    @bentoml.api
    def relay(self, model: str) -> str:
        try:
            return okazu.LLM().generate("Hi", model=model).text
        except okazu.OkazuError as error:
            return str(error)

svc = Own
"""


def new_key(project, name, *options):
    done = okazu(project, "keys", "add", name, *options, OKAZU_KEYS_FILE=project / "keys.json")
    [key] = done.stdout.splitlines()
    return key


@pytest.fixture(scope="module")
def server(tmp_path_factory, fake):
    project = stub_project(tmp_path_factory.mktemp("teams"))
    (project / "service.py").write_text(OWN_METHOD)
    add_adapter(project, SECRET)
    keys = {
        name: new_key(project, name, "--models", own)
        for name, own in (("a", "cron"), ("z", SECRET))
    }
    env = {"OKAZU_KEYS_FILE": project / "keys.json", "OKAZU_CAPTURE": project / "captured"}
    with serving(project, OKAZU_API_KEY="all", OKAZU_ADMIN_KEY="admin", **env, **fake) as server:
        server.project, server.keys = project, keys
        assert complete(server, keys["z"], SECRET).status_code == 200
        yield server


def complete(server, key, model="cron", prompt="Hi"):
    return server.call("POST", "/v1/completions", {"model": model, "prompt": prompt}, key)


def bodies(name):
    """Between them, they get past the checks of every route's fields."""
    chat, named = [{"role": "user", "content": "Hi"}], {"model": name}
    yield from (named | {key: "Hi"} for key in ("prompt", "input"))
    yield from (named | {"messages": chat}, named | {"tokens": [1]}, named, {}, {"prompt": "Hi"})
    yield named | {"query": "Hi", "documents": ["Hi"]}
    yield from ({"adapter_name": name, "prompt": "Hi"}, {"adapter_name": name, "messages": chat})


def test_no_route_shows_a_limited_key_a_trace_of_anothers_adapter(server):
    walked = run(server.project, sys.executable, "-c", WALK, OKAZU_ADMIN_KEY="admin").stdout
    served = set()

    def replies(method, path, name):
        route = (
            path.replace("{name}", name)
            .replace("{name:path}", name)
            .replace("{", "")
            .replace("}", "")
        )
        for body in bodies(name) if method == "POST" else [None]:
            yield server.call(method, route, body, server.keys["a"])

    for path, methods in json.loads(walked.splitlines()[-1]):
        for method in methods:
            for name in (SECRET, f"stub:{SECRET}@1", SECRET[:-1]):
                for reply in replies(method, path, name):
                    assert "zebra" not in reply.text.replace(name, ""), (path, reply.text)
                    assert f"{SECRET}.gguf" not in reply.text
                    version = reply.headers.get("x-okazu-version")
                    assert version in (None, "cron@1"), path
                    served |= (
                        {path} if reply.status_code == 404 and "not served" in reply.text else set()
                    )
    assert served >= {
        "/v1/responses",
        "/v1/messages",
        "/v1/generate",
        "/tokenize",
        "/v1/embeddings",
    }
    assert "not served" in server.call("POST", "/relay", {"model": SECRET}, server.keys["a"]).text
    assert server.call("POST", "/relay", {"model": SECRET}, server.keys["z"]).text.startswith(
        SECRET
    )
    assert complete(server, server.keys["a"], "stub").status_code == 404
    assert SECRET not in server.call("GET", "/metrics", key=server.keys["a"]).text
    assert SECRET in server.call("GET", "/metrics").text


def test_a_new_key_works_at_its_own_rate_until_it_is_revoked(server):
    env = {"OKAZU_KEYS_FILE": server.project / "keys.json"}
    key = new_key(server.project, "Late", "--rate", "2/hour")
    until(lambda: complete(server, key).status_code == 200)
    assert [complete(server, key).status_code for _ in range(2)] == [200, 429]
    assert (
        key not in env["OKAZU_KEYS_FILE"].read_text() + server.log and '"key": "late"' in server.log
    )
    assert "late  all" in okazu(server.project, "keys", "list", **env).stdout
    usage = okazu(
        server.project, "usage", "--json", "--url", server.url, OKAZU_API_KEY="all"
    ).stdout
    counts = {"requests": 2, "errors": 0, "prompt_tokens": 2, "completion_tokens": 32}
    assert {"key": "late", "model": "stub", "adapter": "cron", **counts} in json.loads(usage)
    okazu(server.project, "keys", "revoke", "late", **env)
    until(lambda: complete(server, key).status_code == 401)
    assert "no key named late" in refusal(server.project, "keys", "revoke", "late", **env)


def test_keys_share_no_cached_prompt_and_a_damaged_file_opens_nothing(stub):
    (stub / "models/stub.yaml").write_text("source: ./stub.gguf\nslots: 1")
    first, second = new_key(stub, "first"), new_key(stub, "second")
    with hosting(stub, OKAZU_KEYS_FILE=stub / "keys.json") as server:
        replies = [complete(server, key, prompt="cached?").text for key in (first, first, second)]
        assert ["True" in each for each in replies] == [False, True, False]
        (stub / "keys.json").write_text("{")
        until(lambda: complete(server, first).status_code == 401)
        assert complete(server, "none").status_code == 401


def test_neither_keys_nor_captured_requests_enter_a_bento(server, fake):
    (server.project / "bentofile.yaml").write_text('service: "service:svc"')
    command = [sys.executable, "-m", "okazu", "build", "--json"]
    tag = json.loads(run(server.project, *command, **fake).stdout)["tag"]
    names = {file.name for file in Path(bentoml.get(tag).path).rglob("*")}
    assert "service.py" in names and not {"cron.yaml", "keys.json"} & names
    assert list(server.project.glob("captured/*")) and not any(".jsonl" in each for each in names)
