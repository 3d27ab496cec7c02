"""What a running server shows of its versions, and of shared storage."""

import shutil
import threading
import time
from functools import partial

import pytest

from okazu.cluster.metrics import cluster_metrics
from okazu.runner import following
from okazu.store.shared import Storage
from tests.harness import commands
from tests.harness.inprocess import hosting
from tests.harness.processes import samples_in, total, until
from tests.harness.stubs import add_adapter, write_model
from tests.project.conftest import next_version, version

ADMIN = {"OKAZU_ADMIN_KEY": "admin"}
TIMES = ("queue_wait", "time_to_first_token", "request_duration", "time_per_output_token")


@pytest.fixture
def storage(tmp_path):
    (tmp_path / "storage").mkdir()
    return {"OKAZU_STORAGE": str(tmp_path / "storage"), "FAKE_PATCHED": 1}


def by_version(server, name):
    samples = (each for each in server.samples(name) if each.labels["adapter"] == "cron")
    return {each.labels["version"]: each.value for each in samples}


def test_a_canary_has_its_own_counts_and_times_without_its_test_request(okazu, stub):
    okazu("rollback", "cron")
    with hosting(stub, FAKE_PATCHED=1, **ADMIN) as server:
        okazu("promote", "cron@2", "--share", "25%", OKAZU_URL=server.url, **ADMIN)
        for name in ("cron@1", "cron@1", "cron@2"):
            server.ask(name, "Hi", max_tokens=3)
        server.call("POST", "/v1/completions", {"model": "cron@2", "prompt": "word " * 100_000})
        found = partial(by_version, server)
        assert found("okazu_traffic_share") == {"cron@1": 0.75, "cron@2": 0.25}
        assert found("okazu_requests_total") == {"cron@1": 2, "cron@2": 2}
        assert found("okazu_errors_total") == {"cron@2": 1}
        assert found("okazu_completion_tokens_total") == {"cron@1": 6, "cron@2": 3}
        for name in TIMES:
            assert found(f"okazu_{name}_seconds_count") == {"cron@1": 2, "cron@2": 1}
        # As Ray's gateway shows them, with a refusal of its own.
        page = cluster_metrics({"r": server.runner.metrics()}, {}, {("stub:cron", "queue_full"): 1})
    errors = samples_in(page, "okazu_errors_total")
    assert total(errors, replica="r", version="cron@2") == total(errors, replica="gateway") == 1


def test_the_series_stop_growing_as_versions_come_and_go(okazu, stub):
    with hosting(stub, FAKE_PATCHED=1, **ADMIN) as server:
        body, sizes = {"tag": server.runner.routes.get("cron").tag}, []
        for number in range(3, 23):
            given = body | {"number": number}
            server.call("PUT", "/admin/adapters/cron", given, "admin").raise_for_status()
            assert version(server) == f"cron@{number}"
            sizes.append(server.call("GET", "/metrics").text.count("\n"))
        assert len(set(sizes[10:])) == 1
        assert server.metric("okazu_key_requests_total", adapter="cron") == 20
        server.call("DELETE", "/admin/adapters/cron", key="admin").raise_for_status()
        assert "cron@" not in server.call("GET", "/metrics").text


def test_a_filter_that_holds_the_answer_back_does_not_hide_the_engines_pace(home, stub):
    (stub / "adapters/whole.py").write_text("def keep(text):\n    return text")
    add_adapter(stub, "held", "output:\n  - function: whole.py:keep")
    with hosting(stub, FAKE_TOKEN_SECONDS=0.05) as server:
        server.ask("held", "Hi", max_tokens=21, n=2)
        server.ask("held", "Hi", max_tokens=1)
        per_token, whole = (f"okazu_{name}_seconds" for name in TIMES[:1:-1])
        assert server.metric(f"{per_token}_count") == server.metric(f"{whole}_count") == 2
        assert server.metric(f"{per_token}_bucket", le="0.0025") == 0
        assert server.metric(f"{whole}_sum") > 10 * server.metric(f"{per_token}_sum")


def test_a_promotion_for_other_base_weights_is_not_passed_over_in_silence(
    okazu, stub, storage, caplog
):
    replica = shutil.copytree(stub, stub.parent / "replica")
    with hosting(replica, **storage, **ADMIN) as server:
        write_model(stub / "models/stub.gguf", layers=3)
        next_version(okazu, stub, 3)
        okazu("promote", "cron@3", **storage)
        until(lambda: server.metric("okazu_storage_behind"))
        assert server.metric("okazu_storage_unapplied", adapter="cron") == 1
        said = okazu("live", "list", "--url", server.url, **ADMIN).stderr
        assert "other weights of stub" in said and "other weights of stub" in caplog.text
        assert version(server) == "cron@2"
        commands.okazu(
            replica,
            "promote",
            "cron@1",
            OKAZU_ENGINE="llamacpp",
            **storage,
            OKAZU_LLAMA_SERVER=server.runner.settings.llama_server,
        )
        until(lambda: version(server) == "cron@1" and not server.samples("okazu_storage_unapplied"))


def test_a_storage_that_hangs_is_said_again_and_again(okazu, stub, storage, monkeypatch, caplog):
    last_read, back = "okazu_storage_last_read_timestamp_seconds", threading.Event()
    with hosting(stub, **storage, **ADMIN) as server:
        with monkeypatch.context() as patch:
            patch.setattr(following, "_LISTING_SECONDS", 0.05)
            patch.setattr(following, "_MOST_RETRY_POLLS", 3)
            patch.setattr(Storage, "mark", lambda _: back.wait())
            until(lambda: caplog.text.count("Shared storage gave no answer") > 1)
            away = time.time()
            assert 0 < server.metric(last_read) < away and not server.metric("okazu_storage_up")
            said = okazu("live", "list", "--url", server.url, **ADMIN).stderr
            assert "cannot read shared storage" in said
        back.set()
        until(lambda: server.metric(last_read) > away)


def test_a_promotion_that_no_server_follows_says_so(okazu, stub, storage):
    assert "No server has yet noted" in okazu("promote", "cron@1", **storage).stderr
    with hosting(stub, **storage):
        assert "No server" not in okazu("promote", "cron@2", **storage).stderr
