"""Where llama.cpp comes from. These wheels hold a script in place of the programs."""

import os
import subprocess
import zipfile

import pytest

from okazu.engines.installs import llamacpp, llamacpp_build, llamacpp_wheel
from okazu.engines.installs.llamacpp_wheel import PACKAGE, wheel_version
from okazu.settings import load_settings
from tests.engines.sizes import CPU


def write_wheel(folder, version):
    info = f"{PACKAGE}-{version}.dist-info"
    files = {
        f"{PACKAGE}/bin/llama-server": f"#!/bin/sh\necho {version}",
        f"{PACKAGE}/converters/convert_hf_to_gguf.py": "",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: okazu-llamacpp\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(wheel := folder / f"{PACKAGE}-{version}-py3-none-any.whl", "w") as archive:
        for name, text in files.items():
            (entry := zipfile.ZipInfo(name)).external_attr = 0o100755 << 16
            archive.writestr(entry, text)
    return wheel


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """With an empty home, in which a build from source only leaves a mark."""

    def build(settings, hardware, folder):
        (folder / "llama-server").write_text("#!/bin/sh\necho compiled")
        (folder / "llama-server").chmod(0o755)

    monkeypatch.setattr(llamacpp, "build_here", build)
    return load_settings(home=tmp_path / "home")


def origin(settings):
    return subprocess.check_output(llamacpp.llama_server(settings, CPU), text=True).strip()


def install(monkeypatch, folder, version):
    zipfile.ZipFile(write_wheel(folder, version)).extractall(folder)
    (folder / PACKAGE / "bin/llama-server").chmod(0o755)
    monkeypatch.syspath_prepend(folder)


def test_an_installed_wheel_gives_the_engine_and_the_converters(settings, tmp_path, monkeypatch):
    install(monkeypatch, tmp_path / "site", wheel_version())
    assert origin(settings) == wheel_version()
    assert (llamacpp.llama_converters(settings) / "convert_hf_to_gguf.py").exists()
    assert not settings.home.exists()


def test_one_in_pips_links_is_unpacked_once(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", f"{tmp_path / 'missing'} {tmp_path / 'links'}")
    write_wheel(tmp_path / "links", "9.9+pother")
    wheel = write_wheel(tmp_path / "links", wheel_version())
    assert llamacpp.installed_server(settings, CPU) is None
    assert origin(settings) == wheel_version()
    wheel.unlink()
    assert llamacpp.installed_server(settings, CPU) and origin(settings) == wheel_version()


def test_a_home_that_cannot_take_it_stops_no_bento(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheel := write_wheel(tmp_path, wheel_version())))
    llamacpp_wheel.pack_programs(load_settings(home=wheel / "home"), tmp_path)
    assert "cannot be taken" in capsys.readouterr().err and not list(tmp_path.glob("*.zip"))


@pytest.mark.parametrize("is_installed", [True, False])
def test_one_with_other_patches_is_never_used(
    settings, tmp_path, monkeypatch, capsys, is_installed
):
    if is_installed:
        install(monkeypatch, tmp_path / "site", f"{llamacpp_build.VERSION}+pother")
    else:
        write_wheel(tmp_path, f"{llamacpp_build.VERSION}+pother")
        monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert origin(settings) == "compiled"
    assert f"install version {wheel_version()}" in " ".join(capsys.readouterr().err.split())


def test_a_machine_that_can_build_for_its_gpu_does(settings, tmp_path, monkeypatch):
    install(monkeypatch, tmp_path / "site", wheel_version())
    monkeypatch.setattr(llamacpp, "nvcc_gpus", lambda hardware: ("a GPU",))
    assert origin(settings) == "compiled"


def test_an_image_takes_the_wheels_programs_and_always_as_the_same_bytes(
    settings, tmp_path, monkeypatch
):
    install(monkeypatch, tmp_path / "site", wheel_version())
    packed = []
    for name in ("first", "second"):
        (folder := tmp_path / name).mkdir()
        os.utime(tmp_path / "site" / PACKAGE / "bin/llama-server", (10**9, len(name) * 10**8))
        llamacpp_wheel.pack_programs(settings, folder)
        packed += [file.read_bytes() for file in folder.iterdir()]
    assert packed[0] == packed[1]
    (folder / "install.sh").write_text(llamacpp.IMAGE.script.read_text())
    subprocess.run(["sh", folder / "install.sh", tmp_path / "image"], check=True)
    assert (
        subprocess.check_output(tmp_path / "image/llama-server").strip().decode() == wheel_version()
    )
