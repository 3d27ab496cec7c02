"""okazu's key goes to okazu's own server, and to no other."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from okazu.cli.home import key_for
from tests.harness.commands import refusal


@pytest.fixture(scope="module")
def other():
    """A server that refuses everyone, and the Authorization headers that it got."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append(self.headers["Authorization"])
            self.send_response(401)
            self.end_headers()
            self.wfile.write(b'{"error": {"message": "No."}}')

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


@pytest.mark.parametrize("command", ["bench", "bench -m a", "query Hi --url", "chat --url"])
def test_another_server_gets_only_the_key_that_is_named_for_it(other, tmp_path, command):
    url, seen = other
    seen.clear()
    command, env = [tmp_path, *command.split(), url], {"OKAZU_API_KEY": "ours", "THEIRS": "theirs"}
    assert "--key-env" in refusal(*command, **env)
    refusal(*command, "--key-env", "THEIRS", **env)
    refusal(*command, OKAZU_URL=url, **env)
    assert "not set" in refusal(*command, "--key-env", "NOBODYS", **env)
    assert seen == [None, "Bearer theirs", "Bearer ours"]


@pytest.mark.parametrize(
    ("url", "is_home"),
    [
        ("localhost:3000/v1/", True),
        ("https://OURS.example:443/llm/v1", True),
        ("http://localhost:8000", False),
        ("http://ours.example/llm", False),
        ("https://ours.example/other/v1", False),
        ("https://ours.example@other.example/llm", False),
        ("http://localhost:port", False),
    ],
)
def test_home_is_one_scheme_host_port_and_path(monkeypatch, url, is_home):
    monkeypatch.setenv("OKAZU_API_KEY", "ours,second")
    monkeypatch.setenv("OKAZU_URL", "https://ours.example/llm")
    assert key_for(url, None) == ("ours" if is_home else None)
