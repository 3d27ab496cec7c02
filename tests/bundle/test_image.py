"""Real images, built and run by buildah. They need root. buildah keeps the engine's layer."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.bundle.conftest import QUESTIONS, built
from tests.harness.containers import BUILD_OPTIONS, buildah, on_test_base
from tests.harness.processes import BENTOML, offline, okazu, run
from tests.harness.projects import CRON, TICKET
from tests.harness.tools import program

pytestmark = pytest.mark.suite("images")


def inspect(image):
    found = json.loads(buildah("inspect", "--type", "image", image))
    layers = {each["digest"]: each["size"] for each in json.loads(found["Manifest"])["layers"]}
    return found["Docker"]["config"], layers


@pytest.fixture
def project(project):
    return on_test_base(project)


@contextmanager
def container(image):
    """The command that runs something in it."""
    name = buildah("from", "--pull-never", image)
    try:
        yield [program("buildah"), "run", "--isolation", "chroot", "--network", "host", name, "--"]
    finally:
        buildah("rm", name)


def assert_it_serves(image):
    config, _ = inspect(image)
    with container(image) as inside:
        command = [*inside, "env", "OKAZU_API_KEY=key", *config["Entrypoint"]]
        seen = offline(None, QUESTIONS, *command, unshare="-n")
        assert run(None, *inside, "sh", "-c", "command -v cc c++ cmake git || true").stdout == ""
        # Where vLLM, Triton and CUDA keep what they compile.
        run(None, *inside, "sh", "-c", "test -w ~/.cache")
    cron, ticket, base = seen["answers"]
    assert (cron, json.loads(ticket)) == (CRON, TICKET) and "category" not in base
    assert seen["uid"] != 0
    [chosen] = {path for path in seen["libraries"] if "libggml-cpu-" in path}
    assert "x64" not in chosen, "it did not pick this CPU's vector instructions"


def test_plain_bentoml_containerize_gives_an_image_that_serves_with_no_network(project):
    bento = built(project, "smollm2-q4", OKAZU_API_KEY="hunter2")
    image = "localhost/okazu-test-plain"
    run(
        project,
        BENTOML,
        "containerize",
        bento.tag,
        "-t",
        image,
        *BUILD_OPTIONS,
        OKAZU_API_KEY="hunter2",
    )
    assert "hunter2" not in buildah("inspect", "--type", "image", image)
    assert_it_serves(image)


def test_a_changed_adapter_ships_little_more_than_the_adapters(project):
    def image(name):
        bento = built(project, "smollm2-q4")
        okazu(project, "containerize", bento.tag, "-t", name, *BUILD_OPTIONS)
        sizes = {m.tag.name: m.to_model().resolve().file_size for m in bento.info.all_models}
        return *inspect(name), sizes

    config, before, sizes = image("localhost/okazu-test-before")
    assert_it_serves("localhost/okazu-test-before")
    with container("localhost/okazu-test-before") as inside:
        check = config["Healthcheck"]["Test"][1:]
        assert subprocess.run(["unshare", "-n", *inside, *check], capture_output=True).returncode
    runtime = sum(before.values()) - sum(sizes.values())

    shutil.copy(project / "adapters/support/adapter_model.safetensors", project / "adapters/cron")
    okazu(project, "prepare", "smollm2-q4")
    _, after, sizes = image("localhost/okazu-test-after")
    new = sum(size for digest, size in after.items() if digest not in before)
    adapters = sizes["cron.gguf"] + sizes["support.gguf"]
    print(f"{runtime=:,} {new=:,} {adapters=:,}")
    assert sizes["cron.gguf"] < new <= adapters + 5e6
    assert runtime < 600e6
