"""Real training of a tiny model to give labels."""

import json
import re

import pytest

from tests.harness.commands import okazu, refusal
from tests.harness.inprocess import really_hosting
from tests.harness.projects import append, declare

WORDS = {"fruit": "apple", "fruit tree": "cherry", "tool": "hammer"}


@pytest.fixture
def project(tmp_path, tiny):
    """One answer in five is wrong, so no answer deserves more than about 0.8."""
    labels, rows = list(WORDS), []
    for index in range(120):
        label = labels[(index + (index % 5 == 0)) % 3]
        rows.append(f"{WORDS[labels[index % 3]]},{label.upper() if index % 7 == 0 else label}\n")
    (tmp_path / "kinds.csv").write_text("prompt,completion\n" + "".join(rows))
    return declare(tmp_path, models_tiny=f"source: {tiny / 'model'}\ndtype: float32")


@pytest.mark.parametrize(
    "flags",
    [
        [],
        pytest.param(
            ["--no-head", "--learning-rate", 0.005, "--epochs", 30],
            marks=pytest.mark.suite("training"),
        ),
    ],
)
def test_it_learns_its_labels_and_is_as_sure_as_it_is_right(project, flags):
    okazu(project, "train", "kinds.csv", "--batch-size", 8, *flags)
    [entry, *_] = json.loads(okazu(project, "show", "kinds", "--json").stdout)["entries"]
    classifier = entry["adapter"]["classifier"]
    assert classifier["is_head"] == (not flags) and classifier["temperature"] != 1
    if not flags:
        okazu(project, "export", "kinds", "copy")
        okazu(project, "add", "copy")
    with really_hosting(project) as server:
        found = server.post("/classify", model="kinds", input=[*WORDS.values()]).json()["data"]
        assert [each["label"] for each in found] == [*WORDS] == found[0]["labels"]
        assert all(0.55 < max(each["probs"]) < 0.95 for each in found), found
        reply = server.ask("kinds", "cherry")
        assert reply.choices[0].message.content == "fruit tree"
        counted = server.post(
            "/tokenize", model="kinds", messages=[{"role": "user", "content": "cherry"}]
        )
        assert len(counted.json()["tokens"]) == reply.usage.prompt_tokens
        if not flags:
            [copied] = server.post("/classify", model="copy", input="apple").json()["data"]
            assert copied["label"] == "fruit" and copied["probs"] == pytest.approx(
                found[0]["probs"], abs=1e-3
            )
    [run] = json.loads(okazu(project, "verify", "kinds", "--json").stdout)
    assert run["verdict"] == "passed"


def test_an_answer_that_is_no_declared_label_is_named_before_any_training(project):
    declare(project, adapters_kinds="base: tiny\ntrain: ../kinds.csv\nlabels: [fruit, tool]")
    assert re.search(
        r"(?i)kinds.csv:\d+: its answer, 'fruit tree', is none", refusal(project, "prepare")
    )
    (project / "adapters/kinds.yaml").unlink()
    append(project / "kinds.csv", "a," + "long " * 20)
    assert "a head needs labels" in refusal(project, "train", "kinds.csv", "--name", "b", "--head")
