import time
from types import SimpleNamespace

import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from okazu.api import auth
from okazu.api.auth import Allowance, RequireKey
from okazu.generation import RequestError
from okazu.settings import Rate, load_settings
from tests.harness.commands import okazu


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
