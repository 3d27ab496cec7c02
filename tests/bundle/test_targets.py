import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from okazu.bundle.deploying import TARGETS, Options, deploy
from okazu.errors import OkazuError
from tests.bundle.conftest import built, spec_for
from tests.harness.commands import okazu, refusal
from tests.harness.processes import (
    BENTOML,
    Server,
    free_port,
    run,
    serving,
    started,
    until,
)
from tests.harness.projects import CRON, CRON_PROMPT, ROOT
from tests.harness.tools import INDEX, environment, program


@pytest.fixture(params=["cpu", "gpu"])
def written(request, tmp_path):
    def write(target, **changes):
        for name, text in TARGETS[target].plan(spec_for(request.param, **changes)).files.items():
            (tmp_path / name).write_text(text)
        return tmp_path

    write.on_gpu = request.param == "gpu"
    return write


@pytest.mark.suite("images")
def test_compose_accepts_its_file_and_needs_the_key(written):
    folder = written("compose")
    command = [program("docker-compose"), "config"]
    assert "OKAZU_API_KEY" in run(folder, *command, status=1).stderr
    config = run(folder, *command, OKAZU_API_KEY="k", OKAZU_MAX_QUEUE=7).stdout
    services = yaml.safe_load(config)["services"]
    assert services["okazu-1"]["environment"]["OKAZU_MAX_QUEUE"] == "7"
    assert list(services) == ["nginx", "okazu-1", "okazu-2"]
    resources = services["okazu-2"]["deploy"]["resources"]
    assert ("reservations" in resources) == written.on_gpu


@pytest.mark.suite("slow")
def test_kubernetes_schemas_accept_the_manifests(written):
    folder = written("kubernetes", secret="keys")
    validate = environment("kubernetes-validate==1.37.0") / "kubernetes-validate"
    assert run(folder, validate, "--strict", "okazu.yaml").stdout.count("passed for") == 4
    deployment, *_, scaler = yaml.safe_load_all((folder / "okazu.yaml").read_text())
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    assert container["env"][0]["valueFrom"]["secretKeyRef"]["name"] == "keys"
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == written.on_gpu
    assert scaler["spec"]["metrics"][0]["pods"]["metric"]["name"] == "okazu_queue_depth"


@pytest.mark.suite("images")
def test_skypilot_parses_the_task(written):
    folder = written("skypilot")
    script = (
        "import sky, yaml; config = yaml.safe_load(open('task.yaml'));"
        "task = sky.Task.from_yaml_config(config, secrets_overrides=[('OKAZU_API_KEY', 'k')]);"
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
def test_nginx_streams_from_two_replicas(shipped, tmp_path):
    project, bento = shipped
    okazu(project, "deploy", "compose", "--out", tmp_path)
    with ExitStack() as stack:
        start = {"program": BENTOML, "OKAZU_API_KEY": "key"}
        replicas = [stack.enter_context(serving(tmp_path, bento.tag, **start)) for _ in range(2)]
        # Only the addresses differ from what Compose would give it.
        port, file = free_port(), tmp_path / "nginx.conf"
        text = re.sub(
            r"okazu-(\d):3000", lambda m: replicas[int(m[1]) - 1].url[7:], file.read_text()
        )
        file.write_text(text.replace("listen 3000", f"listen 127.0.0.1:{port}"))
        own = f"daemon off; pid {tmp_path}/pid;"
        nginx = subprocess.Popen([program("nginx"), "-e", "stderr", "-c", file, "-g", own])
        stack.callback(nginx.wait)
        stack.callback(nginx.terminate)
        front = Server(nginx, port, None, "key")
        until(lambda: front.status("/readyz") == 200)
        assert front.status("/v1/models") == 401

        # An answer that takes minutes: its first chunk arrives only if nothing holds it back.
        endless = {"max_tokens": None, "extra_body": {"ignore_eos": True}, "timeout": 20}
        with front.ask("smollm2-q4", "Count.", stream=True, **endless) as first:
            next(first)
            chunks = front.ask("cron", CRON_PROMPT, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == CRON
        until(lambda: all("/v1/chat/completions" in replica.log for replica in replicas))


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
