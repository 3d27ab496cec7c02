"""Shared storage on S3's own protocol: s3fs against moto's server."""

import json
import time

import httpx
import pytest
import s3fs

from okazu.runner import following
from tests.harness.inprocess import hosting
from tests.harness.processes import free_port, started, until
from tests.harness.tools import environment
from tests.project.conftest import version

pytestmark = [pytest.mark.suite("slow"), pytest.mark.usefixtures("home")]


@pytest.fixture
def s3(tmp_path, monkeypatch):
    port, program = free_port(), environment("moto[server]==5.2.7") / "moto_server"
    with started(tmp_path, [program, "-H", "127.0.0.1", "-p", port], port, wait=False) as server:
        until(lambda: server.status("/"))
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
            monkeypatch.setenv(f"AWS_{name}", "test")
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        s3fs.S3FileSystem.clear_instance_cache()
        yield server


def test_an_idle_server_makes_at_most_15_requests_a_minute_and_follows(okazu, stub, s3, caplog):
    def requests_in_60_polls():
        """A poll stands for a second. A slow machine can only make fewer."""
        before, began = s3.log.count("HTTP/1.1"), time.monotonic()
        time.sleep(60 * following.POLL_SECONDS)
        polls = (time.monotonic() - began) / following.POLL_SECONDS
        return (s3.log.count("HTTP/1.1") - before) * 60 / polls

    storage = {"OKAZU_STORAGE": "s3://team/okazu", "FAKE_PATCHED": 1}
    with hosting(stub, **storage) as server:
        assert server.metric("okazu_storage_up") == 0 and "no such folder or bucket" in caplog.text
        httpx.put(f"{s3.url}/team").raise_for_status()
        until(lambda: server.metric("okazu_storage_up"))
        counts = [requests_in_60_polls() for _ in range(2)]
        okazu("promote", "cron@1", **storage)
        until(lambda: version(server) == "cron@1")
        counts += [requests_in_60_polls() for _ in range(2)]
    assert 0 < min(counts) <= max(counts) <= 15


def test_usage_is_the_sum_of_the_replicas(okazu, stub, s3):
    def requests(server):
        rows = json.loads(okazu("usage", "--json", "--url", server.url).stdout)
        return sum(row["requests"] for row in rows)

    httpx.put(f"{s3.url}/team").raise_for_status()
    storage = {"OKAZU_STORAGE": "s3://team/okazu"}
    with hosting(stub, **storage) as one, hosting(stub, **storage) as two:
        for count, server in enumerate((one, two, one, two, two), 1):
            version(server)
            until(lambda count=count: requests(one) == requests(two) == count)
