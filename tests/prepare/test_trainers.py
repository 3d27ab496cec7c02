"""Other trainers' folders, as they come."""

import json
import shutil

import pytest

from okazu.prepare.job_runner import JobRunner
from okazu.prepare.provenance import same_name
from tests.harness.commands import okazu, refusal
from tests.harness.inprocess import really_hosting
from tests.harness.projects import declare
from tests.harness.reference import assert_as_peft, peft_answers


@pytest.fixture
def project(tmp_path, tiny):
    return declare(tmp_path / "project", models_tiny=f"source: {tiny / 'model'}\ndtype: float32")


@pytest.mark.parametrize("has_base", [True, False])
def test_verls_folder_gives_its_adapter(project, tiny, tmp_path, has_base):
    shutil.copytree(tiny / "model", folder := tmp_path / "actor")
    shutil.copytree(tiny / "plain", folder / "lora_adapter")
    if not has_base:
        (project / "models/tiny.yaml").unlink()
    assert "adapters/actor.yaml" in okazu(project, "add", folder).stdout
    assert [each.stem for each in (project / "models").iterdir()] == [
        "tiny" if has_base else "actor-base"
    ]
    with really_hosting(project) as server:
        assert_as_peft(server, "actor", *peft_answers(tiny / "model", [(tiny / "plain", "Hello")]))


@pytest.mark.parametrize("place", ["checkpoint-9", "."])
def test_ms_swifts_system_prompt_is_the_adapters_unless_another_is_declared(
    project, tiny, tmp_path, place
):
    shutil.copytree(tiny / "plain", (folder := tmp_path / "swift") / "checkpoint-9")
    (folder / place / "args.json").write_text(json.dumps({"system": "You count sheep."}))
    okazu(project, "add", folder)
    declare(project, adapters_own=f"base: tiny\nsource: {folder}\nsystem_prompt: You sing.")
    with really_hosting(project) as server:
        chat = [{"role": "user", "content": "Hi"}]

        def prompt(name):
            tokens = server.post("/tokenize", model=name, messages=chat).json()["tokens"]
            return server.post("/detokenize", model=name, tokens=tokens).text

        swift, own = prompt("swift"), prompt("own")
    assert "You count sheep." in swift and "You sing." in own and "sheep" not in own
    if place == ".":
        okazu(project, "merge", "swift")
        assert "You count sheep." in (project / "models/swift-merged.yaml").read_text()


def test_togethers_name_for_a_base_is_that_base():
    assert same_name(
        "togethercomputer/Meta-Llama-3.1-8B-Instruct-Reference", "meta-llama/Llama-3.1-8B-Instruct"
    )
    assert not same_name(
        "togethercomputer/Meta-Llama-3.1-8B-Reference", "meta-llama/Llama-3.1-8B-Instruct"
    )


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"peft_type": "IA3"}, "its peft_type is IA3"),
        ({"task_type": "TOKEN_CLS"}, "trained for TOKEN_CLS"),
        ({"use_magic": True}, "it sets use_magic"),
        ({"lora_alpha": 0}, "lora_alpha is 0"),
        ({"init_lora_weights": "pissa_niter_4"}, "okazu merge"),
        ({"layer_replication": [[0, 1]]}, "okazu merge"),
        (None, "is damaged"),
    ],
)
def test_what_its_config_rules_out_is_refused_at_once_and_by_its_folder(
    stub, tmp_path, monkeypatch, config, cause
):
    monkeypatch.setattr(JobRunner, "run", lambda *_, **__: pytest.fail("a job has started"))
    (folder := tmp_path / "run").mkdir()
    (folder / "adapter_model.safetensors").touch()
    text = json.dumps({"peft_type": "LORA"} | config) if config else "{"
    (folder / "adapter_config.json").write_text(text)
    error = refusal(stub, "add", folder)
    assert error.startswith(f"{folder}: ") and cause in error and ".yaml" not in error


@pytest.mark.parametrize(
    ("name", "cause"), [("incomplete", "has no weights for"), ("head-1", "gives one score")]
)
def test_what_only_its_weights_rule_out_is_refused_by_its_folder_too(project, tiny, name, cause):
    error = refusal(project, "add", tiny / name)
    assert error.startswith(f"{tiny / name}: ") and cause in error and ".yaml" not in error


def test_a_head_for_several_labels_at_once_is_refused_and_no_head_is_merged(
    project, tiny, tmp_path
):
    shutil.copytree(tiny / "head-3", folder := tmp_path / "tags")
    (folder / "config.json").write_text('{"problem_type": "multi_label_classification"}')
    assert "multi_label_classification" in refusal(project, "add", folder)
    assert "cannot be merged" in refusal(project, "merge", tiny / "head-3")
