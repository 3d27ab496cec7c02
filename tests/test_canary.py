"""Two versions of an adapter on the real engine. tests/test_month.py takes a real model further."""

import json

import pytest

from tests.harness.commands import okazu
from tests.harness.inprocess import really_hosting
from tests.harness.processes import until
from tests.harness.projects import append, declare
from tests.harness.reference import assert_as_peft, peft_answers


def test_each_user_gets_one_versions_weights_through_a_canary_and_back(tmp_path, tiny):
    cases = [(tiny / name, "Hello there") for name in ("plain", "rslora")]
    old, new = peft_answers(tiny / "model", cases)
    model = f"source: {tiny / 'model'}\ndtype: float32\nengine: llamacpp"
    project = declare(tmp_path, models_tiny=model)
    env = {"OKAZU_STORAGE": tmp_path / "storage", "OKAZU_CAPTURE": tmp_path / "captured"}

    def do(*arguments):
        return okazu(project, *arguments, **env).stdout

    def versions():
        """Those that answer. Each answer must be PEFT's for the version that it names."""
        fields = {"max_tokens": 4, "logprobs": True}
        replies = [server.ask("a", old["prompt"], user=f"u{n}", **fields) for n in range(16)]
        for reply in replies:
            expected = {"a@1": old, "a@2": new}[reply.system_fingerprint]["logprobs"][:4]
            found = [token.logprob for token in reply.choices[0].logprobs.content]
            assert found == pytest.approx(expected, abs=0.01)
        return {reply.system_fingerprint for reply in replies}

    assert old["prompt"] == new["prompt"] and old["text"] != new["text"]
    do("add", tiny / "plain", "--name", "a")
    do("promote", "a")
    with really_hosting(project, **env) as server:
        do("add", tiny / "rslora", "--name", "a", "--update")
        assert versions() == {"a@1"}
        example = {"prompt": new["prompt"], "completion": new["text"].strip()[:12]}
        (project / "examples.jsonl").write_text(json.dumps(example))
        append(
            project / "adapters/a.yaml", "verify: {examples: ../examples.jsonl, match: contains}"
        )
        [score] = json.loads(do("compare", "a@1", "a@2", "--json"))["scores"]
        assert score["pass_rates"] == [0, 1]
        for command, served in (
            (["promote", "a@2", "--share", "50%"], {"a@1", "a@2"}),
            (["promote", "a@2"], {"a@2"}),
            (["rollback", "a"], {"a@1"}),
        ):
            do(*command)
            until(lambda: versions() == served)  # noqa: B023
        server.post("/v1/feedback", id=server.ask("a", "Hi").id, correction="Hello.")
        assert_as_peft(server, "a", old)
    # A server that has stopped has written all that it captured.
    assert "1 corrected" in do("dataset", "a", "week.jsonl", "--reviewed")
    assert json.loads((project / "week.jsonl").read_text())["messages"][-1]["content"] == "Hello."
