"""pyproject.toml declares what okazu needs in its own environment, and nothing more."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from okazu.store.shared import EXTRAS
from tests.harness.projects import ROOT

PACKAGE = ROOT / "src/okazu"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
IN_OTHER_ENVIRONMENTS = (
    "bench/drawing.py",
    "engines/installs/conda_compiler.py",
    "engines/transformers_server.py",
    "prepare/jobs",
)
USED_BY_UVICORN = {"httptools", "uvloop"}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_the_dependencies_are_what_okazu_imports():
    modules = set()
    for file in PACKAGE.rglob("*.py"):
        if not any(file.is_relative_to(PACKAGE / path) for path in IN_OTHER_ENVIRONMENTS):
            from_extras = {"ray"} if file.is_relative_to(PACKAGE / "cluster") else set()
            modules |= set(imports_of(file)) - from_extras
    # Many packages share that namespace.
    providers = {**packages_distributions(), "opentelemetry": ["opentelemetry-api"]}
    imported = {
        canonicalize_name(name)
        for module in modules - sys.stdlib_module_names - {"okazu"}
        for name in providers.get(module, [module])
    }
    declared = {canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"]}
    assert declared == imported | USED_BY_UVICORN


def test_each_file_for_another_environment_exists():
    assert [path for path in IN_OTHER_ENVIRONMENTS if not (PACKAGE / path).exists()] == []


def test_the_extras_for_storage_are_those_that_okazu_names():
    declared = dict(PROJECT["optional-dependencies"])
    del declared["ray"]
    assert declared == {e.name: [f"{e.package}>={e.minimum_version}"] for e in EXTRAS}
