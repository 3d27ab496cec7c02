from importlib.metadata import requires, version

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from okazu import bentoml_internals


@pytest.mark.parametrize("name", bentoml_internals.MODULES)
def test_each_private_name_is_where_the_table_says(name):
    assert getattr(bentoml_internals, name) is not None


def test_only_the_tested_bentoml_may_be_installed():
    [allowed] = [r.specifier for r in map(Requirement, requires("okazu")) if r.name == "bentoml"]
    major, minor, micro = Version(version("bentoml")).release
    assert [step for step in (-1, 0, 1) if f"{major}.{minor}.{micro + step}" in allowed] == [0]
