"""What becomes of ratings and corrections."""

import errno
import json
from functools import partial
from itertools import count

import pytest

from okazu.records.reading import read_records
from okazu.store import captures
from okazu.store.keys import add_key
from tests.harness import commands
from tests.harness.inprocess import hosting
from tests.harness.stubs import write_adapter

NAMES = count()


@pytest.fixture
def env(home, stub):
    return {"OKAZU_CAPTURE": stub / "captured", "OKAZU_CAPTURE_MB": 1}


@pytest.fixture
def okazu(home, stub, fake):
    """In a project whose `cron` has a canary."""
    okazu = partial(commands.okazu, stub, **fake)
    okazu("promote", "cron")
    write_adapter(file := stub.parent / "next.gguf", seed=2)
    okazu("add", file, "--name", "cron", "--update")
    return okazu


def dataset(stub, env):
    commands.okazu(stub, "dataset", "cron", file := f"{next(NAMES)}.jsonl", "--reviewed", **env)
    return {r.messages[0].content: r.messages[1].content for r in read_records(stub / file)}


def test_a_reviewer_counts_if_their_key_may_use_the_adapter(stub, env):
    file = stub.parent / "keys.json"
    app, reviewer, other = (
        add_key(file, name, [model], None)
        for name, model in (("app", "cron"), ("reviewer", "cron"), ("other", "support"))
    )
    with hosting(stub, OKAZU_KEYS_FILE=file, **env) as server:
        body = {"model": "cron", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        id = server.call("POST", "/v1/chat/completions", body, app).json()["id"]
        for key, status in ((reviewer, 200), (other, 404)):
            said = {"id": id, "correction": str(status)}
            assert server.call("POST", "/v1/feedback", said, key).status_code == status
    assert dataset(stub, env) == {"Hi": "200"}


def test_a_rating_undoes_no_correction_and_no_other_versions_good_answer(stub, okazu, env):
    with hosting(stub, **env) as server:

        def say(name, prompt, *feedback):
            reply = server.ask(name, prompt, stop=["."])
            for each in feedback:
                kind = "rating" if each in ("good", "bad") else "correction"
                server.post("/v1/feedback", id=reply.id, **{kind: each})
            return reply.choices[0].message.content

        say("cron", "a", "Right", "bad")
        say("cron", "b", "Wrong", "Right", "good")
        good = say("cron@1", "c", "good")
        say("cron@2", "c", "bad")
        say("cron@1", "d", "good")
        say("cron@1", "d", "bad")
        say("cron", "e", "good", "bad")
    assert dataset(stub, env) == {"a": "Right", "b": "Right", "c": good}


def test_corrections_outlast_any_traffic_and_what_is_not_kept_gets_an_error(stub, env, monkeypatch):
    with hosting(stub, **env) as server:

        def status(id, **said):
            return server.call("POST", "/v1/feedback", {"id": id, **said}).status_code

        first, uncorrected = (server.ask("cron", each, max_tokens=2).id for each in ("Hi", "Ho"))
        assert status(first, correction="Right") == 200
        for _ in range(45):
            last = server.ask("cron", "x" * 20_000, max_tokens=2).id
            assert status(last, rating="good") == 200
        assert status(uncorrected, rating="bad") == status("0" * 32, correction="Made up") == 404
        assert [status(last, correction="Long") for _ in range(6)] == [200] * 4 + [507] * 2

        def full(_):
            raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(captures.os, "fsync", full)
            assert status(last, rating="bad") == 507
    assert dataset(stub, env)["Hi"] == "Right"
    assert sum(file.stat().st_size for file in env["OKAZU_CAPTURE"].iterdir()) <= 10**6


def test_history_reports_on_a_canary_over_all_replicas(stub, okazu, env, tmp_path):
    (storage := tmp_path / "storage").mkdir()
    env |= {"OKAZU_STORAGE": storage}
    with hosting(stub, **env) as early:
        early.post("/v1/feedback", id=early.ask("cron@1", "Before", max_tokens=2).id, rating="bad")
    okazu("promote", "cron@2", "--share", "10%", **env)
    with hosting(stub, **env) as one, hosting(stub, **env) as two:
        for name, total, bad in (("cron@1", 19, 1), ("cron@2", 21, 14)):
            for index in range(total):
                asked, told = (one, two)[:: 1 if index % 2 else -1]
                id = asked.ask(name, "Hi", max_tokens=2).id
                for server, rating in ((asked, "good"), (told, "bad" if index < bad else "good")):
                    server.post("/v1/feedback", id=id, rating=rating)
        assert two.call("POST", "/v1/completions", {"model": "cron@2", "prompt": [5000]}).is_error
        metrics = one.call("GET", "/metrics").text
        assert (
            'okazu_feedback_total{adapter="cron",model="stub",rating="bad",version="cron@2"} 7'
            in metrics
        )
    stable, canary = (
        each["live"] for each in json.loads(okazu("history", "cron", "--json", **env).stdout)
    )
    counts = [
        [each[key] for key in ("requests", "errors", "rated", "rated_bad")]
        for each in (stable, canary)
    ]
    assert counts == [[19, 0, 19, 1], [22, 0, 21, 14]] and canary["against"]["bad_rate"][0] > 0.3
    said = okazu("history", "cron", **env).stdout
    assert "14 of 21 (66.7%)" in said and "cron@2 has more bad ratings" in said
    write_adapter(file := stub.parent / "third.gguf", seed=3)
    okazu("add", file, "--name", "cron", "--update")
    okazu("promote", "cron@3", **env)
    okazu("promote", "cron@2", "--share", "10%", **env)
    assert "RATED BAD" not in okazu("history", "cron", **env).stdout


def test_with_no_storage_history_says_that_it_has_one_servers_figures(stub, okazu):
    okazu("promote", "cron@2", "--share", "10%")
    assert "give the server's --url" in okazu("history", "cron").stderr
    with hosting(stub) as server:
        for name in ("cron@1", "cron@2"):
            server.ask(name, "Hi", max_tokens=2)
        (stub / "e.csv").write_text("prompt,completion\na,b")
        okazu("compare", "cron", "cron@2", "--examples", "e.csv", "--url", server.url, status=3)
        done = okazu("history", "cron", "--url", server.url)
    assert "one replica's" in done.stderr and done.stdout.count("0 of 1 (0.0%)") == 2
    assert "too few requests or ratings" in done.stdout
    assert "live figures are left out" in okazu("history", "cron", "--url", server.url).stderr


def test_an_earlier_releases_corrections_are_kept_too(stub, env):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Wrong"}]
    head = {"id": "1" * 32, "index": 0, "key": "", "time": 1}
    asked = {
        "model": "stub",
        "version": "cron@1",
        "finish_reason": "stop",
        "messages": chat,
        "tools": [],
    }
    (folder := env["OKAZU_CAPTURE"]).mkdir()
    old = {
        folder / f"{kind}-{0:020}-00000000.jsonl": own
        for kind, own in (("requests", asked), ("feedback", {"good": None, "correction": "Right"}))
    }
    for file, own in old.items():
        file.write_text(json.dumps(head | own) + "\n")
    for _ in range(2):
        captures.CaptureWriter(folder, 10**6).close()
    for file in old:
        file.unlink()
    assert dataset(stub, env) == {"Hi": "Right"}
    assert len(list(captures.read_captured(folder, "corrections"))) == 1
