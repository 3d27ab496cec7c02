"""The real image under podman: alone and hardened, and as Compose's replicas behind nginx."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import psutil
import pytest
import yaml

from okazu.store.captures import read_captured
from tests.bundle.conftest import built
from tests.harness import containers
from tests.harness.containers import BUILD_OPTIONS, daemon, podman
from tests.harness.loads import under_load
from tests.harness.processes import Server, okazu, run, until
from tests.harness.projects import CRON, CRON_PROMPT, ROOT, append, example_project
from tests.harness.tools import conda_programs, program

pytestmark = pytest.mark.suite("containers")
FIRST, SECOND = "localhost/okazu-test-served:1", "localhost/okazu-test-served:2"
NAME, REPLICAS = "okazu-test", ("okazu-1", "okazu-2")
HOST = "192.0.2.7"
"""An address of the tests' own network, at which containers reach what runs beside them."""
ENDLESS = {"max_tokens": None, "extra_body": {"ignore_eos": True}, "stream": True}


@pytest.fixture(scope="module")
def shipment(tmp_path_factory, entries):
    """A project, and the Bento behind each of two images. The second has one more adapter."""
    project = containers.on_test_base(example_project(tmp_path_factory.mktemp("served")))
    append(project / "bentofile.yaml", "python:\n  packages: [s3fs]")
    (project / "service.py").chmod(0o600)  # as under a strict umask

    def ship(image):
        okazu(project, "prepare", "smollm2-q4")
        bento = built(project, "smollm2-q4")
        okazu(project, "containerize", bento.tag, "-t", image, *BUILD_OPTIONS)
        return bento.tag

    bentos = {FIRST: ship(FIRST)}
    (project / "adapters/extra.yaml").write_text("base: smollm2\nsource: ./support\n")
    bentos[SECOND] = ship(SECOND)
    containers.build_nginx(tmp_path_factory.mktemp("nginx"))
    yield project, bentos
    containers.buildah("rmi", FIRST, SECOND)


@pytest.fixture
def runtime(shipment, tmp_path_factory, monkeypatch):
    """It gives the folder of the other programs. From here on, a test reaches only its own."""
    programs = conda_programs("docker-compose", "seaweedfs")
    folder, compose = tmp_path_factory.mktemp("podman"), programs / "docker-compose"
    with containers.own_network(), containers.podman_as_docker(folder, monkeypatch, compose):
        yield programs


def front(key):
    return closing(Server(None, 3000, None, key))


def is_ready(server):
    return server.status("/readyz") == 200


@contextmanager
def as_documented(folder, index, *options):
    """One of the `docker run` commands in docs/deploying.md. It gives the container's id."""
    page = (ROOT / "docs/deploying.md").read_text()
    command = re.findall(r"^(?:mkdir .*\n)?docker run (?:.*\\\n)*.*", page, re.MULTILINE)[index]
    command = command.replace("my-model:1", " ".join(["--detach", *options, FIRST]))
    container = run(folder, "sh", "-ec", command, OKAZU_API_KEY="key").stdout.strip()
    try:
        yield container
    finally:
        run(None, "podman", "stop", "--time=0", container)
        logs = subprocess.run(["podman", "logs", container], capture_output=True, text=True)
        podman("rm", container)
        print(logs.stdout, logs.stderr)
    assert "Traceback" not in logs.stdout + logs.stderr


def engine_in(container):
    first = psutil.Process(int(podman("inspect", "--format={{.State.Pid}}", container)))
    return next(each for each in first.children(recursive=True) if each.name() == "llama-server")


@contextmanager
def paused(process):
    """An engine's answers then last as long as a test needs, on any machine."""
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def test_the_docs_container_finishes_a_stream_when_it_is_stopped(runtime, tmp_path):
    with as_documented(tmp_path, 0) as container, front("key") as server:
        until(lambda: is_ready(server), 120, every=0.5)
        podman("healthcheck", "run", container)
        stream = server.ask("cron", "Count.", **ENDLESS | {"max_tokens": 300})
        next(stream)
        with paused(engine_in(container)):
            stopping = subprocess.Popen(["podman", "stop", container])
            time.sleep(12)  # Beyond the usual 10 s.
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert stopping.wait(60) == 0
        assert podman("inspect", "--format={{.State.ExitCode}}", container) == "0"


@pytest.mark.parametrize("user", [1034, 4321])
def test_it_serves_read_only_as_any_user_with_no_capabilities(runtime, tmp_path, user):
    (captures := tmp_path / "captures").mkdir()
    os.chown(captures, user, user)
    # As Docker does, podman is to add no other writable folder, and no name for the user.
    options = [f"--user={user}:{user}", "--read-only-tmpfs=false", "--passwd=false"]
    with as_documented(tmp_path, 1, *options) as container, front("key") as server:
        until(lambda: is_ready(server), 120, every=0.5)
        podman("healthcheck", "run", container)
        assert server.answer("cron", CRON_PROMPT) == CRON
        engine = engine_in(container)
        status = Path(f"/proc/{engine.pid}/status").read_text()
        assert engine.uids().real == user and re.search(r"CapBnd:\s+0+\n", status)
        writable = ["find", "/", "-xdev", "-type", "d", "-writable", "-prune"]
        found = podman("exec", container, *writable, status=(0, 1)).split()
        assert set(found) == {"/tmp", "/captures"}
        caches = ("XDG_CACHE_HOME", "TRITON_HOME", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR")
        assert all(engine.environ()[name].startswith("/tmp/") for name in caches)
        until(lambda: list(read_captured(captures, "requests")))
    assert {file.stat().st_uid for file in captures.iterdir()} == {user}


def test_skypilots_script_serves_with_named_keys_and_captures(shipment, runtime, tmp_path):
    (project, bentos), home = shipment, tmp_path / "the home"
    env = {"OKAZU_KEYS_FILE": tmp_path / "keys.json", "OKAZU_CAPTURE": tmp_path / "unused"}
    key = okazu(project, "keys", "add", "billing", **env).stdout.strip()
    options = ["--bento", bentos[FIRST], "--image", FIRST, "--name", NAME, "--out", tmp_path]
    okazu(project, "deploy", "skypilot", *options, **env)
    task = yaml.safe_load((tmp_path / "task.yaml").read_text())
    for target, source in task["file_mounts"].items():
        (copy := home / target.removeprefix("~/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    # The test is root already.
    script = 'sudo() { case $1 in --*) shift;; esac; "$@"; }\n' + task["run"]
    command = ["env", f"HOME={home}", "OKAZU_API_KEY=key", "bash", "-ec", script]
    with ExitStack() as stack:
        stack.enter_context(daemon(tmp_path, *command))
        stack.callback(podman, "stop", "--ignore", NAME)
        server = stack.enter_context(front(key))
        until(lambda: is_ready(server), 120, every=0.5)
        assert server.answer("cron", CRON_PROMPT) == CRON
    [record] = read_captured(home / "okazu-mounts/capture", "requests")
    assert record["key"] == "billing"


@contextmanager
def s3_storage(weed, folder):
    """The variables for a bucket that refuses anyone without its credentials."""
    keys = {"accessKey": "made-up-id", "secretKey": "made-up-$ecret"}
    identity = {"name": "okazu", "credentials": [keys], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    run(None, program("ip"), "address", "add", HOST, "dev", "lo")
    command = [weed, "server", "-s3", "-s3.config=s3.json", f"-dir={folder}", f"-ip={HOST}"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=16"]
    url = f"http://{HOST}:8333"
    with daemon(folder, *command, "-volume.minFreeSpace=0", "-volume.preStopSeconds=0"):
        until(lambda: _status(url) == 403, 90, every=1)
        env = {
            "OKAZU_STORAGE": "s3://bucket/okazu",
            "AWS_ACCESS_KEY_ID": keys["accessKey"],
            "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
            "AWS_ENDPOINT_URL": url,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        # Not in this process, where s3fs's thread would stay in this network.
        run(None, sys.executable, "-c", "import s3fs; s3fs.S3FileSystem().mkdir('bucket')", **env)
        yield env


def _status(url):
    with suppress(httpx.TransportError):
        return httpx.get(url).status_code


class Deployment:
    """What `okazu deploy compose` writes, run by the commands that it prints."""

    def __init__(self, shipment, folder, env):
        (self.project, self._bentos), self.folder, self.env = shipment, folder, env

    def okazu(self, *arguments):
        return okazu(self.project, *arguments, **self.env).stdout.strip()

    def write(self, image, bento_of=None):
        """Return the printed commands that start it and update it."""
        options = ["--bento", self._bentos[bento_of or image], "--image", image, "--name", NAME]
        printed = self.okazu("deploy", "compose", *options, "--out", self.folder)
        override = {"services": {"nginx": {"image": containers.NGINX}}}
        (self.folder / "compose.override.yaml").write_text(yaml.safe_dump(override))
        start, update = printed.splitlines()[-2:]
        return SimpleNamespace(start=start, update=update)

    def shell(self, command, status=0):
        return run(self.folder, "sh", "-c", command, status=status, **self.env).stdout.strip()

    def container(self, service):
        return self.shell(f"docker compose ps --quiet {service}")

    def images(self):
        return [podman("inspect", "--format={{.ImageName}}", self.container(r)) for r in REPLICAS]

    def replica(self, service, key):
        """Past nginx."""
        template = "--format={{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"
        url = f"http://{podman('inspect', template, self.container(service))}:3000"
        return httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=60)


@pytest.fixture
def deployment(shipment, runtime, tmp_path):
    with ExitStack() as stack:
        (tmp_path / "s3").mkdir()
        env = stack.enter_context(s3_storage(runtime / "weed", tmp_path / "s3"))
        env |= {"OKAZU_KEYS_FILE": tmp_path / "keys/keys.json", "OKAZU_CAPTURE": tmp_path / "a $b"}
        # The replicas share this machine, and a paused engine is no hang.
        env |= {"CORES": 1, "OKAZU_HANG_TIMEOUT": 120}
        deployment = Deployment(shipment, tmp_path / "compose", env)
        deployment.key = deployment.okazu("keys", "add", "billing")
        start = deployment.write(FIRST).start
        stack.enter_context(containers.health_checks(NAME))
        stack.callback(deployment.shell, "docker compose down --timeout 0")
        stack.callback(lambda: print(deployment.shell("docker compose logs --tail 15")))
        deployment.shell(start)
        yield deployment


def chat(client, model):
    body = {"model": model, "messages": [{"role": "user", "content": CRON_PROMPT}]}
    return client.post("/v1/chat/completions", json=body | {"temperature": 0, "max_tokens": 12})


def test_no_request_fails_through_a_promotion_and_an_update(deployment):
    written = "".join(file.read_text() for file in deployment.folder.iterdir())
    assert "made-up" not in written and deployment.key not in written
    with front(deployment.key) as server:
        until(lambda: is_ready(server))

        def ask():
            chunks = list(server.ask("cron", CRON_PROMPT, stream=True, max_tokens=12, timeout=90))
            assert chunks[-1].choices[0].finish_reason
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        def each_replica(model, key=deployment.key):
            with ExitStack() as stack:
                clients = [stack.enter_context(deployment.replica(r, key)) for r in REPLICAS]
                return [chat(client, model) for client in clients]

        def statuses(*arguments):
            return {reply.status_code for reply in each_replica(*arguments)}

        def has_new_cron():
            replies = [reply.json()["choices"][0]["message"] for reply in each_replica("cron")]
            return all(reply["content"] != CRON for reply in replies)

        with under_load(2, ask) as results:
            until(lambda: len(results) >= 4, 120)
            later = deployment.okazu("keys", "add", "later")
            until(lambda: statuses("cron", later) == {200})
            deployment.okazu("keys", "revoke", "later")
            until(lambda: statuses("cron", later) == {401})

            adapters = deployment.project / "adapters"
            shutil.copy(adapters / "support/adapter_model.safetensors", adapters / "cron")
            deployment.okazu("prepare", "smollm2-q4")
            deployment.okazu("promote", "cron@2")
            until(has_new_cron, 120, every=1)
            promoted = time.monotonic()

            assert statuses("extra") == {404}
            deployment.shell(deployment.write(SECOND).update)
            assert deployment.images() == [SECOND, SECOND] and statuses("extra") == {200}
            count = len(results)
            until(lambda: len(results) >= count + 8, 120)
        assert [result for _, result in results if not isinstance(result, str)] == []
        # Neither image has the promoted version.
        assert results[0][1] == CRON and CRON not in [r for at, r in results if at > promoted]
        began = sorted(at for at, _ in results)
        print(
            f"{len(began)} requests, {max(b - a for a, b in pairwise(began)):.1f} s apart at most"
        )

        answer = server.ask("support", "Hi", max_tokens=4)
        server.post("/v1/feedback", id=answer.id, correction="Hello")
    folder = deployment.env["OKAZU_CAPTURE"]
    until(lambda: len(list(read_captured(folder, "requests"))) > len(results))
    assert len(list(folder.glob("requests-*"))) == 4, "one for each replica of each image"
    until(lambda: list(read_captured(folder, "corrections")))
    deployment.okazu("dataset", "support", dataset := folder.with_name("a.jsonl"), "--reviewed")
    assert "Hello" in dataset.read_text()


def test_one_replica_answers_while_the_other_drains_or_fails_its_update(deployment):
    with front(deployment.key) as server:
        until(lambda: is_ready(server))
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="wrong").models.list()
        # An answer that takes minutes: its first chunk arrives only if nothing holds it back.
        with server.ask("smollm2-q4", "Count.", timeout=30, **ENDLESS) as endless:
            next(endless)

        body = {"model": "cron", "prompt": "Count.", "stream": True, "ignore_eos": True}
        container = deployment.container("okazu-1")
        with (
            deployment.replica("okazu-1", deployment.key) as replica,
            replica.stream("POST", "/v1/completions", json=body | {"max_tokens": 200}) as stream,
        ):
            next(lines := stream.iter_lines())
            with paused(engine_in(container)):
                stopping = subprocess.Popen(["podman", "stop", container])
                time.sleep(2)
                for _ in range(4):
                    assert server.answer("cron", CRON_PROMPT, timeout=20) == CRON
                assert stopping.poll() is None
            assert "data: [DONE]" in lines
        assert stopping.wait(60) == 0

        with under_load(1, lambda: server.answer("cron", CRON_PROMPT, timeout=90)) as results:
            deployment.shell(deployment.write(FIRST).update)
            # This image ends at once.
            deployment.shell(deployment.write(containers.NGINX, bento_of=FIRST).update, status=1)
            assert podman("inspect", "--format={{.ImageName}}", f"{NAME}-okazu-2-1") == FIRST
            deployment.shell(deployment.write(FIRST).update)
        assert deployment.images() == [FIRST, FIRST]
        assert {result for _, result in results} == {CRON}
