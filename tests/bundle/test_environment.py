"""What an image is given, whatever machine builds it: Python packages, and variables."""

import re
from types import SimpleNamespace

import pytest
from packaging.version import Version
from uv import find_uv_bin

from okazu.bentoml_internals import BentoEnvSchema
from okazu.bundle.image import EngineImage
from okazu.bundle.nvidia import with_driver_variables
from okazu.bundle.requirements import (
    PYTHONS,
    image_ranges,
    image_requirements,
    storage_requirements,
)
from okazu.errors import OkazuError
from tests.harness.processes import run
from tests.harness.projects import ROOT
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
    assert image_ranges("3.11") == ["absent<3", "backport", "plain", "recent>=0.5"]
    assert image_ranges("3.13.2") == ["absent<3", "plain", "recent>=0.5"]


def test_a_python_that_okazu_does_not_run_on_is_refused():
    with pytest.raises(OkazuError, match=r"Python 3\.10.*docker\.python_version"):
        image_requirements("3.10")


@pytest.mark.parametrize(
    ("asked", "packages"),
    [
        ("six\n# s3fs\ns3fs-fuse\nfsspec[http]\n--find-links gcsfs\n", []),
        ("six\n S3FS[boto3] >= 1  # for storage\n", ["s3fs"]),
        ("adlfs\ngcsfs==2026.12.0\n", ["gcsfs", "adlfs"]),
        ("fsspec[s3, abfs]\n", ["s3fs", "adlfs"]),
    ],
)
def test_a_package_for_storage_gets_a_lower_bound(asked, packages):
    assert [line.partition(">=")[0] for line in storage_requirements(asked)] == packages


def versions_in(requirements):
    return dict(re.findall(r"^([\w.-]+)==(\S+)", requirements, re.MULTILINE))


def newest(folder, source, stdin=None):
    command = [find_uv_bin(), "pip", "compile", source, "--python-version", "3.12"]
    return versions_in(run(folder, *command, stdin=stdin, **INDEX).stdout)


@pytest.mark.suite("slow")
@pytest.mark.parametrize("package", ["s3fs", "gcsfs", "adlfs"])
def test_a_bento_gets_the_current_package_for_its_storage(tmp_path, monkeypatch, package):
    """The machine has a new install of okazu with no extra, but an old fsspec and an old tqdm."""
    installed = newest(tmp_path, ROOT / "pyproject.toml") | {"fsspec": "2025.7.0", "tqdm": "4.67.1"}
    pins = [f"{name}=={version}" for name, version in installed.items()]
    monkeypatch.setattr("okazu.bundle.image.image_requirements", lambda _: pins)
    for name, value in INDEX.items():
        monkeypatch.setenv(name, value)
    payload = SimpleNamespace(
        write=lambda _: None,
        lock=SimpleNamespace(models={}),
        contents=SimpleNamespace(needs=SimpleNamespace(gpus=0)),
    )
    image = EngineImage(python_version="3.12", payload=payload, project=tmp_path)
    locked = versions_in(image.python_packages(package).freeze(tmp_path, []).python_requirements)
    assert Version(locked[package]) == Version(newest(tmp_path, "-", package)[package])
    assert locked["tqdm"] == "4.67.1"


@pytest.mark.suite("pythons")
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
