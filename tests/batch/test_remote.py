"""`okazu batch --url`: a hosted model answers, and `train` reads the result."""

import json
import re

import pytest

from okazu import remote
from okazu.records.reading import read_training_records
from tests.harness import commands
from tests.harness.host import KEY, completion, error, hosted_model


def answer(body):
    if "max_tokens" in body:
        return 400, error("'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    special = {
        "long": (400, error("The context is too long")),
        "cut": (200, completion("A", "length")),
    }
    return special.get(prompt := body["messages"][-1]["content"], prompt.upper())


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0, 0))
    with hosted_model(answer) as host:
        yield host


@pytest.fixture
def batch(tmp_path, host):
    prompts = ["long", "cut", *(f"row {index}" for index in range(20))]
    (tmp_path / "in.csv").write_text("id,prompt\n" + "\n".join(f"7,{each}" for each in prompts))

    def run(*more, key=KEY, at_once=1):
        options = (
            "--concurrency",
            at_once,
            "--url",
            host.url,
            "--key-env",
            "MINE",
            "-s",
            "Shout.",
            "--max-tokens",
            9,
        )
        arguments = "batch", "in.csv", "out.jsonl", *options, *(more or ("-m", "large"))
        return commands.okazu(tmp_path, *arguments, status=1, MINE=key, OKAZU_API_KEY="ours")

    return run


def test_it_goes_on_after_an_outage_and_asks_nothing_twice(tmp_path, host, batch):
    host.answer = lambda b: (503, error("Down")) if re.search(r"row (9|1\d)", str(b)) else answer(b)
    assert "failed 3 times in a row (503: Down)" in batch().stderr
    host.answer, host.bodies = answer, []
    assert "22 lines (11 were there already). 1 failed" in batch().stdout
    assert not any("row 8" in str(body) for body in host.bodies)
    lines = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert "too long" in lines[0]["error"]["message"] and lines[2]["columns"] == {"id": "7"}
    chats = [[m.content for m in r.messages] for r in read_training_records(tmp_path / "out.jsonl")]
    assert chats == [["Shout.", f"row {index}", f"ROW {index}"] for index in range(20)]


def test_a_wrong_key_or_model_ends_it_at_once_and_writes_no_line(tmp_path, batch):
    said = batch(key="hunter2").stderr
    assert "refuses the key" in said and "hunter2" not in said
    assert "does not exist" in batch("-m", "lrage").stderr
    assert "Give --model" in batch("-t", 0).stderr
    assert not (tmp_path / "out.jsonl").read_text()


def test_one_row_that_breaks_the_host_holds_up_no_other(host, batch, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0.3, 0.3))
    host.answer = lambda b: (500, error("Oops")) if "row 0" in str(b) else answer(b)
    assert "22 lines. 2 failed" in batch(at_once=2).stdout


def test_rows_that_an_empty_account_failed_are_asked_again(host, batch):
    host.answer = lambda _: (400, error("Your credit balance is too low"))
    assert "22 failed" in batch().stdout
    host.answer = answer
    assert "22 lines. 1 failed" in batch().stdout
