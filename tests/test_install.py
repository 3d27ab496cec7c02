import json
import shutil
import sys
import zipfile

import pytest

from tests.harness.processes import run, serving
from tests.harness.projects import CRON, CRON_PROMPT, ROOT
from tests.harness.tools import uv


def wheel(folder):
    uv(ROOT, "build", "--out-dir", folder)  # It builds the wheel from the source archive.
    return next(folder.glob("*.whl"))


def git_url(folder):
    copy = folder / "repository"
    for name in run(ROOT, "git", "ls-files", "-co", "--exclude-standard").stdout.splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(copy, *git, *arguments)
    return f"git+file://{copy}"


@pytest.mark.suite("pythons")
@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_okazu_writes_a_project_that_serves_and_builds(tmp_path, entries, package):
    uv(tmp_path, "venv", "--python", sys.executable, "env")
    pins = ROOT / "scripts/pins.txt"
    uv(tmp_path, "pip", "install", "--compile-bytecode", "-p", "env", "-c", pins, package(tmp_path))
    program = tmp_path / "env/bin/okazu"
    run(tmp_path, program, "init", "project")
    with serving(tmp_path / "project", program=program) as server:
        assert server.answer("cron", CRON_PROMPT) == CRON
    tag = json.loads(run(tmp_path / "project", program, "build", "--json").stdout)["tag"]
    uv(tmp_path, "pip", "uninstall", "-p", "env", "okazu")
    with serving(tmp_path, tag, program=program.with_name("bentoml")) as server:
        assert server.answer("cron", CRON_PROMPT) == CRON


@pytest.mark.suite("slow")
def test_the_wheel_holds_the_source_and_the_example_project(tmp_path):
    def tracked(*paths):
        names = run(ROOT, "git", "ls-files", *paths).stdout.splitlines()
        return [name for name in names if (ROOT / name).exists()]

    expected = {name.removeprefix("src/") for name in tracked("src")}
    starter = tracked("adapters", "models", "service.py", "bentofile.yaml")
    expected |= {f"okazu/_starter/{name}" for name in starter}
    with zipfile.ZipFile(wheel(tmp_path)) as built:
        assert not expected - set(built.namelist())
