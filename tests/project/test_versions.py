"""An adapter's versions, from a new one to promotion, shared storage and pruning."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import fsspec.implementations.local
import pytest

from okazu.catalog.yaml_file import with_keys
from okazu.errors import OkazuError
from okazu.project.start import ready_to_serve
from okazu.settings import load_settings
from okazu.store.entries import Store
from okazu.store.lock import Lock
from okazu.store.manifest import Description
from okazu.store.shared import Storage
from tests.harness import commands
from tests.harness.evidence import judge
from tests.harness.inprocess import hosting
from tests.harness.loads import under_load
from tests.harness.processes import until
from tests.harness.projects import append
from tests.harness.stubs import write_adapter
from tests.project.conftest import next_version, served, version

pytestmark = pytest.mark.usefixtures("home")


def test_the_newest_is_served_until_one_is_promoted(okazu, stub):
    assert served(okazu) == [0, 1]
    okazu("rollback", "cron")
    assert "cron still serves version 1" in next_version(okazu, stub, 3).stdout
    okazu("promote", "cron@3", "--share", "25%")
    assert served(okazu) == [0.75, 0, 0.25]
    with hosting(stub) as server:
        tags = {
            f"cron@{v.number}": v.served.tag
            for v in Lock.of(stub).models["stub"].adapters["cron"].versions
        }
        for name in ("cron@2", "STUB:cron@3"):
            reply = server.ask(name, "Hi", max_tokens=1)
            assert name.endswith(reply.system_fingerprint)
            assert reply.choices[0].message.content.strip() == tags[reply.system_fingerprint]
        seen = [{version(server, user=f"u{user}") for _ in range(2)} for user in range(60)]
        assert 5 < seen.count({"cron@3"}) == 60 - seen.count({"cron@1"}) < 27
        assert "Choose from: cron@1, cron@2, cron@3" in server.call("GET", "/v1/models/cron@4").text
    okazu("promote", "cron")
    okazu("rollback", "cron")
    assert served(okazu) == [1, 0, 0]
    assert "no earlier version" in okazu("rollback", "cron", status=1).stderr
    assert "no version 9. Choose from: 1, 2, 3" in okazu("promote", "cron@9", status=1).stderr


def test_a_lock_from_before_there_were_versions_gives_version_1(stub, fake):
    okazu = partial(commands.okazu, stub, **fake)
    okazu("prepare", "stub")
    shutil.rmtree(stub / "history")
    write_adapter(stub / "adapters/cron.gguf", seed=7)
    assert "out of date" in okazu("list").stdout
    okazu("prepare", "stub")
    assert served(okazu) == [0, 1] and "out of date" not in okazu("list").stdout


def test_a_failure_outlasts_an_edit_of_its_checks_and_needs_a_flag_and_is_then_warned_of(
    okazu, stub, fake, capsys
):
    judge(stub, "cron@2", False)
    append(stub / "adapters/cron.yaml", "verify: {min_pass_rate: 10%}")
    shown = okazu("show", "cron@2").stdout
    assert "FAILED on llamacpp, not as now served, before its checks changed" in shown
    assert "--allow-failed" in okazu("promote", "cron@2", status=1).stderr
    okazu("promote", "cron@2", "--allow-failed")
    ready_to_serve(stub, load_settings(llama_server=fake["OKAZU_LLAMA_SERVER"]))
    assert "cron@2 failed `okazu verify` on stub, and is served anyway" in capsys.readouterr().err


@pytest.mark.parametrize(
    "save", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-16")]
)
def test_an_update_keeps_the_rest_of_a_declaration(save):
    text = "# Ours\nbase: a\nTrain:\n  data: x\n\n# Checks\nverify: {match: exact}  # why"
    kept = "# Ours\nsource: ./b\nbase: a\n\n# Checks\nverify: {match: exact}  # why\n"
    assert with_keys(save(text), {"train": None, "source": "./b"}) == kept


def test_a_promotion_reaches_a_running_server_with_no_failed_request(okazu, stub):
    with hosting(stub, OKAZU_ADMIN_KEY="admin", FAKE_PATCHED=1) as server:
        next_version(okazu, stub, 3)
        okazu("rollback", "cron")
        live = partial(okazu, OKAZU_ADMIN_KEY="admin", OKAZU_URL=server.url)
        with under_load(2, lambda: version(server)) as results:
            live("promote", "cron@3", "--share", "50%")
            until(lambda: {each for _, each in results[-20:]} == {"cron@2", "cron@3"})
            live("rollback", "cron")
        assert {each for _, each in results} == {"cron@2", "cron@3"}
        assert {version(server) for _ in range(10)} == {"cron@2"}


def test_replicas_follow_shared_storage_after_a_restart_and_while_it_is_away(okazu, stub, home):
    storage = {"OKAZU_STORAGE": str(stub.parent / "storage"), "FAKE_PATCHED": 1}
    replica = shutil.copytree(stub, stub.parent / "replica")
    next_version(okazu, stub, 3)
    home("replicas")
    with (
        hosting(replica, **storage, OKAZU_ADMIN_KEY="admin") as one,
        hosting(replica, **storage) as two,
    ):
        home("home")
        okazu("promote", "cron@3", **storage)
        until(lambda: version(one) == version(two) == "cron@3")
        one.call("DELETE", "/admin/adapters/support", key="admin").raise_for_status()
        until(lambda: two.call("GET", "/v1/models/support").status_code == 404)
    for place in ("replicas", "third"):
        home(place)
        with hosting(replica, **storage) as later:
            assert version(later) == "cron@3"
    shutil.rmtree(storage["OKAZU_STORAGE"])
    with hosting(replica, **storage) as alone:
        assert (
            version(alone) == "cron@3"
            and alone.call("GET", "/v1/models/support").status_code == 404
        )


def test_prune_frees_the_fetched_versions_that_storage_has_moved_on_from(okazu, stub, home, fake):
    storage = {"OKAZU_STORAGE": str(stub.parent / "storage"), "FAKE_PATCHED": 1}
    replica = shutil.copytree(stub, stub.parent / "replica")
    fetched = Store(stub.parent / "replicas/okazu/followed/models")
    for number in (3, 4):
        home("home")
        next_version(okazu, stub, number)
        okazu("promote", f"cron@{number}", **storage)
        home("replicas")
        with hosting(replica, **storage) as server:
            assert version(server) == f"cron@{number}"
            commands.okazu(replica, "prune", **fake)
    assert len(fetched.everything()) == 2
    commands.okazu(replica, "prune", **fake)
    assert len(fetched.everything()) == 1
    shutil.rmtree(storage["OKAZU_STORAGE"])
    with hosting(replica, **storage) as alone:
        assert version(alone) == "cron@4"


def test_an_altered_file_in_storage_is_never_served(okazu, stub, home, caplog):
    storage = {"OKAZU_STORAGE": str(stub.parent / "storage")}
    replica = shutil.copytree(stub, stub.parent / "replica")
    next_version(okazu, stub, 3)
    okazu("promote", "cron@3", **storage)
    [blob] = [
        each for each in stub.parent.glob("storage/blobs/*") if each.read_bytes()[:4] == b"GGUF"
    ]
    blob.write_bytes(blob.read_bytes()[:-1] + b"!")
    home("replica")
    with hosting(replica, **storage) as server:
        assert version(server) == "cron@2" and "in shared storage was altered" in caplog.text
        blob.unlink()
        home("home")
        okazu("push", **storage)
        until(lambda: version(server) == "cron@3")


def test_a_push_that_dies_at_any_write_or_races_another_shows_only_whole_entries(
    okazu, stub, home, monkeypatch
):
    entry = Store.open().find(Lock.of(stub).models["stub"].adapters["cron"].stable.weights)
    files, writes = fsspec.implementations.local.LocalFileSystem, []

    def dying(usual, *arguments):
        if writes.pop():
            Path(arguments[1]).write_bytes(b"cut")
            raise KeyboardInterrupt
        return usual(*arguments)

    for last in range(3):
        storage, writes[:] = (
            Storage(str(stub.parent / f"storage-{last}"), ""),
            [True, *[False] * last],
        )
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(files, "mv", lambda *given, usual=files.mv: dying(usual, *given))
            storage.push(entry)
        assert not storage.has(entry.ref)
        with ThreadPoolExecutor() as pool:
            list(pool.map(storage.push, [entry] * 4))
        home(f"other-{last}")
        assert storage.pull(entry.ref, Store.open(), entry.tag).manifest == entry.manifest


def test_a_clone_pulls_and_serves_without_the_sources(okazu, stub, home, fake):
    storage = {"OKAZU_STORAGE": f"memory://{stub.parent.name}", **fake}
    okazu("rollback", "cron")
    okazu("push", **storage)
    with hosting(stub) as server:
        answers = [server.answer(name, "Hi") for name in ("cron", "cron@2", "support")]
    clone = shutil.copytree(stub, stub.parent / "clone", ignore=shutil.ignore_patterns("*.gguf"))
    (stub.parent / "run-2.gguf").unlink()
    home("empty")
    assert "okazu pull" in commands.refusal(clone, "promote", "cron@1", **fake)
    commands.okazu(clone, "pull", **storage)
    assert "does not exist, so cron:" in commands.okazu(clone, "prepare", "stub", **fake).stderr
    with hosting(clone) as server:
        assert [server.answer(name, "Hi") for name in ("cron", "cron@2", "support")] == answers


def test_a_typo_in_a_source_is_not_taken_for_one_that_is_gone(okazu, stub):
    (stub / "adapters/support.yaml").write_text("base: stub\nsource: ./suport.gguf")
    assert "suport.gguf does not exist" in okazu("prepare", "stub", status=1).stderr


def test_an_altered_weight_file_is_named_at_start_and_mended_by_prepare(okazu, stub, fake):
    start = partial(ready_to_serve, stub, load_settings(llama_server=fake["OKAZU_LLAMA_SERVER"]))
    file = Store.open().get(start().models["stub"].adapters["cron"].stable.served.tag).weights
    whole = file.read_bytes()
    file.write_bytes(whole[:-1] + b"!")
    with pytest.raises(OkazuError, match=f"{file} was altered. Run `okazu prepare`"):
        start()
    okazu("prepare", "stub")
    assert start() and file.read_bytes() == whole


def test_prune_frees_old_versions_but_nothing_that_anyone_needs(okazu, stub, fake):
    def stored():
        return [each["stored"] for each in json.loads(okazu("history", "cron", "--json").stdout)]

    def make(draft):
        (draft / "model.gguf").write_text("x")
        return Description()

    strangers = Store.open().ensure("strangers", "model", {}, make)
    with hosting(stub):
        for number in (3, 4):
            next_version(okazu, stub, number)
        assert "a running server uses it" in okazu("prune").stdout and all(stored())
    assert "This would free" in okazu("prune", "--dry-run").stdout and all(stored())
    okazu("prune")
    assert stored() == [False, False, True, True] and strangers.weights.exists()
    okazu("rollback", "cron")
    with hosting(stub) as server:
        assert version(server) == "cron@3"
