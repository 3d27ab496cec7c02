import json
import os
import sys

import pytest

from okazu.bundle.containerizing import backend_options
from okazu.errors import OkazuError
from tests.harness.processes import okazu


@pytest.fixture
def machine(monkeypatch):
    def become(system, processor):
        monkeypatch.setattr("platform.system", lambda: system)
        monkeypatch.setattr("platform.machine", lambda: processor)

    monkeypatch.delenv("DOCKER_DEFAULT_PLATFORM", raising=False)
    return become


@pytest.mark.parametrize(
    ("host", "given", "chosen", "said"),
    [
        (("Darwin", "arm64"), None, "linux/amd64", "give --platform linux/arm64"),
        (("Darwin", "arm64"), "linux/arm64/v8", "linux/arm64", None),
        (("Linux", "x86_64"), None, "linux/amd64", None),
        (("Linux", "x86_64"), "AArch64", "linux/arm64", "under emulation"),
        (("Linux", "aarch64"), None, "linux/arm64", "give --platform linux/amd64"),
    ],
)
def test_the_image_is_for_the_server(machine, capsys, host, given, chosen, said):
    machine(*host)
    assert backend_options([], given) == {"platform": [chosen]}
    printed = capsys.readouterr().err
    assert said in printed if said else not printed


def test_dockers_own_ways_to_name_a_platform_hold(machine, monkeypatch):
    machine("Darwin", "arm64")
    both = "linux/amd64,linux/arm64"
    assert backend_options([f"platform={both}"], None) == {"platform": [both]}
    monkeypatch.setenv("DOCKER_DEFAULT_PLATFORM", "linux/arm64")
    assert backend_options([], None) == {"platform": ["linux/arm64"]}


@pytest.mark.parametrize(
    ("opts", "given", "message"),
    [([], "windows/amd64", "no image for windows"), (["platform=a"], "amd64", "only one")],
)
def test_a_bad_platform_is_refused(opts, given, message):
    with pytest.raises(OkazuError, match=message):
        backend_options(opts, given)


@pytest.mark.suite("slow")
def test_the_backend_is_given_the_platform(stub_bento, tmp_path):
    program = tmp_path / "docker"
    program.write_text(f"#!{sys.executable} -S\nimport json, sys\nprint(json.dumps(sys.argv))")
    program.chmod(0o755)
    options = [stub_bento[1].tag, "--platform", "linux/arm64", "-t", "a:1"]
    done = okazu(tmp_path, "containerize", *options, PATH=f"{tmp_path}:{os.environ['PATH']}")
    arguments = json.loads(done.stderr.splitlines()[-1])
    assert arguments[arguments.index("--platform") + 1] == "linux/arm64"
    assert "--image a:1" in done.stdout
