import re
import socket
import sys

import pytest

from okazu.engines.installs import environments
from okazu.engines.installs.environments import PINS, Environment
from okazu.errors import OkazuError
from okazu.settings import load_settings
from tests.harness.projects import ROOT
from tests.harness.pythons import VERSIONS
from tests.harness.tools import uv

OVERRIDES = {"vllm-cuda": "cuda-overrides.txt"}
SOURCES = {"okazu": (ROOT / "pyproject.toml", ROOT / "scripts/pins.txt")} | {
    each.stem: (each, each.with_suffix(".txt")) for each in sorted(PINS.glob("*.in"))
}


def pinned(file):
    return set(re.findall(r"^[\w.-]+==[^\s+]+", file.read_text(), re.MULTILINE))


@pytest.mark.suite("pythons")
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", SOURCES)
def test_the_pins_resolve_and_leave_nothing_open(tmp_path, name, version):
    (source, pins), resolved = SOURCES[name], tmp_path / "resolved.txt"
    options = ["--python-version", version, "--python-platform", "x86_64-manylinux_2_31"]
    options += ["--overrides", PINS / OVERRIDES.get(name, "cpu-overrides.txt")]
    uv(tmp_path, "pip", "compile", source, "--constraints", pins, *options, "-o", resolved)
    assert pinned(resolved) and pinned(resolved) <= pinned(pins)


@pytest.mark.parametrize(
    ("wanted", "index", "cause"),
    [
        ("one==1\none==2", "", f"not made for Python 3.{sys.version_info.minor}"),
        ("one==1", "", "The package index lacks that package"),
        ("one==1", "http://127.0.0.1:{port}/simple", "Check the network"),
    ],
    ids=["conflict", "absent", "unreachable"],
)
def test_a_failed_install_names_its_cause(tmp_path, monkeypatch, unused_port, wanted, index, cause):
    (tmp_path / "x.in").write_text(wanted)
    (tmp_path / "x.txt").touch()
    monkeypatch.setattr(environments, "PINS", tmp_path)
    if index:
        monkeypatch.delenv("UV_OFFLINE")
        monkeypatch.setenv("UV_DEFAULT_INDEX", index.format(port=unused_port))
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    with pytest.raises(OkazuError, match=cause):
        Environment("x", "x").python(load_settings(home=tmp_path))


@pytest.fixture
def unused_port():
    """Held by this test, and refusing every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
