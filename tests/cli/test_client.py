"""`query`, `chat` and `live` on the fake engine, which answers with its weights' name."""

import json
import socket

import pytest

from tests.harness.commands import okazu, refusal
from tests.harness.inprocess import hosting
from tests.harness.stubs import add_adapter, stub_project, write_adapter

KEYS = {"OKAZU_API_KEY": "secret", "OKAZU_ADMIN_KEY": "admin"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with hosting(stub_project(tmp_path_factory.mktemp("client")), **KEYS) as server:
        yield server


@pytest.fixture
def env(server, fake):
    return KEYS | fake | {"OKAZU_URL": server.url}


def test_query_reads_its_words_or_an_input_with_a_bom_and_crlf(env):
    query = ["query", "--max-tokens", 3]
    assert okazu(None, *query, "Hi", "there", **env).stdout == "base Hi there.\n"
    assert okazu(None, *query, "--raw", stdin="\ufeffHi\r\n", **env).stdout == "base Hi.\n"


def test_query_says_why_it_got_no_answer(server, env):
    assert "API key is missing" in refusal(None, "query", "Hi", "--url", server.url)
    assert "Did you mean cron?" in refusal(None, "query", "Hi", "-m", "crn", **env)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{silent.getsockname()[1]}"
        assert "Start `okazu serve`" in refusal(None, "query", "Hi", "--url", nobody)


def test_chat_goes_on_after_its_engine_dies(env):
    done = okazu(None, "chat", stdin="die\n/model cron\nHi\n", **env)
    assert "stopped before the answer was complete" in done.stderr
    assert "cron> cron:" in done.stdout


def test_live_adds_replaces_lists_and_removes_an_adapter(server, env):
    def live(*arguments):
        return okazu(server.project, "live", *arguments, **env).stdout

    def served():
        return {each["name"]: each["tag"] for each in json.loads(live("list", "--json"))}

    add_adapter(server.project, "new")
    live("add", "new")
    first = served()["new"]
    assert server.answer("new", "Hi").startswith(first)
    write_adapter(server.project / "adapters/new.gguf", seed=1)
    said, second = live("add", "NEW"), served()["new"]
    assert second != first and second in said and server.answer("new", "Hi").startswith(second)
    live("remove", "new")
    assert served().keys() == {"cron", "support"}
    assert "No adapter new" in refusal(None, "live", "remove", "new", **env)
    assert "missing or wrong" in refusal(None, "live", "list", **env | {"OKAZU_ADMIN_KEY": "no"})
