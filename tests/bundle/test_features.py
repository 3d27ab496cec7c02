"""Named keys, capture and shared storage, from the user's shell to what `okazu deploy` writes."""

import os

import pytest
import yaml

from okazu.bundle import deploying
from okazu.store.keys import add_key
from tests.harness.commands import okazu, refusal

TARGETS = ["compose", "kubernetes", "skypilot", "bentocloud"]
STORAGES = {
    "s3://bucket/a": {"AWS_SECRET_ACCESS_KEY": "hush", "AWS_ENDPOINT_URL": "https://s3.invalid"},
    "az://box/a": {"AZURE_STORAGE_SAS_TOKEN": "hush", "AZURE_STORAGE_ACCOUNT_NAME": "ours"},
    "ftp://me:hush@example.invalid/a": {},
}


@pytest.fixture
def deploy(stub_bento, tmp_path, monkeypatch):
    """It gives what was printed, with the warnings, and the text of all the files."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)

    def deploy(where, *options, **env):
        out = tmp_path / "out"
        done = okazu(stub_bento[0], "deploy", where, "--out", out, "--dry-run", *options, **env)
        return done.output, "".join(file.read_text() for file in sorted(out.iterdir()))

    return deploy


@pytest.fixture
def with_packages(monkeypatch):
    """To lock a Bento that has one takes the network."""
    monkeypatch.setattr(deploying, "_installs", lambda bento, package: True)


@pytest.fixture
def keys(tmp_path):
    add_key(file := tmp_path / "keys/team.json", "billing", None, None)
    return file


@pytest.mark.usefixtures("with_packages")
@pytest.mark.parametrize("url", STORAGES)
@pytest.mark.parametrize("where", TARGETS)
def test_a_storage_goes_along_and_no_secret_is_written_or_printed(deploy, where, url):
    env = {"OKAZU_STORAGE": url, **STORAGES[url]}
    printed, files = deploy(where, **env, AZURE_STORAGE_TENANT_ID="ours", OKAZU_API_KEY="hush")
    assert "hush" not in printed + files and "need a role" not in printed
    assert ("TENANT" in files) == url.startswith("az")
    for name, value in env.items():
        assert name in (printed + files if "hush" in value else files)
        assert "hush" in value or value in files


@pytest.mark.usefixtures("with_packages")
@pytest.mark.parametrize("where", TARGETS)
def test_googles_credentials_go_as_a_file(deploy, where, tmp_path, stub_bento):
    env = {"OKAZU_STORAGE": "gs://bucket/a"}
    assert "need a role" in deploy(where, **env)[0]
    env["GOOGLE_APPLICATION_CREDENTIALS"] = file = tmp_path / "account.json"
    command = [stub_bento[0], "deploy", where, "--out", tmp_path / "out"]
    assert "GOOGLE_APPLICATION_CREDENTIALS names no file" in refusal(*command, **env)
    file.write_text("hush")
    printed, files = deploy(where, **env)
    assert str(file) in printed + files and "/google.json" in files and "hush" not in files


@pytest.mark.parametrize("where", TARGETS)
def test_named_keys_go_along(deploy, where, keys, stub_bento):
    assert "OKAZU_KEYS_FILE" not in deploy(where)[1]
    printed, files = deploy(where, OKAZU_KEYS_FILE=keys)
    assert "OKAZU_KEYS_FILE" in files and str(keys.parent) in printed + files
    missing = keys.with_name("absent.json")
    assert "okazu keys add" in refusal(stub_bento[0], "deploy", where, OKAZU_KEYS_FILE=missing)


@pytest.mark.parametrize(
    ("where", "variable", "value", "reason"),
    [
        ("bentocloud", "OKAZU_CAPTURE", "/a", "no folder that lasts"),
        ("bentocloud", "OKAZU_STORAGE", "/a", "Set it to a URL"),
        ("skypilot", "OKAZU_STORAGE", "/a", "Set it to a URL"),
        ("kubernetes", "OKAZU_STORAGE", "/a", "--claim"),
        *((where, "OKAZU_STORAGE", "s3://a", "lacks s3fs") for where in TARGETS),
    ],
)
def test_what_cannot_go_along_is_named_and_left_out(deploy, where, variable, value, reason):
    printed, files = deploy(where, **{variable: value})
    assert f"do not get {variable}" in printed and reason in printed
    assert "do not follow a promotion" in printed
    if where == "compose":  # With no value, it would come from the shell, and stop each start.
        assert f"{variable}:" not in files and f"{variable}: null" in deploy(where)[1]
    else:
        assert files == deploy(where)[1]


def test_compose_mounts_no_folder_that_holds_more_than_the_keys(deploy, keys):
    (keys.parent / ".ssh").mkdir()
    printed, files = deploy("compose", OKAZU_KEYS_FILE=keys)
    assert "a folder of its own" in printed and str(keys.parent) not in files


def test_composes_replicas_may_write_their_folders_and_are_never_root(deploy, tmp_path):
    folders = {"OKAZU_CAPTURE": tmp_path / "new/captures", "OKAZU_STORAGE": tmp_path / "storage"}
    deploy("compose", **folders)
    replica = yaml.safe_load((tmp_path / "out/compose.yaml").read_text())["services"]["okazu-2"]
    mounts = {volume["target"]: volume["source"] for volume in replica["volumes"]}
    for name, folder in folders.items():
        assert mounts[replica["environment"][name]] == str(folder)
        assert replica["user"].startswith(f"${{RUN_AS:-{folder.stat().st_uid or 'not root'}:")
    assert folders["OKAZU_CAPTURE"].stat().st_mode & 0o077 == 0


def test_a_folder_with_other_files_keeps_its_owner_and_a_file_is_refused(
    deploy, tmp_path, stub_bento
):
    (tmp_path / "notes.txt").touch()
    printed, _ = deploy("compose", OKAZU_CAPTURE=tmp_path)
    assert ("cannot write to" in printed) == (os.getuid() == 0)
    assert tmp_path.stat().st_uid == os.getuid()
    command = [stub_bento[0], "deploy", "compose", "--out", tmp_path / "out"]
    assert "notes.txt" in refusal(*command, OKAZU_CAPTURE=tmp_path / "notes.txt")


def test_pods_keep_captures_and_a_storage_folder_on_a_claim(deploy, tmp_path):
    def claim(*options, **env):
        _, files = deploy("kubernetes", *options, OKAZU_CAPTURE="/a", **env)
        pod = next(yaml.safe_load_all((tmp_path / "out/okazu.yaml").read_text()))
        pod = pod["spec"]["template"]["spec"]
        [volume], [container] = pod["volumes"], pod["containers"]
        [mount], values = container["volumeMounts"], {e["name"]: e for e in container["env"]}
        for name in ("OKAZU_CAPTURE", *env):
            assert values[name]["value"].startswith(f"{mount['mountPath']}/")
        return volume["persistentVolumeClaim"]["claimName"], "PersistentVolumeClaim" in files

    assert claim("--claim", "nfs", OKAZU_STORAGE="/b") == ("nfs", False)
    assert claim() == ("stub", True)


@pytest.mark.parametrize("storage", ["s3://bucket/a", "/shared/okazu"])
def test_rays_files_carry_them_to_nodes_and_to_pods(deploy, keys, tmp_path, storage):
    env = {"OKAZU_KEYS_FILE": keys, "OKAZU_CAPTURE": "/a", "OKAZU_STORAGE": storage}
    printed, files = deploy("ray", "--storage", tmp_path / "b", **env, AWS_SECRET_ACCESS_KEY="hush")
    assert "hush" not in printed + files and "kubectl apply -f claim.yaml" in printed
    [application] = yaml.safe_load((tmp_path / "out/serve.yaml").read_text())["applications"]
    given = {f"OKAZU_{name.upper()}": v for name, v in application["args"]["settings"].items()}
    assert given == {name: str(value) for name, value in env.items()}

    service = yaml.safe_load((tmp_path / "out/rayservice.yaml").read_text())["spec"]
    assert yaml.safe_load(service["serveConfigV2"])["applications"][0]["args"]["settings"] == {}
    cluster, is_url = service["rayClusterConfig"], "://" in storage
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        [container] = group["template"]["spec"]["containers"]
        values = {each["name"]: each.get("value") for each in container["env"]}
        mounts = tuple(mount["mountPath"] for mount in container["volumeMounts"])
        assert all(values[name].startswith(mounts) for name in ("OKAZU_KEYS_FILE", "OKAZU_CAPTURE"))
        assert ("OKAZU_STORAGE" in values) == ("AWS_SECRET_ACCESS_KEY" in values) == is_url
    assert ("s3fs" in files, "do not get OKAZU_STORAGE" in printed) == (is_url, not is_url)
