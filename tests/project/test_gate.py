"""What failed gets no traffic, and what passed is said to only while that holds."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest

from okazu.engines import llamacpp
from okazu.engines.installs.environments import TRAINING
from okazu.errors import OkazuError
from okazu.project.shipping import shipment
from okazu.settings import load_settings
from okazu.store.entries import Store
from okazu.store.evidence import verdict_of
from okazu.store.lock import Lock
from tests.harness import commands, evidence
from tests.harness.inprocess import hosting
from tests.harness.processes import until
from tests.harness.projects import append
from tests.harness.stubs import fake_program
from tests.harness.training import stub_training, write_records
from tests.project.conftest import column, next_version, served, version

pytestmark = pytest.mark.usefixtures("home")
UPDATE = "--name", "cron", "--update"


@pytest.fixture
def judge(stub, fake):
    return partial(evidence.judge, stub, llama_server=fake["OKAZU_LLAMA_SERVER"])


def shipped(project, **settings):
    return shipment(project, load_settings(**settings)).models["stub"].adapters["cron"]


def test_with_no_promotion_the_newest_that_has_not_failed_is_served(okazu, stub, judge, capsys):
    judge("cron@2", False)
    with hosting(stub) as server:
        assert version(server) == "cron@1"
        assert server.call("GET", "/v1/models/cron@2").status_code == 404
    assert "cron@2 failed `okazu verify`, so cron stays on cron@1" in capsys.readouterr().err
    assert served(okazu) == [1, 0] and shipped(stub).stable.number == 1
    judge("cron@1", False)
    with pytest.raises(OkazuError, match=r"cron@2 failed .* --allow-failed"), hosting(stub):
        pass
    judge("cron@2", True)
    assert served(okazu) == [0, 1]


def test_a_variant_that_failed_is_not_served_or_shipped(okazu, stub, judge):
    judge("stub-q4", False, check="divergence")
    for use in (
        lambda: hosting(stub, "stub-q4").__enter__(),
        lambda: shipped(stub, models="stub-q4"),
    ):
        with pytest.raises(OkazuError, match="stub-q4 failed `okazu verify`"):
            use()
    with hosting(stub, "stub-q4", OKAZU_ALLOW_FAILED=1) as server:
        assert version(server) == "cron@2"


def test_a_failure_holds_on_every_variant_on_which_it_has_not_passed(okazu, stub, judge):
    okazu("promote", "cron@2")
    judge("cron@2", False, "stub-q4")
    judge("cron@2", True, "stub")
    assert shipped(stub).stable.number == 2
    with pytest.raises(OkazuError, match="cron@2 failed `okazu verify` on stub-q4"):
        shipped(stub, models="stub-q8")


def test_a_canary_and_a_rollback_pass_over_a_failed_version(okazu, stub, judge):
    judge("cron@2", False)
    next_version(okazu, stub, 3)
    okazu("promote", "cron@3", "--share", "10%")
    assert served(okazu) == [0.9, 0, 0.1]
    okazu("promote", "cron@2", "--allow-failed")
    okazu("promote", "cron@3")
    assert "passes over it" in okazu("rollback", "cron").stderr
    assert served(okazu) == [1, 0, 0]
    judge("cron@1", False)
    assert "cron@1 failed" in okazu("promote", "cron@3", "--share", "10%", status=1).stderr


@pytest.mark.parametrize("runs", [[False], [False, True, False], [False, None]])
def test_a_failure_stands_until_those_weights_pass(okazu, stub, judge, home, runs):
    append(stub / "adapters/cron.yaml", "verify: {examples: examples.csv}")
    examples = write_records(stub / "adapters/examples.csv", "yes")
    okazu("promote", "cron@2")
    for passed in runs:
        judge("cron@2", passed)
    append(examples, "")
    with pytest.raises(OkazuError, match="cron@2 failed"):
        shipped(stub)
    assert "FAILED" in okazu("list").stdout
    home("a clone's")
    okazu("prepare", "stub")
    assert "cron@2 failed" in okazu("promote", "cron@2", status=1).stderr


def test_another_projects_failure_on_the_same_weights_is_its_own(okazu, stub, judge, fake):
    other = shutil.copytree(stub, stub.parent / "other", ignore=shutil.ignore_patterns("history"))
    judge("cron@2", False)
    commands.okazu(other, "promote", "cron", **fake)


def test_the_admin_route_refuses_a_failed_version_too(okazu, stub, judge):
    body = {"tag": Lock.of(stub).models["stub"].adapters["cron"].get(1).served.tag}
    with hosting(stub, OKAZU_ADMIN_KEY="admin") as server:
        put = partial(server.call, "PUT", "/admin/adapters/cron", key="admin")
        judge("cron@1", False)
        assert put(body).status_code == 409 and version(server) == "cron@2"
        assert put(body | {"allow_failed": True}).is_success and version(server) == "cron@1"


def test_what_compare_found_worse_needs_a_flag_and_history_tells_all(okazu, stub):
    append(stub / "adapters/cron.yaml", "verify: {match: contains, max_tokens: 2}")
    first = column(okazu, "tag")[0]  # The fake engine answers with its weights' tag.
    rows = "".join(f"{number},{first}\n" for number in range(12))
    (stub / "examples.csv").write_text(f"prompt,completion\n{rows}")
    okazu("compare", "cron@1", "cron@2", "--examples", "examples.csv", status=1)
    for share in ([], ["--share", "5%"]):
        refused = okazu("promote", "cron", *share, status=1).stderr
        assert "`okazu compare` found cron@2 worse than cron@1" in refused
    okazu("promote", "cron", "--allow-failed")
    okazu("rollback", "cron")
    shown = okazu("history", "cron").stdout
    assert "examples.csv on stub 100%" in shown and "examples.csv on stub 0%" in shown
    assert "promoted, with cron@2 for 100%" in shown and "rolled back, with cron@1" in shown


def verdicts(okazu, name, **env):
    return [
        e["verdict"] for e in json.loads(okazu("show", name, "--json", **env).stdout)["evidence"]
    ]


def test_a_pass_does_not_count_for_an_entry_that_is_made_again(okazu, stub, judge, monkeypatch):
    stub_training(monkeypatch)
    okazu("train", write_records(stub / "router.csv", "yes"))
    judge("router@1", True)
    assert verdicts(okazu, "router") == ["passed"]
    Store.open().delete(Store.open().versions("router")[0].tag)
    okazu("prepare", "stub")
    assert verdicts(okazu, "router") == [] and "router@2" in okazu("list").stdout


def test_a_pass_does_not_count_for_another_build_of_the_engine(okazu, stub, tmp_path, monkeypatch):
    program = fake_program(tmp_path)
    evidence.judge(stub, "cron@2", True, llama_server=program)
    assert verdicts(okazu, "cron", OKAZU_LLAMA_SERVER=program) == ["passed"]
    fake_program(tmp_path, FAKE_PATCHED=1)
    assert verdicts(okazu, "cron", OKAZU_LLAMA_SERVER=program) == ["not proven"]

    evidence.judge(stub, "cron@2", True)
    assert verdicts(okazu, "cron", OKAZU_LLAMA_SERVER="") == ["passed"]
    monkeypatch.setattr(llamacpp, "ENGINE", replace(llamacpp.ENGINE, patches=lambda: "other"))
    assert verdicts(okazu, "cron", OKAZU_LLAMA_SERVER="") == ["not proven"]
    assert "not proven: it passed on" in okazu("list", OKAZU_LLAMA_SERVER="").stdout


def test_with_no_reference_and_no_examples_nothing_is_proven():
    noise = {"effect": True, "prompts": True, "base": True, "divergence": None, "examples": None}
    assert verdict_of(noise) == "not proven"
    assert verdict_of(noise | {"examples": True}) == "passed"
    assert verdict_of(noise | {"effect": False}) == "failed"


def test_an_upgrade_of_the_tools_trains_and_imports_nothing(okazu, stub, judge, monkeypatch):
    runs = stub_training(monkeypatch)
    okazu("train", data := write_records(stub / "router.csv", "yes"))
    judge("router@1", True)
    before = Lock.of(stub)
    monkeypatch.setattr(type(TRAINING), "version", lambda *_: "a later one")
    for tool in ("_MODEL_IMPORT", "_ADAPTER_IMPORT"):
        monkeypatch.setattr(f"okazu.prepare.importing.{tool}", "a later one")
    okazu("prepare", "stub")
    assert Lock.of(stub) == before and verdicts(okazu, "router") == ["passed"]
    write_records(data, "no")
    okazu("promote", "router@1")
    assert runs == ["router"] and "out of date" in okazu("list").stdout
    okazu("prepare", "stub")
    assert runs == ["router"] * 2


def test_a_rollback_takes_traffic_off_a_failed_version_that_was_never_promoted(okazu, stub, judge):
    next_version(okazu, stub, 3)
    (storage := stub.parent / "storage").mkdir()
    with hosting(stub, OKAZU_STORAGE=str(storage), FAKE_PATCHED=1) as server:
        judge("cron@3", False)
        okazu("rollback", "cron", OKAZU_STORAGE=storage)
        until(lambda: version(server) == "cron@2")


@pytest.mark.parametrize("way", ["storage", "url"])
def test_a_clone_that_does_not_know_of_a_failure_cannot_promote_it(
    okazu, stub, judge, home, fake, way
):
    (folder := stub.parent / "storage").mkdir()
    storage = {"OKAZU_STORAGE": str(folder)}
    mate = partial(commands.okazu, shutil.copytree(stub, stub.parent / "mate"), **fake)
    judge("cron@2", False)
    okazu("push", **storage)
    with hosting(stub, OKAZU_ADMIN_KEY="admin", FAKE_PATCHED=1, **storage) as server:
        home("other")
        mate("prepare", "stub")
        told = (
            storage if way == "storage" else {"OKAZU_ADMIN_KEY": "admin", "OKAZU_URL": server.url}
        )
        mate("promote", "cron@1", **told)
        said = mate("promote", "cron@2", status=int(way == "url"), **told).output
        if way == "storage":
            until(lambda: server.metric("okazu_storage_behind"))
        else:
            assert "failed `okazu verify`" in said
        assert version(server) == "cron@1"
        if way == "storage":
            home("home")
            assert served(okazu, **storage) == [1, 0]
            home("other")
        mate("promote", "cron@2", "--allow-failed", **told)
        until(lambda: version(server) == "cron@2")


def test_failed_weights_stay_failed_under_another_name_or_a_later_import(
    okazu, stub, judge, home, monkeypatch
):
    judge("cron@2", False)
    okazu("add", shutil.copy(stub.parent / "run-2.gguf", stub.parent / "x.gguf"), *UPDATE)
    assert served(okazu) == [1, 0, 0]
    okazu("push", OKAZU_STORAGE=stub.parent / "storage")
    home("clone")
    monkeypatch.setattr("okazu.prepare.importing._ADAPTER_IMPORT", "later")
    okazu("prepare", "stub")
    assert served(okazu) == [1, 0, 0, 0]


def test_a_worse_version_gets_no_larger_share_and_is_not_added_live(okazu, stub):
    append(stub / "adapters/cron.yaml", "verify: {match: contains, max_tokens: 2}")
    first = column(okazu, "tag")[0]
    rows = "".join(f"{n},{first}\n" for n in range(12))
    (stub / "examples.csv").write_text(f"prompt,completion\n{rows}")
    okazu("promote", "cron@2", "--share", "5%")
    okazu("compare", "cron@1", "cron@2", "--examples", "examples.csv", status=1)
    for command in (["promote", "cron@2", "--share", "99%"], ["live", "add", "cron@2"]):
        said = okazu(*command, status=1, OKAZU_STORAGE=stub.parent / "storage").output
        assert "found cron@2 worse than cron@1" in said
    okazu("promote", "cron@2", "--share", "2%")
