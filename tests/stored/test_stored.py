"""What each release stored opens whole. `make.py` wrote the archives."""

import json
import shutil
import tarfile
from functools import partial
from pathlib import Path

import pytest

from okazu.bundle.payload import Payload
from okazu.errors import OkazuError
from okazu.project.shipping import shipment
from okazu.runner.opening import open_runner
from okazu.service.deployment_hook import served_by_bento
from okazu.settings import load_settings
from okazu.store import entries, migrations
from okazu.store.documents import FORMAT_VERSION
from okazu.store.lock import Lock
from okazu.store.shared import Storage
from tests.harness import commands
from tests.harness.evidence import judge
from tests.harness.inprocess import hosting
from tests.project.conftest import column, served, version
from tests.runner.driving import weights_for

both = pytest.mark.parametrize("top", ["0c26ee7", "b32cf4c"], indirect=True)


@pytest.fixture
def top(request, tmp_path, home, monkeypatch):
    name = getattr(request, "param", "b32cf4c")
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setattr(migrations, "model_store_folder", lambda: entries.model_store_folder())
    return tmp_path


@pytest.fixture
def okazu(top, fake):
    return partial(commands.okazu, top / "project", **fake)


def files(top):
    found = [*top.glob("home/models/**/*"), *top.glob("project/history/*.json")]
    kept = (file for file in found if "stub.tokenizer" not in file.parts)  # That entry is new.
    return {file: file.read_bytes() for file in kept if file.is_file()}


@both
def test_a_project_serves_the_same_weights_with_their_evidence_and_changes_nothing(top, okazu):
    before, old = files(top), json.loads((top / "project/okazu.lock").read_text())["models"]["stub"]
    [cron] = [each for each in json.loads(okazu("list", "--json").stdout) if each["name"] == "cron"]
    assert not cron["out_of_date"] and cron["evidence"][0]["checks"][0]["passed"]
    with hosting(top / "project") as server:
        for name, adapter in old["adapters"].items():
            assert server.answer(f"{name}@{adapter.get('number', 1)}", "Hi").startswith(
                adapter["served"]
            )
    assert files(top) == before
    assert Lock.of(top / "project").format_version == FORMAT_VERSION


@both
@pytest.mark.anyio
async def test_a_bento_serves_with_its_evidence(top, fake):
    settings = load_settings(llama_server=fake["OKAZU_LLAMA_SERVER"])
    async with open_runner(served_by_bento(top / "bento", settings), settings).running() as runner:
        assert await weights_for(runner, "support") == "support"
        assert runner.routes.stable("cron").evidence.result == "passed"


@both
def test_a_new_bento_has_the_old_scores_and_not_the_examples(top, fake):
    settings = load_settings(llama_server=fake["OKAZU_LLAMA_SERVER"], engine="llamacpp")
    payload = Payload.of(top, shipment(top / "project", settings), entries.Store.open())
    proofs = [version.evidence for version in payload.lock.models["stub"].versions()]
    assert "passed" in {proof.result for proof in proofs if proof}
    assert not any(".proof:" in tag for tag in payload.contents.entries)


def test_versions_promotions_and_failures_hold(top, okazu):
    assert served(okazu) == [0, 0.75, 0.25]
    assert column(okazu, "verdict")[0] == "failed"
    okazu("prune")
    assert column(okazu, "stored")[1:] == [True, True]
    okazu("rollback", "cron")
    assert served(okazu) == [0, 1, 0]
    assert "cron@1 failed `okazu verify`" in okazu("rollback", "cron", status=1).stderr


def test_a_clone_pulls_what_was_pushed(top, okazu, home):
    home("empty")
    for file in top.glob("project/**/*.gguf"):
        file.unlink()
    okazu("pull", OKAZU_STORAGE=top / "storage")
    with hosting(top / "project") as server:
        assert version(server, "cron@2") == "cron@2" and version(server, "cron@3") == "cron@3"
    assert column(okazu, "verdict")[0] != "passed"


@pytest.mark.parametrize("is_away", [False, True])
def test_a_server_follows_what_was_published_until_a_new_decision(top, okazu, home, is_away):
    storage = {"OKAZU_STORAGE": str(top / "storage"), "FAKE_PATCHED": 1}
    if is_away:  # The replica's notes are for the storage where it lay then.
        [notes] = top.glob("replica-home/okazu/followed/serving/*")
        mirror = Storage(storage["OKAZU_STORAGE"], "").mirror(top).url
        notes.rename(notes.with_name(Path(mirror).name))
        shutil.rmtree(top / "storage")
    home("replica-home")
    with hosting(top / "replica", **storage, OKAZU_ALLOW_FAILED=1) as server:
        assert {version(server, user=str(user)) for user in range(30)} == {"cron@2", "cron@3"}
        assert server.call("GET", "/v1/models/support").status_code == 404
    home("home")
    okazu("rollback", "cron", **storage)
    with hosting(top / "project", **storage) as server:
        assert {version(server, user=str(user)) for user in range(30)} == {"cron@2"}


def test_two_clones_that_upgrade_apart_are_one_project(top, okazu, fake):
    clone = shutil.copytree(top / "project", top / "clone")
    for project in (clone, top / "project"):
        commands.okazu(project, "prepare", "stub", **fake)
    assert Lock.of(clone).project == Lock.of(top / "project").project


def test_keys_and_captures_are_read(top, okazu):
    okazu("dataset", "cron@2", "out.jsonl", "--reviewed", OKAZU_CAPTURE=top / "captured")
    assert json.loads((top / "project/out.jsonl").read_text())["messages"][1]["content"] == "Hello"
    with hosting(top / "project", OKAZU_KEYS_FILE=top / "keys.json") as server:
        assert server.call("GET", "/v1/models").status_code == 401
        assert server.call("GET", "/v1/models", key=(top / "key").read_text()).is_success


def test_a_newer_file_is_called_newer_wherever_it_is(top, okazu):
    storage = {"OKAZU_STORAGE": top / "storage"}
    okazu("promote", "cron@2", **storage)
    project = Lock.of(top / "project").project
    patterns = ["project/okazu.lock", "project/history/cron.json", "project/history/cron/*"]
    patterns += ["home/models/cron/*/okazu.json", "home/models/cron.proof/*/evidence.json"]
    newer = json.dumps({"format_version": FORMAT_VERSION + 1, "more": 1})
    for pattern in patterns:
        kept = (file := next(top.glob(pattern))).read_text()
        file.write_text(newer)
        assert "written by a newer okazu" in okazu("prepare", "stub", status=1).stderr
        assert file.read_text() == newer
        file.write_text(kept)
    shared = Storage(str(top / "storage"), project)
    (top / "storage" / (path := shared.listed()["cron"][0])).write_text(newer)
    with pytest.raises(OkazuError, match="written by a newer okazu"):
        shared.decision(path)


def test_an_old_pass_that_is_pulled_does_not_undo_a_later_failure(top, okazu, home, fake):
    okazu("prepare", "stub")
    judge(top / "project", "cron@2", False, llama_server=fake["OKAZU_LLAMA_SERVER"])
    okazu("push", OKAZU_STORAGE=top / "storage")
    home("empty")
    okazu("pull", OKAZU_STORAGE=top / "storage")
    assert "failed `okazu verify`" in okazu("promote", "cron@2", status=1).output
