import asyncio
import time
from types import SimpleNamespace

import httpx
import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from okazu.api import auth
from okazu.api.auth import Allowance, RequireKey
from okazu.generation import RequestError
from okazu.settings import Rate, load_settings
from okazu.store.keys import add_key, revoke_key
from tests.harness.commands import okazu, refusal


def asked(path="/v1/models", client="127.0.0.1", headers=None, **settings):
    app = RequireKey(Response(), load_settings(**settings), "")
    caller = TestClient(app, "http://localhost:3000", client=client and (client, 50000))
    return caller.get(path, headers=headers)


@pytest.mark.parametrize(
    ("client", "headers", "status"),
    [
        ("127.0.0.1", {}, 200),
        ("::1", {"Host": "[::1]:3000"}, 200),
        ("::ffff:127.0.0.1", {"Host": "0.0.0.0:3000"}, 200),
        ("127.0.0.1", {"Host": "App.Localhost", "Origin": "http://app.localhost"}, 200),
        ("127.0.0.1", {"Origin": "http://localhost:3000"}, 200),
        ("192.0.2.7", {}, 401),
        ("::ffff:192.0.2.7", {}, 401),
        (None, {}, 401),
        ("192.0.2.7", {"X-Forwarded-For": "127.0.0.1"}, 401),
        ("127.0.0.1", {"X-Forwarded-For": "127.0.0.1"}, 401),
        ("127.0.0.1", {"Forwarded": "for=192.0.2.7"}, 401),
        ("127.0.0.1", {"X-Real-IP": "192.0.2.7"}, 401),
        ("127.0.0.1", {"Host": "page.example:3000", "Origin": "http://page.example:3000"}, 403),
        ("127.0.0.1", {"Host": "localhost.page.example"}, 403),
        ("127.0.0.1", {"Host": "127.0.0.1.page.example"}, 403),
        ("127.0.0.1", {"Origin": "https://page.example"}, 403),
        ("127.0.0.1", {"Origin": "http://localhost:8080"}, 403),
        ("127.0.0.1", {"Origin": "null"}, 403),
    ],
)
def test_with_no_key_only_this_machines_own_callers_are_answered(client, headers, status):
    reply = asked(client=client, headers=headers)
    assert reply.status_code == status
    assert status == 200 or "OKAZU_" in reply.json()["error"]["message"]
    assert asked("/readyz", client, headers).status_code == 200
    assert asked(client=client, headers=headers, allow_anonymous=True).status_code == 200
    keyed = headers | {"x-api-key": "key"}
    assert asked(client=client, headers=keyed, api_key="key").status_code == 200


def test_a_named_origin_lets_in_its_page_and_no_other_machine():
    page = {"headers": {"Origin": "https://app.example"}, "cors_origins": "https://App.example/"}
    assert asked(**page).status_code == 200
    assert asked(client="192.0.2.7", **page).status_code == 401
    assert asked(**page | {"cors_origins": "https://other.example"}).status_code == 403


def test_an_admin_key_opens_only_its_own_routes_and_anonymous_never_replaces_a_key():
    admin = {"client": "192.0.2.7", "headers": {"x-api-key": "admin"}, "admin_key": "admin"}
    assert asked("/admin/adapters", **admin).status_code == 200
    assert asked(**admin).status_code == 401
    assert asked(api_key="key", allow_anonymous=True).status_code == 401


def test_behind_bentoclouds_gate_no_key_is_needed(monkeypatch):
    monkeypatch.setenv("BENTOCLOUD_DEPLOYMENT_URL", "https://mine.example")
    assert asked(client="192.0.2.7", headers={"Host": "mine.example"}).status_code == 200
    assert asked(client="192.0.2.7", api_key="key").status_code == 401


@pytest.mark.parametrize("name", ["OKAZU_API_KEY", "OKAZU_ADMIN_KEY", "OKAZU_KEYS_FILE"])
def test_an_empty_key_stops_the_start(tmp_path, name):
    assert f"{name} is set, but empty" in refusal(tmp_path, "serve", **{name: ""})


@pytest.mark.anyio
async def test_a_revoked_key_ends_a_request_that_is_no_generation_here(tmp_path):
    """As on Ray's gateway, or in the user's own method."""
    file, began = tmp_path / "keys.json", asyncio.Event()
    headers = {"x-api-key": add_key(file, "team", None, None)}

    async def endless(*_):
        began.set()
        await asyncio.Future()

    transport = httpx.ASGITransport(RequireKey(endless, load_settings(keys_file=file), ""))
    async with httpx.AsyncClient(transport=transport) as client, asyncio.timeout(30):
        reply = asyncio.create_task(client.post("http://localhost/own", headers=headers))
        await began.wait()
        revoke_key(file, "team")
        assert "was revoked" in (await reply).text


def test_a_key_gets_its_rate_and_no_more():
    allowance, rate = Allowance(), Rate(requests=3, seconds=60)
    for key in (1, 1, 1, 2):
        allowance.spend(key, rate, now=0)
    with pytest.raises(RequestError) as caught:
        allowance.spend(1, rate, now=5)
    assert (caught.value.status, caught.value.retry_after) == (429, 15)
    allowance.spend(1, rate, now=20)


def test_each_replica_refuses_a_key_two_seconds_after_it_was_revoked(tmp_path, monkeypatch):
    file, now = tmp_path / "keys.json", time.monotonic()
    monkeypatch.setattr(auth, "time", SimpleNamespace(monotonic=lambda: now))
    key = okazu(tmp_path, "keys", "add", "team", OKAZU_KEYS_FILE=file).stdout.strip()
    settings = load_settings(keys_file=file)
    replicas = [TestClient(RequireKey(Response(), settings, "")) for _ in range(2)]

    def statuses():
        return [each.get("/v1/models", headers={"x-api-key": key}).status_code for each in replicas]

    assert statuses() == [200, 200]
    okazu(tmp_path, "keys", "revoke", "team", OKAZU_KEYS_FILE=file)
    now += 2
    assert statuses() == [401, 401]
