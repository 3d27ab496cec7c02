"""`okazu usage` for replicas behind a balancer, where any one of them may get the question."""

import json
import shutil
from datetime import timedelta
from functools import partial

import pytest

from okazu.runner import ledger
from tests.harness.inprocess import hosting
from tests.harness.processes import until
from tests.project.conftest import version


@pytest.fixture
def storage(tmp_path):
    (folder := tmp_path / "storage").mkdir()
    return folder


@pytest.fixture
def replica(okazu, stub, storage):
    return partial(hosting, stub, OKAZU_STORAGE=storage, OKAZU_API_KEY="all")


@pytest.fixture
def usage(okazu):
    def ask(server, key="all"):
        done = okazu("usage", "--json", "--url", server.url, OKAZU_API_KEY=key)
        rows = json.loads(done.stdout)
        return {(row["key"], row["adapter"]): row["requests"] for row in rows}, done.stderr

    return ask


def send(server, count, name="cron"):
    for _ in range(count):
        version(server, name)


def test_each_replica_gives_the_whole_with_those_that_have_stopped(okazu, replica, usage):
    with replica() as one:
        with replica() as two:
            send(one, 2, "cron@1")
            send(two, 3)
            until(lambda: usage(one)[0] == usage(two)[0] == {("1", "cron"): 5})
            send(two, 1)
        found, said = usage(one)
        assert found == {("1", "cron"): 6} and "all replicas" in said
    with replica() as later:
        table = okazu("usage", "--url", later.url, OKAZU_API_KEY="all").stdout
        assert table.splitlines()[1].split() == ["1", "stub", "cron", "6", "0", "6", "6"]


def test_without_shared_storage_it_says_whose_counts_they_are(okazu, stub, usage):
    with hosting(stub, OKAZU_API_KEY="all") as server:
        send(server, 2)
        found, said = usage(server)
        assert "API key is missing or wrong" in okazu("usage", "--url", server.url, status=1).stderr
    assert found == {("1", "cron"): 2} and "one replica alone" in said and "OKAZU_STORAGE" in said


def test_a_limited_key_sees_only_its_own_on_every_replica(okazu, stub, replica, usage):
    keys = {"OKAZU_KEYS_FILE": stub / "keys.json"}
    key = okazu("keys", "add", "team", "--models", "cron", **keys).stdout.strip()
    with replica(**keys) as one, replica(**keys) as two:
        send(one, 1, "support")
        send(one, 1)
        one.call("POST", "/v1/completions", {"prompt": "Hi"}, key).raise_for_status()
        until(lambda: len(usage(two)[0]) == 3)
        assert usage(two, key)[0] == {("team", "cron"): 1}


def test_replicas_that_cannot_write_say_so_and_catch_up(replica, usage, storage, caplog):
    with replica() as one, replica() as idle:
        [project] = storage.glob("projects/*")
        (project / "reports").write_text("")
        send(one, 2)
        until(lambda: one.metric("okazu_storage_reporting") == 0)
        assert "`okazu usage` lacks this server's counts" in caplog.text
        for server, counts in ((one, {("1", "cron"): 2}), (idle, {})):
            found, said = usage(server)
            assert found == counts and "one replica alone" in said and str(storage) not in said
        (project / "reports").unlink()
        until(lambda: one.metric("okazu_storage_reporting"))
        assert usage(idle)[0] == {("1", "cron"): 2}


def test_a_report_does_not_make_a_storage_that_is_gone(replica, usage, storage):
    with replica() as server:
        shutil.rmtree(storage)
        send(server, 1)
        assert "one replica alone" in usage(server)[1]
    assert not storage.exists()


def test_an_unreadable_report_is_named_and_a_later_okazus_counts_are_taken(replica, usage, storage):
    with replica() as one:
        send(one, 1)
    [file] = storage.glob("projects/*/reports/*")
    report = json.loads(file.read_text())
    report["rows"][0]["counts"]["ratings"] = 1
    file.with_suffix(".later.json").write_text(json.dumps(report))
    file.with_suffix(".damaged.json").write_text("{")
    with replica() as two:
        found, said = usage(two)
    assert found == {("1", "cron"): 2} and "1 report(s) in shared storage are damaged" in said


def test_it_counts_the_last_30_days_of_a_server_that_runs_longer(replica, usage, monkeypatch):
    first, counted = ledger.today(), []
    with replica() as server:
        for days in (0, 1, 29, 30, 31):
            for module in ("ledger", "reporting"):
                today = partial(first.__add__, timedelta(days))
                monkeypatch.setattr(f"okazu.runner.{module}.today", today)
            send(server, 1)
            counted.append(usage(server)[0]["1", "cron"])
        assert str(first + timedelta(2)) in usage(server)[1]
    assert counted == [1, 2, 3, 3, 3]
