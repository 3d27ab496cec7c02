"""Decisions that meet: two commands at once, two branches, two projects, and running servers."""

import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

import okazu as package
from okazu.catalog.project import Catalog
from okazu.generation import RequestError
from okazu.prepare import pipeline
from okazu.project.add import add_source
from okazu.runner.table import AdapterTable
from okazu.settings import load_settings
from okazu.store.lock import Lock
from okazu.store.manifest import Description
from okazu.store.shared import Decision, Storage
from tests.harness import commands
from tests.harness.evidence import judge
from tests.harness.inprocess import hosting
from tests.harness.processes import until
from tests.harness.projects import append
from tests.harness.stubs import fake_program, stub_project, write_adapter
from tests.project.conftest import column, commit, git, next_version, served, version

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def storage(tmp_path):
    (tmp_path / "storage").mkdir()
    return {"OKAZU_STORAGE": str(tmp_path / "storage"), "FAKE_PATCHED": 1}


def at_once(project, fake, monkeypatch, *options):
    """Each `add` has read the project before any of them writes."""
    settings, both = load_settings(llama_server=fake["OKAZU_LLAMA_SERVER"]), threading.Barrier(2)

    def recorded(*arguments, usual=pipeline.recorded):
        both.wait(60)
        return usual(*arguments)

    def add(seed, given):
        write_adapter(file := project.parent / f"{seed}.gguf", seed=seed)
        return add_source(Catalog.load(project), str(file), settings, **given)

    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(pipeline, "recorded", recorded)
        return [pool.submit(add, seed, given) for seed, given in enumerate(options, 20)]


def test_two_updates_at_once_are_both_kept(okazu, stub, fake, monkeypatch):
    for done in at_once(stub, fake, monkeypatch, *[{"name": "cron", "update": True}] * 2):
        done.result()
    sources = column(okazu, "source")
    assert {each[-7:] for each in sources[2:]} == {"20.gguf", "21.gguf"}
    assert served(okazu) == [0, 0, 0, 1] and sources[3] in (stub / "adapters/cron.yaml").read_text()
    assert len(Lock.of(stub).models["stub"].adapters["cron"].versions) == 4


def test_two_adds_at_once_are_both_kept_unless_they_take_one_name(okazu, stub, fake, monkeypatch):
    for done in at_once(stub, fake, monkeypatch, {"name": "one"}, {"name": "two"}):
        done.result()
    assert set(Lock.of(stub).models["stub"].adapters) == {"cron", "support", "one", "two"}
    errors = [str(e.exception()) for e in at_once(stub, fake, monkeypatch, *[{"name": "same"}] * 2)]
    assert sorted(each[:15] for each in errors) == ["Another command", "None"]


def test_after_a_merge_a_promotion_stays_with_its_weights(okazu, stub):
    commit(stub)
    git(stub, "branch", "theirs")
    next_version(okazu, stub, 3)
    commit(stub)
    git(stub, "checkout", "-q", "theirs")
    next_version(okazu, stub, 4)
    okazu("promote", "cron@3")
    promoted = column(okazu, "tag")[2]
    commit(stub)
    git(stub, "checkout", "-q", "main")
    conflicts = git(stub, "merge", "theirs", status=1).stdout
    assert "CONFLICT" in conflicts and "history" not in conflicts
    git(stub, "checkout", "--ours", "adapters/cron.yaml")
    assert "take either side's" in okazu("prepare", status=1).stderr
    git(stub, "checkout", "--ours", "okazu.lock")
    with hosting(stub) as server:
        assert server.answer("cron", "Hi").startswith(promoted) and version(server) == "cron@4"
    assert served(okazu) == [0, 0, 0, 1]


@pytest.mark.parametrize(
    "place",
    [
        "okazu.store.histories.Histories.save",
        "okazu.prepare.recording.write_atomically",
        "okazu.store.shared.Storage.publish",
    ],
)
def test_a_killed_rollback_that_is_run_again_moves_traffic_once(
    okazu, stub, storage, monkeypatch, place
):
    next_version(okazu, stub, 3)
    okazu("promote", "cron@3", **storage)

    def killed(*_):
        raise SystemExit(137)

    with monkeypatch.context() as patch:
        patch.setattr(place, killed)
        okazu("rollback", "cron", status=137, **storage)
    okazu("rollback", "cron", **storage)
    with hosting(stub, **storage) as server:
        assert served(okazu) == [0, 1, 0] and version(server) == "cron@2"
    okazu("rollback", "cron", **storage)
    assert served(okazu) == [1, 0, 0]


def test_two_projects_in_one_storage_leave_each_other_alone(okazu, stub, storage, fake):
    append(stub / "adapters/support.yaml", "output: [{redact: secret}]")
    other = stub_project(stub.parent / "other")
    write_adapter(other / "adapters/support.gguf", seed=9)
    with hosting(stub, **storage) as server:
        before = server.answer("support", "a secret")
        commands.okazu(other, "promote", "support", **fake, **storage)
        okazu("promote", "cron@1", **storage)
        until(lambda: version(server) == "cron@1")
        assert server.answer("support", "a secret") == before and "secret" not in before


def test_the_later_of_the_projects_and_the_storages_decision_wins(okazu, stub, storage):
    behind = shutil.copytree(stub, stub.parent / "behind")
    okazu("promote", "cron@1", **storage)
    okazu("live", "add", "support", **storage)
    with hosting(behind, **storage) as server:
        assert version(server) == "cron@1"
    assert served(partial(commands.okazu, behind), **storage) == [1, 0]
    okazu("promote", "cron@2")
    append(stub / "adapters/support.yaml", "output: [{redact: secret}]")
    with hosting(stub, **storage) as server:
        assert version(server) == "cron@2" and "secret" not in server.answer("support", "secret")
    okazu("remove", "support")
    with hosting(stub, **storage) as server:
        assert server.call("GET", "/v1/models/support").status_code == 404


@pytest.mark.suite("slow")
def test_a_newer_bento_wins_over_the_storage_and_then_follows_it(stub, fake, storage):
    from tests.bundle.conftest import built
    from tests.harness import processes

    okazu = partial(processes.okazu, stub, **fake)
    okazu("live", "add", "cron", **storage)
    next_version(okazu, stub, 52)
    with processes.serving(
        stub.parent, built(stub, **fake).tag, program=processes.BENTOML, **fake, **storage
    ) as server:
        assert version(server) == "cron@2"
        okazu("rollback", "cron", **storage)
        until(lambda: version(server) == "cron@1")


def test_a_decision_that_was_made_before_a_failure_is_not_followed(okazu, stub, storage):
    teammate = shutil.copytree(stub, stub.parent / "teammate")
    okazu("promote", "cron@2")
    commands.okazu(teammate, "promote", "cron@1", **storage)
    judge(stub, "cron@1", False)
    with hosting(stub, **storage) as server:
        assert version(server) == "cron@2" and served(okazu, **storage) == [0, 1]


def test_a_decision_replaces_only_those_whose_models_it_covers(storage, okazu, stub):
    shared, release = (
        Storage(storage["OKAZU_STORAGE"], "p"),
        Lock.of(stub).models["stub"].adapters["cron"],
    )
    for_all = Decision(root="", releases={"llamacpp": {"a": release}})
    steps = [(for_all, 1), (Decision(root="", gone=["b"]), 2)]
    steps += [(for_all.model_copy(update={"only": ["b"]}), 2), (for_all, 1)]
    for decision, left in steps:
        shared.publish("cron", decision)
        assert len(shared.listed()["cron"]) == left


def test_batch_and_llm_answer_with_the_stable_version_and_name_it(okazu, stub, fake, monkeypatch):
    okazu("promote", "cron@2", "--share", "90%")
    rows = [{"prompt": "Hi", "model": "cron"}] * 20 + [{"prompt": "Hi", "model": "cron@2"}]
    rows += [{"body": {"model": "cron", "prompt": "Hi"}}] * 20
    (stub / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    okazu("batch", "in.jsonl", "out.jsonl", "--max-tokens", 1)
    lines = map(json.loads, (stub / "out.jsonl").read_text().splitlines())
    named = [e.get("version") or e["response"]["body"]["system_fingerprint"] for e in lines]
    assert named == ["cron@1"] * 20 + ["cron@2"] + ["cron@1"] * 20
    for name, value in fake.items():
        monkeypatch.setenv(name, str(value))
    with package.LLM("cron", project=stub) as llm:
        assert {llm.generate("Hi", max_tokens=1).version for _ in range(20)} == {"cron@1"}


@pytest.mark.parametrize("fault", ["die", "hang", "freeze"])
@pytest.mark.suite("slow")
def test_an_engine_that_dies_or_freezes_ends_a_comparison(okazu, stub, fault):
    append(stub / "models/stub.yaml", "slots: 1")
    prompt, program = (
        "die" if fault == "die" else "hang",
        fake_program(stub, FAKE_HANG_MARK=stub / "asked"),
    )
    (stub / "examples.csv").write_text("prompt,completion\n" + f"{prompt},a\nHi,b\n" * 3)

    def freeze():
        def engines():
            children = psutil.Process().children(recursive=True)
            return [each for each in children if each.name() == "llama-server"]

        [engine] = until(engines)
        until((stub / "asked").exists)
        engine.send_signal(signal.SIGSTOP)

    with ThreadPoolExecutor() as pool:
        frozen = pool.submit(freeze if fault == "freeze" else lambda: None)
        env = {"OKAZU_HANG_TIMEOUT": 2, "OKAZU_LLAMA_SERVER": program}
        error = okazu("compare", "cron@1", "cron@2", "--examples", "examples.csv", status=1, **env)
        frozen.result()
    assert "engine" in error.stderr.partition("Error: ")[2]


def test_a_follower_that_fails_once_tries_again_and_says_so(
    okazu, stub, storage, monkeypatch, caplog
):
    async def refuse(*_):
        raise RequestError("The engine could not load it.", status=500)

    with hosting(stub, **storage) as server:
        with monkeypatch.context() as patch:
            patch.setattr(AdapterTable, "_try", refuse)
            okazu("promote", "cron@1", **storage)
            until(lambda: server.metric("okazu_storage_behind") == 1)
        assert "cron stays as it is, unlike in shared storage, and is tried again" in caplog.text
        until(lambda: version(server) == "cron@1" and not server.metric("okazu_storage_behind"))


def test_a_storage_that_does_not_exist_is_named_and_not_made(okazu, stub, tmp_path, caplog):
    storage = {"OKAZU_STORAGE": str(tmp_path / "typo")}
    with hosting(stub, **storage) as server:
        assert server.metric("okazu_storage_up") == 0 and not (tmp_path / "typo").exists()
        assert "typo: there is no such folder or bucket" in caplog.text
        okazu("promote", "cron@1", **storage)
        until(lambda: version(server) == "cron@1" and server.metric("okazu_storage_up"))


@pytest.mark.parametrize("way", ["url", "storage"])
def test_each_live_version_has_its_own_evidence_and_the_canary_is_listed(
    okazu, stub, home, storage, way
):
    home("the server's")
    with hosting(
        shutil.copytree(stub, stub.parent / "replica"), OKAZU_ADMIN_KEY="admin", **storage
    ) as server:
        home("home")
        okazu = partial(okazu, OKAZU_LLAMA_SERVER=(program := server.runner.settings.llama_server))
        next_version(okazu, stub, 3)
        judge(stub, "cron@2", True, llama_server=program)
        judge(stub, "cron@3", False, llama_server=program)
        live = {"OKAZU_ADMIN_KEY": "admin", "OKAZU_URL": server.url}
        options = "cron@3", "--share", "10%", "--allow-failed"
        okazu("promote", *options, **(live if way == "url" else storage))
        until(lambda: server.call("GET", "/v1/models/cron@3").is_success)
        cards = {e["id"]: e["evidence"] for e in server.call("GET", "/playground/models").json()}
        for name, finding in {"cron": "cron@2", "cron@2": "cron@2", "cron@3": "cron@3"}.items():
            assert cards[name]["checks"][0]["finding"] == f"the run on {finding}"
        rows = [row.split()[2:5] for row in okazu("live", "list", **live).stdout.splitlines()]
        assert rows[1:3] == [["cron@2", "90%", "passed"], ["cron@3", "10%", "failed"]]


def test_a_new_decision_replaces_a_damaged_one(okazu, stub, storage):
    okazu("promote", "cron@2", **storage)
    next(stub.parent.glob("storage/projects/*/decisions/*")).write_text("")
    with hosting(stub, **storage) as server:
        okazu("promote", "cron@1", **storage)
        until(lambda: version(server) == "cron@1")


def test_a_removed_version_that_is_promoted_again_is_on_the_way_back(okazu, stub):
    for seed in (3, 4):
        next_version(okazu, stub, seed)
    okazu("remove", "cron@2", "--yes")
    for command in (["promote", "cron@2"], ["promote", "cron@4"], ["rollback", "cron"]):
        okazu(*command)
    assert served(okazu) == [0, 1, 0, 0]


def test_a_merged_model_does_not_take_the_weights_that_git_gave_its_number(
    okazu, stub, monkeypatch
):
    def merge(model, base, adapter, inputs, context):
        def make(draft):
            shutil.copy(base.weights, draft)
            return Description(model=base.model)

        return context.store.ensure(model.name, "model", inputs, make, parent=base)

    monkeypatch.setattr("okazu.prepare.resolve.merge", merge)
    commit(stub)
    git(stub, "branch", "later")
    next_version(okazu, stub, 3)
    commit(stub)
    git(stub, "checkout", "-q", "later")
    next_version(okazu, stub, 4)
    (stub / "models/merged.yaml").write_text("base: stub\nmerge: cron@3\n")
    okazu("prepare", "merged")
    commit(stub)
    git(stub, "merge", "main", "-X", "ours", "-m", "merge")
    assert "what is now cron@4" in okazu("prepare", "merged", status=1).output
    (stub / "models/merged.yaml").write_text("base: stub\nmerge: cron@4\n")
    okazu("prepare", "merged")


def test_a_version_keeps_its_number_where_a_later_okazu_imports_its_base(
    okazu, stub, home, monkeypatch
):
    events = sorted(stub.glob("history/cron/*"))
    home("clone")
    monkeypatch.setattr("okazu.prepare.importing._MODEL_IMPORT", "later")
    okazu("prepare", "stub")
    assert sorted(stub.glob("history/cron/*")) == events and column(okazu, "stored")[1]
    with hosting(stub) as server:
        assert version(server) == "cron@2"
