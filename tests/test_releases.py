"""What a release offered, and what users stored with it, works today. It needs git's history."""

import json
import re
import sys

import pytest

from okazu.engines import llamacpp
from okazu.host.hardware import Hardware
from okazu.settings import load_settings
from tests.harness.processes import BENTOML, okazu, run, serving
from tests.harness.projects import CRON, CRON_PROMPT, ROOT

pytestmark = pytest.mark.suite("upgrades")
RELEASES = ["0c26ee7", "b32cf4c"]


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """Its checkout. With its `src` as PYTHONPATH, `okazu` is that release's command."""
    folder = tmp_path_factory.mktemp("release")
    run(ROOT, "git", "archive", "--output", folder / "tree.tar", request.param)
    run(folder, "tar", "-xf", "tree.tar")
    where = "import okazu; print(okazu.__file__)"
    assert str(folder) in run("/", sys.executable, "-c", where, PYTHONPATH=folder / "src").stdout
    return folder


def test_its_commands_flags_settings_routes_and_python_names_remain(release):
    command = [sys.executable, "-P", ROOT / "tests/harness/surface.py"]
    then = set(run("/", *command, PYTHONPATH=release / "src").stdout.splitlines())
    assert {"okazu add --quantize", "POST /v1/chat/completions", "OKAZU_API_KEY"} <= then
    assert not then - set(run("/", *command).stdout.splitlines())


def holds(now, then):
    """A later release may add keys."""
    if isinstance(then, dict):
        return all(holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return all(holds(*pair) for pair in zip(now, then, strict=True))
    return now == then


def metrics(server):
    return set(re.findall(r"^# TYPE (okazu_.*)", server.call("GET", "/metrics").text, re.MULTILINE))


def test_its_project_store_evidence_and_bento_are_used_as_they_are(release, tmp_path):
    program = llamacpp.install(load_settings(), Hardware.detect())
    now = {"BENTOML_HOME": tmp_path, "OKAZU_ENGINE": "llamacpp", "OKAZU_LLAMA_SERVER": program}
    then = now | {"PYTHONPATH": release / "src"}
    # Its own example project, less the examples, which take long to verify.
    (release / "adapters/cron.yaml").write_text("base: smollm2\nsource: ./cron")
    for file in (*release.glob("adapters/support.yaml"), *release.glob("models/*-q*.yaml")):
        file.unlink()
    okazu(release, "verify", "cron", **then)
    tag = json.loads(okazu(release, "build", "--json", **then).stdout)["tag"]
    listed = okazu(release, "list", "--json", **then).stdout
    with serving(release, **then) as server:
        its_metrics = metrics(server)

    def stored():
        files = [*release.glob("history/*.json"), *(tmp_path / "models").rglob("*")]
        kept = (file for file in files if "smollm2.tokenizer" not in file.parts)  # That is new.
        return {file: file.stat().st_mtime_ns for file in kept if file.is_file()}

    before = stored()
    assert holds(json.loads(okazu(release, "list", "--json", **now).stdout), json.loads(listed))
    with serving(release, program=BENTOML, HF_HUB_OFFLINE=1, **now) as server:
        assert server.answer("cron", CRON_PROMPT) == CRON
        assert server.ask("cron@1", "Hi").system_fingerprint == "cron@1"
        assert its_metrics and its_metrics <= metrics(server)
    assert stored() == before
    with serving(tmp_path, tag, program=BENTOML, **now) as server:
        assert server.answer("cron", CRON_PROMPT) == CRON
    okazu(tmp_path, "deploy", "compose", "--bento", tag, **now)
