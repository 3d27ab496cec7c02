import re
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from tests.harness.cloud import bentocloud
from tests.harness.processes import (
    BENTOML,
    Server,
    free_port,
    okazu,
    refusal,
    run,
    serving,
    started,
    until,
)
from tests.harness.projects import CRON, CRON_PROMPT
from tests.harness.tools import INDEX, environment, program

full = pytest.mark.full


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=full)])
def written(request, shipped, tmp_path):
    def write(target, *options):
        chosen = ["--bento", request.getfixturevalue("for_gpu").tag] if on_gpu else []
        okazu(shipped[0], "deploy", target, "--out", tmp_path, *chosen, *options)
        return tmp_path

    write.on_gpu = on_gpu = request.param == "gpu"
    return write


@full
def test_compose_accepts_its_file_and_needs_the_key(written):
    folder = written("compose", "--replicas", 2)
    command = [program("docker-compose"), "config"]
    assert "OKAZU_API_KEY" in run(folder, *command, status=1).stderr
    config = run(folder, *command, OKAZU_API_KEY="k", OKAZU_MAX_QUEUE=7).stdout
    services = yaml.safe_load(config)["services"]
    assert services["okazu-1"]["environment"]["OKAZU_MAX_QUEUE"] == "7"
    assert list(services) == ["nginx", "okazu-1", "okazu-2"]
    resources = services["okazu-2"]["deploy"]["resources"]
    assert ("reservations" in resources) == written.on_gpu


def test_kubernetes_schemas_accept_the_manifests(written):
    folder = written("kubernetes", "--image", "example.invalid/a:1", "--secret", "keys")
    validate = environment("kubernetes-validate==1.37.0") / "kubernetes-validate"
    assert run(folder, validate, "--strict", "okazu.yaml").stdout.count("passed for") == 4
    deployment, *_, scaler = yaml.safe_load_all((folder / "okazu.yaml").read_text())
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    assert container["env"][0]["valueFrom"]["secretKeyRef"]["name"] == "keys"
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == written.on_gpu
    assert scaler["spec"]["metrics"][0]["pods"]["metric"]["name"] == "okazu_queue_depth"


@full
def test_skypilot_parses_the_task(written):
    folder = written("skypilot", "--image", "example.invalid/a:1")
    script = (
        "import sky, yaml; config = yaml.safe_load(open('task.yaml'));"
        "task = sky.Task.from_yaml_config(config, secrets_overrides=[('OKAZU_API_KEY', 'k')]);"
        "print(task.service.readiness_path, [next(iter(task.resources)).accelerators])"
    )
    python = environment("skypilot==0.14.1") / "python"
    env = {"SKYPILOT_DISABLE_USAGE_COLLECTION": 1, "HOME": folder}
    printed = run(folder, "unshare", "-rn", python, "-c", script, **env).stdout
    assert f"/readyz [{ {'L4': 1} if written.on_gpu else None }]" in printed


@pytest.mark.full
def test_bentocloud_gets_the_bento_its_weights_and_the_config(shipped, tmp_path):
    project, bento = shipped
    options = ["bentocloud", "--out", tmp_path, "--secret", "keys"]
    assert "bentoml cloud login" in okazu(project, "deploy", *options).stdout
    with bentocloud() as cloud:
        run(tmp_path, BENTOML, "deploy", "-f", "deployment.yaml", **cloud.env)
        assert "already has a deployment" in refusal(project, "deploy", *options, **cloud.env)
        okazu(project, "deploy", *options, "--name", "second", "--replicas", 2, **cloud.env)
    assert cloud.uploads.keys() == {str(each.tag) for each in (bento, *bento.info.all_models)}
    assert max(cloud.uploads.values()) > 50e6
    first, second = cloud.deployments["smollm2-q4"], cloud.deployments["second"]
    assert (first["bento"], first["secrets"]) == (str(bento.tag), ["keys"])
    assert first["access_authorization"]
    scaling = second["services"]["okazu"]["scaling"]
    assert (scaling["min_replicas"], scaling["max_replicas"]) == (2, 4)


def test_a_written_file_is_replaced_unless_it_was_edited(shipped, tmp_path):
    command = [shipped[0], "deploy", "compose", "--out", tmp_path]
    okazu(*command)
    okazu(*command, "--replicas", 3)
    file = tmp_path / "nginx.conf"
    file.write_text(file.read_text().replace("okazu-3", "mine"))
    assert "nginx.conf has edits of yours" in refusal(*command)
    assert "mine" in file.read_text()


@full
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


@full
def test_the_openllm_cli_lists_and_serves_a_published_bento(project, tmp_path):
    repo = tmp_path / "repo"
    okazu(
        project, "build", "smollm2-q4", "--name", "own", "--version", "v1", "--openllm-repo", repo
    )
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
