import json
import os
import shlex
from pathlib import Path

import bentoml
import httpx
import pytest
import yaml
from bentoml._internal.cloud.schemas.schemasv2 import CreateDeploymentSchema
from bentoml._internal.cloud.schemas.utils import schema_from_object, schema_to_object

from okazu.bundle.targets.bentocloud import plan
from okazu.store.keys import add_key
from tests.bundle.conftest import spec_for
from tests.harness.cloud import bentocloud
from tests.harness.processes import BENTOML, okazu, refusal, run


def scaling(config):
    found = config["services"]["okazu"]["scaling"]
    return found["min_replicas"], found["max_replicas"]


@pytest.mark.suite("slow")
@pytest.mark.parametrize("in_default_cluster", [True, False])
def test_okazu_creates_updates_and_updates_again(stub_bento, tmp_path, in_default_cluster):
    project, bento = stub_bento
    with bentocloud("keys") as cloud:
        cluster = cloud.clusters[0 if in_default_cluster else 1]
        command = [project, "deploy", "bentocloud", "--out", tmp_path, "--secret", "keys"]
        command += [] if in_default_cluster else ["--cluster", cluster]
        assert "Deployed stub." in okazu(*command, **cloud.env).stdout
        assert "already has a deployment" in refusal(*command, **cloud.env)
        for replicas in (2, 3):
            okazu(*command, "--name", "stub", "--replicas", replicas, **cloud.env)
            assert scaling(cloud.deployments[cluster, "stub"]) == (replicas, replicas + 2)
    [config] = cloud.deployments.values()
    assert (config["bento"], config["secrets"]) == (str(bento.tag), ["keys"])
    assert config["access_authorization"]
    assert cloud.uploads.keys() == {str(each.tag) for each in (bento, *bento.info.all_models)}
    for each in bento.info.all_models:
        assert cloud.uploads[str(each.tag)] >= bentoml.models.get(each.tag).file_size > 0


@pytest.mark.suite("slow")
def test_the_printed_commands_create_update_and_update_again(stub_bento, tmp_path):
    with bentocloud() as cloud:
        for replicas, comment in ((1, "the first time"), (2, "after that"), (3, "after that")):
            options = ["--out", tmp_path, "--replicas", replicas]
            printed = okazu(stub_bento[0], "deploy", "bentocloud", *options).stdout
            assert "bentoml cloud login" in printed
            [line] = [each for each in printed.splitlines() if each.endswith(comment)]
            program, *arguments = shlex.split(line, comments=True)
            assert program == "bentoml"
            run(tmp_path, BENTOML, *arguments, **cloud.env)
            assert list(map(scaling, cloud.deployments.values())) == [(replicas, replicas + 2)]
        again = run(tmp_path, BENTOML, "deploy", "-f", "deployment.yaml", status=1, **cloud.env)
        assert "exists already" in again.stdout + again.stderr


@pytest.mark.suite("slow")
@pytest.mark.parametrize("by_hand", [False, True])
def test_named_keys_and_the_storages_password_go_as_secrets(stub_bento, tmp_path, by_hand):
    env = {"OKAZU_KEYS_FILE": tmp_path / "my keys.json", "OKAZU_STORAGE": "ftp://me:hush@a.invalid"}
    command = [stub_bento[0], "deploy", "bentocloud", "--out", tmp_path, "--name", "stub"]
    with bentocloud() as cloud:
        for name in ("first",) if by_hand else ("first", "second"):
            add_key(env["OKAZU_KEYS_FILE"], name, None, None)
            printed = okazu(*command, **env, **({} if by_hand else cloud.env)).stdout
        if by_hand:
            steps = printed.partition("bentoml cloud login\n")[2].splitlines()[:-1]
            path = f"{Path(BENTOML).parent}:{os.environ['PATH']}"
            run(tmp_path, "sh", "-ec", "\n".join(steps), PATH=path, **env, **cloud.env)
    assert "X-API-Key" in printed and "hush" not in printed
    [config], (files, storage) = cloud.deployments.values(), cloud.secrets.values()
    assert config["secrets"] == list(cloud.secrets) and "hush" not in str(config)
    [keys], [url] = files["items"], storage["items"]
    assert (url["key"], url["value"]) == ("OKAZU_STORAGE", env["OKAZU_STORAGE"])
    assert json.loads(keys["value"]) == json.loads(env["OKAZU_KEYS_FILE"].read_text())
    assert (files["type"], storage["type"]) == ("mountfile", "env")
    [variable] = config["services"]["okazu"]["envs"]
    assert (variable["name"], variable["value"]) == (
        "OKAZU_KEYS_FILE",
        f"{files['path']}/{keys['key']}",
    )


@pytest.mark.parametrize(
    ("token", "cluster", "body", "reason"),
    [
        ("other", "", {}, "no such token"),
        ("token", "default", {}, "no cluster default"),
        ("token", "", {"name": "a"}, "CreateDeploymentSchema"),
        ("token", "", {"name": "a", "bento": "b:1"}, "b:1 was not pushed"),
    ],
)
def test_the_stand_in_refuses(token, cluster, body, reason):
    with bentocloud() as cloud:
        url = f"{cloud.env['BENTO_CLOUD_API_ENDPOINT']}/api/v2/deployments?cluster={cluster}"
        reply = httpx.post(url, json=body, headers={"X-YATAI-API-TOKEN": token})
    assert reply.is_client_error and reason in reply.text


def test_bentomls_client_drops_no_key_of_the_config():
    def is_within(part, whole):
        if not isinstance(part, dict):
            return part == whole
        return all(key in whole and is_within(part[key], whole[key]) for key in part)

    config = yaml.safe_load(plan(spec_for("gpu")).files["deployment.yaml"])
    assert is_within(config, schema_to_object(schema_from_object(config, CreateDeploymentSchema)))
