"""What `okazu train` declares for labels. The training itself is a stub's."""

import pytest
import yaml

from okazu.engines.vllm.places import WITH_ENDS
from okazu.generation import Message
from okazu.project import labelling
from okazu.project.labelling import HEAD_TEMPLATE
from okazu.records.labels import labels_in
from okazu.records.reading import Record
from tests.harness import commands
from tests.harness.projects import append
from tests.harness.stubs import write_adapter
from tests.harness.training import stub_training

TEAMS = ["billing", "Billing ", "billing", "shipping", "shipping", "SHIPPING"]


@pytest.fixture
def train(home, stub, fake, monkeypatch):
    monkeypatch.setattr(labelling, "WITH_ENDS", (*WITH_ENDS, "llama"))
    monkeypatch.setattr(labelling, "is_own", lambda _: False)
    runs = stub_training(monkeypatch)

    def run(answers, *flags):
        rows = "".join(f"Text {index},{answer}\n" for index, answer in enumerate(answers))
        (stub / "router.csv").write_text(f"prompt,completion\n{rows}")
        run.said = commands.okazu(stub, "train", "router.csv", *flags, **fake).stderr
        return yaml.safe_load((stub / "adapters/router.yaml").read_text())

    run.runs = runs
    return run


def test_a_small_set_of_answers_is_declared_with_a_head_and_a_second_run_changes_nothing(train):
    declared = train(TEAMS)
    assert declared["labels"] == ["billing", "shipping"] and declared["train"]["head"] is True
    assert declared["prompt_template"] == HEAD_TEMPLATE and "--no-labels" in train.said
    assert train(TEAMS) == declared and len(train.runs) == 1


def test_next_weeks_labels_replace_them_and_the_earlier_version_keeps_its_own(train, stub):
    train(TEAMS, "--no-head")
    declared = train(["BILLING"] * 9 + ["account"] * 9 + ["acount"])
    assert declared["labels"] == ["billing", "account", "acount"]
    assert "head" in declared["train"] and not declared["train"]["head"]
    assert "Dropped labels, by these records: shipping." in train.said
    assert "these labels: acount. The first is at" in train.said and "router.csv:20" in train.said
    assert '"shipping"' in (stub / "okazu.lock").read_text()


@pytest.mark.parametrize(("flag", "labels"), [("--no-head", 2), ("--no-labels", len("none"))])
def test_the_heads_template_goes_with_it_and_the_choice_stands(train, flag, labels):
    train(TEAMS)
    declared = train(TEAMS, flag)
    assert "prompt_template" not in declared and len(declared["labels"]) == labels
    assert not declared["train"]["head"] and train(TEAMS) == declared


def test_imported_weights_get_neither_the_heads_template_nor_its_labels(train, stub, fake):
    train(TEAMS)
    write_adapter(file := stub.parent / "other.gguf")
    commands.okazu(stub, "add", file, "--name", "router", "--update", **fake)
    assert yaml.safe_load((stub / "adapters/router.yaml").read_text()).keys() == {"base", "source"}


def test_a_declared_template_is_never_replaced(train, stub):
    append(stub / "models/stub.yaml", 'prompt_template: "Q: {prompt}"')
    declared = train(TEAMS)
    assert "prompt_template" not in declared and "head" not in declared["train"]


def test_free_answers_get_no_labels(train):
    assert train([f"answer {index}" for index in range(20)]).keys() == {"base", "train"}


def test_chats_that_only_end_alike_have_no_labels():
    def chat(index):
        turns = ["Help", f"Try step {index}.", "Thanks", "Bye" if index % 2 else "Welcome"]
        roles = ["user", "assistant"] * 2
        return Record("", tuple(map(Message, roles, turns)))

    assert labels_in([chat(index) for index in range(30)]) == ()
