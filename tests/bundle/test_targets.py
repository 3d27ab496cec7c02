import os
import re
import sys
from pathlib import Path

import pytest
import yaml

from okazu.bundle.deploying import TARGETS, Options, deploy
from okazu.errors import OkazuError
from tests.bundle.conftest import built
from tests.harness.commands import okazu, refusal
from tests.harness.processes import (
    BENTOML,
    free_port,
    run,
    started,
)
from tests.harness.projects import CRON, CRON_PROMPT, ROOT
from tests.harness.tools import INDEX, environment


@pytest.mark.suite("images")
@pytest.mark.parametrize("has_features", [False, True])
def test_skypilot_parses_the_task(written, features, has_features):
    folder = written("skypilot", **({"features": features} if has_features else {}))
    script = (
        "import sky, yaml; config = yaml.safe_load(open('task.yaml'));"
        "given = [(name, 'k') for name in config['secrets']];"
        "task = sky.Task.from_yaml_config(config, secrets_overrides=given);"
        "task.expand_and_validate_file_mounts();"
        "print(task.service.lb_stream_timeout_seconds, task.service.readiness_path,"
        "[next(iter(task.resources)).accelerators])"
    )
    python = environment("skypilot==0.14.1") / "python"
    env = {"SKYPILOT_DISABLE_USAGE_COLLECTION": 1, "HOME": folder}
    printed = run(folder, "unshare", "-rn", python, "-c", script, **env).stdout
    assert f"600 /readyz [{ {'L4': 2} if written.on_gpu else None }]" in printed


def test_the_options_reach_the_files(stub_bento, tmp_path):
    options = ["--image", "a:1", "--secret", "keys", "--platform", "arm64", "--replicas", 3]
    done = okazu(stub_bento[0], "deploy", "Kubernetes", "--out", tmp_path, *options)
    assert "kubectl apply -f okazu.yaml" in done.stdout and "Warning" not in done.stderr
    deployment, *_, scaler = yaml.safe_load_all((tmp_path / "okazu.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert container["env"][0]["valueFrom"]["secretKeyRef"]["name"] == "keys"
    assert (container["image"], pod["nodeSelector"]["kubernetes.io/arch"]) == ("a:1", "arm64")
    assert (scaler["spec"]["minReplicas"], scaler["spec"]["maxReplicas"]) == (3, 5)


@pytest.mark.parametrize(
    ("where", "options", "message"),
    [
        ("compose", {"address": "a:1"}, "--address means nothing to compose"),
        ("skypilot", {"spare_gpu": True}, "--spare-gpu means nothing to skypilot"),
        ("kubernetes", {"spare_gpu": True}, "runs on a CPU"),
        ("compose", {"gpu": "h100"}, "runs on a CPU. Leave out --gpu"),
        ("compose", {"gpu": "H10"}, "knows no GPU 'H10'. Did you mean H100"),
        ("kubernetes", {"claim": "A_b"}, "not a valid --claim"),
        ("kubernetes", {"image": "a b"}, "not a valid --image"),
        ("kubernetes", {"replicas": 3, "max_replicas": 2}, "below the 3 of --replicas"),
        ("bentocloud", {"name": "My_Model"}, "cannot name a deployment"),
        ("ray", {"storage": "nowhere://a"}, "Protocol not known"),
        ("ray", {"address": "http://127.0.0.1:8265"}, "serve deploy serve.yaml"),
    ],
)
def test_a_bad_option_names_its_fix(stub_bento, tmp_path, where, options, message):
    usual = {"tag": None, "out": tmp_path, "force": False, "dry_run": False, "say": print}
    with pytest.raises(OkazuError, match=message):
        deploy(where, stub_bento[0], Options(**options), **usual)


@pytest.mark.parametrize("where", ["compose", "kubernetes", "skypilot", "ray"])
def test_a_deployment_is_open_only_if_the_user_chose_that(stub_bento, tmp_path, where):
    def written(*options, **env):
        okazu(stub_bento[0], "deploy", where, "--out", tmp_path, "--dry-run", *options, **env)
        return "".join(file.read_text() for file in tmp_path.glob("*.yaml"))

    keyed, allowed = written(), {"OKAZU_ALLOW_ANONYMOUS": 1}
    needs_key = re.compile(r"secretKeyRef|secretRef|METRICS_KEY|secrets:|OKAZU_API_KEY:\?")
    assert needs_key.search(keyed) and "anonymous" not in keyed.lower()
    assert written(OKAZU_ALLOW_ANONYMOUS=0) == written(OKAZU_API_KEY="k", **allowed) == keyed
    if "secret" in TARGETS[where].options:
        assert "anonymous" not in written("--secret", "keys", **allowed).lower()
    assert "allow_anonymous" in (text := written(**allowed)).lower() and not needs_key.search(text)


def test_a_file_with_the_storages_password_is_private(stub_bento, tmp_path):
    command = [stub_bento[0], "deploy", "ray", "--out", tmp_path, "--dry-run"]
    okazu(*command, OKAZU_STORAGE="sftp://me:hunter2@example.invalid/okazu")
    holders = [file for file in tmp_path.glob("*.yaml") if "hunter2" in file.read_text()]
    assert {file.stat().st_mode & 0o777 for file in holders} == {0o600}


def test_a_new_target_is_one_file_and_one_row(stub_bento, tmp_path):
    (tmp_path / "dummy.py").write_text(
        "from okazu.bundle.targets.contract import Plan, Target\n"
        "TARGET = Target(lambda spec: Plan({'job': spec.image}, ['submit job']), ('image',))"
    )
    code = (
        "import sys, okazu.registry; okazu.registry.TARGET_MODULES['dummy'] = 'dummy';"
        "from okazu.cli import main; assert 'bentoml' not in sys.modules; main()"
    )
    options = ["--bento", stub_bento[1].tag, "--image", "a:1"]
    printed = run(tmp_path, sys.executable, "-c", code, "deploy", "dummy", *options).stdout
    assert printed.endswith("cd deploy/dummy\n  submit job\n")
    assert (tmp_path / "deploy/dummy/job").read_text().endswith("\na:1")


@pytest.mark.suite("slow")
def test_the_docs_commands_for_a_rented_box_work_as_written(stub, fake, tmp_path):
    page = (ROOT / "docs/deploying.md").read_text().partition("## A rented GPU box")[2]
    on_laptop, on_box = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[:2]
    (box := tmp_path / "the box").mkdir()
    env = {"PATH": f"{Path(BENTOML).parent}:{os.environ['PATH']}", **fake}
    # Only the engine differs, and scp copies to a folder.
    script = f'scp() {{ cp "$1" "{box}"; }}\n' + on_laptop.replace("vllm", "llamacpp")
    run(stub, "bash", "-ec", script, BENTOML_HOME=tmp_path / "laptop", **env)
    port = free_port()
    env |= {"BENTOML_HOME": tmp_path / "home", "BENTOML_PORT": port}
    *before, last = on_box.splitlines()
    run(box, "bash", "-ec", "\n".join(before), **env)
    with started(box, ["bash", "-c", f"exec env {last}"], port, **env) as server:
        assert server.status("/v1/models") == 401
        server.client.api_key = "..."
        assert server.answer("cron", "Hi").startswith("cron")


def test_a_written_file_is_replaced_unless_it_was_edited(stub_bento, tmp_path):
    command = [stub_bento[0], "deploy", "compose", "--out", tmp_path]
    okazu(*command)
    okazu(*command, "--replicas", 3)
    file = tmp_path / "nginx.conf"
    file.write_text(file.read_text().replace("okazu-3", "mine"))
    assert "nginx.conf has edits of yours" in refusal(*command)
    assert "mine" in file.read_text()


@pytest.mark.suite("images")
def test_the_openllm_cli_lists_and_serves_a_published_bento(project, tmp_path):
    repo = tmp_path / "repo"
    built(project, "smollm2-q4", "--name", "own", "--version", "v1", "--openllm-repo", repo)
    openllm = (
        environment("openllm==0.6.30", "typer==0.15.3", "click==8.1.8", "setuptools<81") / "openllm"
    )
    env = {"OPENLLM_TEST_REPO": repo, "OPENLLM_HOME": tmp_path / "home", **INDEX}
    assert "own:v1" in run(tmp_path, openllm, "model", "list", **env).stdout
    port = free_port()
    command = [openllm, "serve", "own:v1", "--port", port]
    with started(tmp_path, command, port, BENTOML_HOST="127.0.0.1", **env) as server:
        assert server.answer("cron", CRON_PROMPT) == CRON
        for each in server.process.children():  # The CLI passes no signal on.
            each.terminate()
