"""What needs no cluster: the written files, and how a node fills its store."""

import sys

import pytest
import yaml

from okazu.bundle.exports import Export, download, export_of, upload
from okazu.errors import OkazuError
from okazu.store.contents import Contents
from okazu.store.entries import Store
from tests.bundle.conftest import built
from tests.harness.commands import okazu
from tests.harness.processes import run
from tests.harness.projects import ROOT, append


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "node/models")


@pytest.mark.parametrize("storage", ["{}/a [shared] folder", "file://{}", "memory://bucket/"])
def test_a_node_fetches_once_and_then_needs_no_storage(stub_bento, store, tmp_path, storage):
    export = export_of(stub_bento[1], storage.format(tmp_path))
    upload(stub_bento[1], export)
    Contents.of(download(export, store)).check(store)
    assert download(Export("/gone", export.digest), store).exists()


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("models/cron*/*/*.gguf", r"\.gguf of cron.* was altered"),
        ("src/okazu.lock", "not the Bento that was deployed"),
    ],
)
def test_an_altered_export_never_enters_the_store(stub_bento, store, tmp_path, pattern, message):
    export = export_of(stub_bento[1], str(tmp_path))
    upload(stub_bento[1], export)
    with next(tmp_path.glob(f"okazu-*/{pattern}")).open("r+b") as file:
        file.write(b" ")
    with pytest.raises(OkazuError, match=message):
        download(export, store)
    assert not list(store.folder.glob("cron*"))


def test_the_files_hold_the_settings_and_no_key(stub_bento, tmp_path):
    from ray.serve.schema import ServeDeploySchema

    options = ["--dry-run", "--out", tmp_path, "--replicas", 2]
    okazu(stub_bento[0], "deploy", "ray", *options, OKAZU_API_KEY="hush", OKAZU_MAX_QUEUE=7)
    texts = [(tmp_path / name).read_text() for name in ("serve.yaml", "rayservice.yaml")]
    assert "hush" not in "".join(texts)
    for text in (texts[0], yaml.safe_load(texts[1])["spec"]["serveConfigV2"]):
        [application] = ServeDeploySchema(**yaml.safe_load(text)).applications
        assert application.args["settings"] == {"max_queue": "7"}
        replica = application.deployments[1]
        assert (replica.max_queued_requests, replica.autoscaling_config["max_replicas"]) == (7, 4)


def test_a_replica_asks_for_all_its_gpus(project):
    append(project / "models/smollm2.yaml", "tensor_parallel: 3")
    built(project, "--engine", "vllm")
    okazu(project, "deploy", "ray", "--dry-run")
    spec = yaml.safe_load((project / "deploy/ray/rayservice.yaml").read_text())["spec"]
    [application] = yaml.safe_load(spec["serveConfigV2"])["applications"]
    assert application["deployments"][1]["ray_actor_options"]["num_gpus"] == 3
    [workers] = spec["rayClusterConfig"]["workerGroupSpecs"]
    assert (
        workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 3
    )


@pytest.mark.parametrize("storage", ["bentos", "file://bentos"])
def test_a_relative_storage_means_the_same_on_every_node(
    stub_bento, tmp_path, monkeypatch, storage
):
    monkeypatch.chdir(tmp_path)
    assert export_of(stub_bento[1], storage).url.startswith(f"{tmp_path}/bentos/okazu-")


def test_one_machine_does_not_import_ray():
    modules = "service, okazu.cli, okazu.cluster.target, okazu.service.deployment_hook"
    code = f"import sys, {modules}; print('ray' in sys.modules)"
    assert run(ROOT, sys.executable, "-c", code).stdout == "False\n"
