"""`prune` and `remove` never lose weights that cannot be had again, unless the user names them."""

import shutil
from functools import partial

import click
import pytest
from huggingface_hub import constants as hub_constants
from huggingface_hub import hf_api

from okazu.cli import storage as storage_commands
from okazu.prepare.job_runner import JobRunner
from okazu.store.entries import Store
from tests.engines.sizes import model
from tests.harness import commands
from tests.harness.evidence import judge
from tests.harness.hub import hub
from tests.harness.inprocess import hosting
from tests.harness.projects import declare
from tests.harness.stubs import stub_project, unread_checkpoint, write_adapter, write_model
from tests.project.conftest import column, commit, git, next_version, served, version

pytestmark = pytest.mark.usefixtures("home")
stored = partial(column, key="stored")


def test_prune_frees_only_what_a_source_or_shared_storage_still_has(okazu, stub):
    for seed in (3, 4, 5, 6):
        next_version(okazu, stub, seed, "overwritten.gguf")
    assert "it is the only copy" in okazu("prune").stdout
    assert stored(okazu) == [False, False, True, True, True, True]
    storage = {"OKAZU_STORAGE": stub.parent / "storage"}
    okazu("push", **storage)
    okazu("prune", **storage)
    assert stored(okazu) == [False] * 4 + [True] * 2
    assert "okazu pull" in okazu("promote", "cron@3", status=1).stderr
    for number, env in ((2, {}), (3, storage)):
        okazu("promote", f"cron@{number}", **env)
        with hosting(stub) as server:
            assert version(server) == f"cron@{number}"


def test_a_storage_that_has_lost_a_file_is_no_reason_to_prune_it(okazu, stub):
    for seed in (3, 4, 5):
        next_version(okazu, stub, seed, "overwritten.gguf")
    okazu("push", OKAZU_STORAGE=(storage := stub.parent / "storage"))
    for blob in storage.glob("blobs/*"):
        if blob.read_bytes().startswith(b"GGUF"):
            blob.write_bytes(b"GGUF")
    okazu("prune", OKAZU_STORAGE=storage)
    assert stored(okazu)[2]


def test_prune_on_an_older_branch_keeps_what_main_has_promoted(okazu, stub):
    commit(stub)
    git(stub, "branch", "older")
    next_version(okazu, stub, 3)
    okazu("promote", "cron@3")
    commit(stub)
    git(stub, "checkout", "-q", "older")
    okazu("prune")
    git(stub, "checkout", "-qf", "main")
    assert stored(okazu)[2]


def test_prune_keeps_what_is_promoted_while_it_waits_at_its_question(okazu, stub, monkeypatch):
    for seed in (3, 4):
        next_version(okazu, stub, seed)
    monkeypatch.setattr(storage_commands, "is_interactive", lambda: True)
    monkeypatch.setattr(click, "confirm", lambda *_, **__: okazu("promote", "cron@1"))
    okazu("prune")
    assert stored(okazu) == [True, False, True, True]


def test_remove_in_a_copy_leaves_the_original_whole(okazu, stub, fake):
    judge(stub, "cron@2", True, llama_server=fake["OKAZU_LLAMA_SERVER"])
    copy = shutil.copytree(stub, stub.parent / "copy")
    assert f"because {stub} uses it" in commands.okazu(copy, "remove", "cron@1", "--yes").stdout
    commands.okazu(copy, "remove", "cron", "--yes")
    assert stored(okazu) == [True, True] and column(okazu, "verdict")[1] == "passed"
    moved = stub.rename(stub.parent / "moved")
    commands.okazu(moved, "remove", "cron", "--yes")
    assert not Store.open().versions("cron") and not Store.open().versions("cron.proof")


def test_the_only_copy_of_a_version_goes_when_it_is_named_and_confirmed(okazu, stub):
    for seed in (3, 4):
        next_version(okazu, stub, seed, "overwritten.gguf")
    okazu("promote", "cron@1")
    assert "gets requests" in okazu("remove", "cron@1", "--yes", status=1).stderr
    assert "would make it again" in okazu("remove", "cron@4", "--yes", status=1).stderr
    for name in ("cron@3", "cron"):
        assert "give --yes" in okazu("remove", name, status=1).stderr
    okazu("remove", "cron@3", "--yes")
    assert stored(okazu) == [True, True, False, True]
    okazu("promote", "cron@4")
    for expected in ([1, 0, 0, 0], [0, 0, 0, 1], [0, 1, 0, 0]):
        okazu("rollback", "cron")
        assert served(okazu) == expected


def test_a_base_whose_original_was_pruned_serves_after_its_source_is_gone(
    tmp_path, fake, monkeypatch
):
    def job(_, description, job, **given):
        if job == "checkpoints.describe":
            return model().facts.model_dump()
        if job == "vocabulary.write":
            (given["target"] / "tokenizer_config.json").write_text("{}")
        return write_model(given["arguments"][-1]) if job == "converters.convert_model" else None

    monkeypatch.setattr(JobRunner, "run", job)
    monkeypatch.setattr("okazu.prepare.convert.llama_converters", lambda _: tmp_path)
    source = unread_checkpoint(tmp_path / "checkpoint")
    project = declare(tmp_path / "project", models_own=f"source: {source}\ncontext_length: 256")
    commands.okazu(project, "prepare", **fake)
    (source / "model.safetensors").write_text("other weights")
    assert "free its weights" not in commands.okazu(project, "prune").stdout
    (source / "model.safetensors").write_text("{}")
    assert "free its weights" in commands.okazu(project, "prune").stdout
    shutil.rmtree(source)
    with hosting(project) as server:
        assert (
            server.post("/v1/completions", prompt="Hi")
            .json()["choices"][0]["text"]
            .startswith("base")
        )
    assert f"Bring back {source}" in commands.refusal(project, "export", "own", "out", **fake)


def test_a_new_project_at_the_path_of_a_moved_one_takes_nothing_of_it(okazu, stub, fake):
    for seed in (3, 4):
        next_version(okazu, stub, seed, "overwritten.gguf")
    moved = partial(commands.okazu, stub.rename(stub.parent / "moved"), **fake)
    stub_project(stub)
    okazu("prepare", "stub")
    okazu("remove", "cron", "--yes")
    assert stored(moved) == [True] * 4


def test_remove_knows_what_storage_serves_and_what_another_branch_promoted(okazu, stub):
    storage = {"OKAZU_STORAGE": stub.parent / "storage"}
    okazu("live", "add", "cron@1", **storage)
    assert "gets requests" in okazu("remove", "cron@1", "--yes", status=1, **storage).output
    commit(stub)
    git(stub, "branch", "older")
    okazu("promote", "cron@1")
    commit(stub)
    git(stub, "checkout", "-q", "older")
    assert "another branch has promoted cron@1" in okazu("remove", "cron@1", "--yes").output


def test_prune_keeps_weights_that_the_hub_has_lost(okazu, stub, monkeypatch):
    (folder := stub.parent / "repository").mkdir()
    write_adapter(folder / "a.gguf", seed=9)
    with hub(repositories := {"team/cron": folder}) as (url, _):
        monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(hub_constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        okazu("add", "team/cron/a.gguf", "--name", "cron", "--update")
        for seed in (4, 5):
            next_version(okazu, stub, seed)
        repositories.clear()
        okazu("prune")
        assert stored(okazu)[2]
        repositories["team/cron"] = folder
        okazu("prune")
        assert not stored(okazu)[2]


def test_a_project_that_cannot_be_read_keeps_its_weights_and_stops_no_other(okazu, stub, fake):
    other = shutil.copytree(stub, stub.parent / "other")
    commands.okazu(other, "prepare", "stub", **fake)
    (other / "okazu.lock").write_text("<<<<<<< HEAD\n")
    tags = column(okazu, "tag")
    okazu("remove", "cron", "--yes")
    assert all(map(Store.open().has, tags))
