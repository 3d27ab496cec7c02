"""What an image is given, whatever machine builds it: Python packages, and variables."""

import pytest
from uv import find_uv_bin

from okazu.bentoml_internals import BentoEnvSchema
from okazu.bundle.nvidia import with_driver_variables
from okazu.bundle.requirements import PYTHONS, image_requirements
from okazu.errors import OkazuError
from tests.harness.processes import run
from tests.harness.tools import INDEX


def install(folder, name, *lines):
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text("\n".join([f"Name: {name}", "Version: 1", *lines]))


def test_the_pins_are_for_the_image_and_not_for_the_laptop(tmp_path, monkeypatch):
    needs = [
        "plain",
        "recent>=0.5",
        "mac; sys_platform == 'darwin'",
        "arm; platform_machine == 'aarch64'",
        "absent<3; sys_platform == 'linux'",
        "backport; python_version < '3.13'",
    ]
    install(tmp_path, "okazu", *(f"Requires-Dist: {each}" for each in needs))
    install(tmp_path, "recent", "Requires-Python: >=3.13")
    for name in ("plain", "mac", "arm", "backport"):
        install(tmp_path, name)
    monkeypatch.syspath_prepend(tmp_path)
    mac = {"sys_platform": "darwin", "platform_system": "Darwin", "platform_machine": "arm64"}
    monkeypatch.setattr("packaging.markers.default_environment", lambda: dict(mac))
    assert image_requirements("3.11") == ["absent<3", "backport==1", "plain==1", "recent>=0.5"]
    assert image_requirements("3.13.2") == ["absent<3", "plain==1", "recent==1"]


def test_a_python_that_okazu_does_not_run_on_is_refused():
    with pytest.raises(OkazuError, match=r"Python 3\.10.*docker\.python_version"):
        image_requirements("3.10")


@pytest.mark.full
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("python", PYTHONS)
def test_every_pin_has_a_wheel_because_the_image_has_no_compiler(tmp_path, python, machine):
    command = [find_uv_bin(), "pip", "compile", "-", "--only-binary", ":all:"]
    command += ["--python-version", python, "--python-platform", f"{machine}-manylinux_2_36"]
    pins = "\n".join(image_requirements(python))
    assert "bentoml==" in run(tmp_path, *command, stdin=pins, **INDEX).stdout


@pytest.mark.parametrize(
    ("own", "path"),
    [
        ({}, "/usr/local/nvidia/lib64"),
        ({"LD_LIBRARY_PATH": "/own"}, "/own:/usr/local/nvidia/lib64"),
        ({"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64:/own"}, "/usr/local/nvidia/lib64:/own"),
    ],
)
def test_a_gpu_image_looks_where_gke_mounts_the_driver(own, path):
    envs = with_driver_variables([BentoEnvSchema(*each) for each in ({"A": "b"} | own).items()])
    assert [(each.name, each.value) for each in envs] == [
        ("A", "b"),
        ("LD_LIBRARY_PATH", path),
        ("NVIDIA_DRIVER_CAPABILITIES", "compute,utility"),
    ]
