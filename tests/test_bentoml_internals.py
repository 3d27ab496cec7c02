import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from types import SimpleNamespace

import click
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from okazu import bentoml_internals
from okazu.bentoml_internals import TESTED_VERSION, check_private_names
from okazu.errors import OkazuError
from okazu.service.deployment_hook import deploy
from tests.harness.projects import ROOT

FIX = f'pip install "bentoml=={TESTED_VERSION}"'


@pytest.fixture
def later_patch(monkeypatch):
    monkeypatch.setattr(bentoml_internals, "version", lambda _: "1.4.99")


def refusal(missing):
    return pytest.raises(OkazuError, match=rf"BentoML 1\.4\.99 has no \S*{missing}\b.*{FIX}")


@pytest.mark.parametrize("name", bentoml_internals.MODULES)
def test_each_private_name_is_where_the_table_says(name):
    assert getattr(bentoml_internals, name) is not None


def test_the_tested_bentoml_and_its_later_patches_may_be_installed():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [allowed] = [r.specifier for r in map(Requirement, needs) if r.name == "bentoml"]
    assert version("bentoml") == TESTED_VERSION
    major, minor, micro = Version(TESTED_VERSION).release
    steps = [step for step in (-1, 0, 1, 50) if f"{major}.{minor}.{micro + step}" in allowed]
    assert steps == [0, 1, 50]
    assert f"{major}.{minor + 1}.0" not in allowed


def test_a_patch_that_has_every_name_passes(later_patch):
    check_private_names()


def test_the_check_imports_nothing_on_the_tested_version(monkeypatch):
    monkeypatch.setattr(bentoml_internals, "importlib", None)
    check_private_names()


@pytest.mark.parametrize("name", bentoml_internals.MODULES)
@pytest.mark.parametrize("module", ["bentoml._internal.gone", "bentoml.exceptions"])
def test_a_name_that_has_moved_is_refused(later_patch, monkeypatch, name, module):
    monkeypatch.setitem(bentoml_internals.MODULES, name, module)
    with refusal(name):
        check_private_names()


@pytest.mark.parametrize("attribute", ["_path", "multiproc", "_caller_module", "_uv_lock"])
def test_an_attribute_that_has_gone_is_refused(later_patch, monkeypatch, attribute):
    container = bentoml_internals.BentoMLContainer
    if attribute == "_uv_lock":
        monkeypatch.setattr("bentoml.images.Image", SimpleNamespace)
    else:
        owners = {
            "_path": container.model_store.get(),
            "multiproc": container.metrics_client.get(),
            "_caller_module": bentoml_internals.Service,
        }
        monkeypatch.delattr(owners[attribute], attribute)
    with refusal(attribute):
        check_private_names()


def test_a_start_checks_the_names_that_only_its_worker_uses(later_patch, monkeypatch, tmp_path):
    monkeypatch.setitem(bentoml_internals.MODULES, "TimeoutMiddleware", "bentoml.exceptions")
    with click.Context(click.Command("serve")), pytest.raises(click.ClickException, match=FIX):
        deploy(tmp_path, frozen=False, workers=1)


@pytest.mark.suite("slow")
@pytest.mark.parametrize("name", ["join_paths", "TimeoutMiddleware"])
@pytest.mark.parametrize("command", ["okazu.cli:main", "bentoml_cli.cli:cli"])
def test_a_server_says_it_once_and_with_no_traceback(tmp_path, name, command):
    """service.py imports the one name, and the deployment hook finds that the other is gone."""
    shutil.copy(ROOT / "service.py", tmp_path)
    shutil.copy(ROOT / "bentofile.yaml", tmp_path)
    script = f"""
import pkgutil
from okazu import bentoml_internals
bentoml_internals.version = lambda _: "1.4.99"
bentoml_internals.MODULES["{name}"] = "bentoml.exceptions"
pkgutil.resolve_name("{command}")(["serve"])
"""
    ended = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    output = ended.stdout + ended.stderr
    assert ended.returncode == 1 and "Traceback" not in output, output
    assert len(re.findall(rf"BentoML 1\.4\.99 has no \S*{name}.*{FIX}", output)) == 1, output
