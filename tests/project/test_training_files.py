"""Next week's data: several files, each with its own columns. The training is a stub's."""

import json
from functools import partial

import pytest
import yaml

from okazu.catalog.project import Catalog
from okazu.prepare.data import training_records
from tests.harness import commands
from tests.harness.stubs import write_adapter
from tests.harness.training import stub_training

COLUMNS = "--prompt-column", "Body", "--answer-column", "reply"


@pytest.fixture
def okazu(home, stub, fake, monkeypatch):
    stub_training(monkeypatch)
    for name, header in (("first", "body,reply"), ("other", "q,a")):
        rows = "".join(f"{name} {index},answer {index}\n" for index in range(20))
        (stub / f"{name}.csv").write_text(f"{header}\n{rows}")
    chat = [{"role": "user", "content": "week"}, {"role": "assistant", "content": "two"}]
    (stub / "week.jsonl").write_text(json.dumps({"messages": chat}))
    return partial(commands.okazu, stub, **fake)


def prompts(project):
    parts = training_records(Catalog.load(project).adapters["first"])
    return [{record.messages[0].content for record in part} for part in parts]


def declared(project, name="first"):
    return yaml.safe_load((project / f"adapters/{name}.yaml").read_text())


@pytest.mark.parametrize(
    "again",
    [["first", "week.jsonl"], ["first.csv", "week.jsonl"], ["first.csv", "week.jsonl", *COLUMNS]],
)
def test_a_dataset_joins_a_csv_with_named_columns_and_what_was_held_out_stays_so(
    okazu, stub, again
):
    okazu("train", "first.csv", *COLUMNS, "--epochs", 2)
    learnt, held_out = prompts(stub)
    assert "first@2" in okazu("train", *again).stdout
    assert prompts(stub) == [learnt | {"week"}, held_out] and declared(stub)["train"]["epochs"] == 2
    before = declared(stub)
    assert "first@3" not in okazu("train", *again).stdout + okazu("train", "first").stdout
    assert declared(stub) == before
    for examples in (
        ["week.jsonl"],
        ["first.csv"],
        ["other.csv", "--prompt-column=q", "--answer-column=a"],
    ):
        done = okazu("compare", "first@1", "first@2", "--examples", *examples, status=(0, 1, 3))
        assert "95% INTERVAL" in done.stdout


def test_each_file_has_its_own_columns_and_one_that_is_left_out_is_named(okazu, stub):
    okazu(
        "train", "first.csv", "other.csv", *COLUMNS, "--prompt-column", "q", "--answer-column", "a"
    )
    assert [each["prompt_column"] for each in declared(stub)["train"]["data"]] == ["Body", "q"]
    assert len(set.union(*prompts(stub))) == 40
    said = okazu("train", "week.jsonl", "--name", "first").stderr
    assert "no longer trained on first.csv, other.csv" in said
    assert declared(stub)["train"] == {"data": "../week.jsonl"}
    typo = okazu("train", "first.csv", "--prompt-column=bdy", "--answer-column=reply", status=1)
    assert "bdy" in typo.stderr


def test_a_missing_file_leaves_the_trained_weights_in_service(okazu, stub):
    okazu("train", "first.csv", "week.jsonl", *COLUMNS)
    (stub / "week.jsonl").unlink()
    assert "week.jsonl does not exist" in okazu("prepare").stderr


def test_a_relative_path_stays_relative_and_a_lost_recipe_is_shown(okazu, stub, fake, tmp_path):
    (tmp_path / "runs").mkdir()
    write_adapter(tmp_path / "runs/x.gguf", seed=5)
    okazu("add", "../runs/x.gguf")
    assert declared(stub, "x")["source"] == "../../runs/x.gguf"
    (stub / "runs").symlink_to(tmp_path / "runs")
    okazu("add", "runs/x.gguf", "--name", "y")
    assert declared(stub, "y")["source"] == "../runs/x.gguf"
    okazu("train", "first.csv", *COLUMNS, "--rank", 4)
    recipe = declared(stub)["train"]
    said = okazu("add", tmp_path / "runs/x.gguf", "--name", "first", "--update").stderr
    assert yaml.safe_load(said.partition("put this back:\n")[2]) == {"train": recipe}
    assert declared(stub)["source"] == str(tmp_path / "runs/x.gguf")


def test_a_prompt_that_comes_again_keeps_its_side_and_takes_its_latest_answer(okazu, stub):
    okazu("train", "first.csv", *COLUMNS)
    before = prompts(stub)
    rows = [f"first {index},newer {index}" for index in range(19, -1, -1)]
    (stub / "again.csv").write_text("\n".join(["prompt,completion", *rows]))
    okazu("train", "first", "again.csv")
    records = [r for part in training_records(Catalog.load(stub).adapters["first"]) for r in part]
    assert (
        prompts(stub) == before and [r.messages[1].content[:5] for r in records] == ["newer"] * 20
    )


def test_examples_keep_their_columns_whatever_is_trained_on(okazu, stub):
    okazu("train", "week.jsonl", "--name", "first", "--examples", "first.csv", *COLUMNS)
    assert declared(stub)["verify"]["prompt_column"] == "Body"
    okazu("train", "other.csv", "--examples", "other.csv", "--prompt-column=q", "--answer-column=a")
    okazu("train", "week.jsonl", "--name", "other")
    assert declared(stub, "other")["verify"]["answer_column"] == "a"
    assert "95% INTERVAL" in okazu("compare", "other", "other").stdout
