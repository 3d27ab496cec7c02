"""The work of `scripts/engine-wheel`: `engine_wheel.py FOLDER`.

conda-forge's GCC builds against an old glibc, so the wheel needs no container to be manylinux.
"""

import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from okazu.engines.installs import llamacpp_build as build
from okazu.engines.installs.folders import filled
from okazu.engines.installs.llamacpp_wheel import NAME, PACKAGE, wheel_version
from okazu.errors import OkazuError
from okazu.host.hardware import Hardware
from okazu.settings import Settings, load_settings

GLIBC = 28
TAG = f"py3-none-manylinux_2_{GLIBC}_{platform.machine()}"
SYSROOT = f"sysroot_linux-{platform.machine().removeprefix('x86_')} 2.{GLIBC}.*"
# A slim image has no libgomp, and an older system's libstdc++ lacks what this GCC's code calls.
RUNTIME = ("libgcc_s.so.1", "libgomp.so.1", "libstdc++.so.6")
CONVERTERS = ("convert_hf_to_gguf.py", "convert_lora_to_gguf.py", "conversion/**/*.py")
CONVERTERS += ("gguf-py/gguf/*.py", "models/templates/*.jinja")
CONVERTERS += ("models/ggml-vocab-gpt-neox.gguf", "models/ggml-vocab-llama-spm.gguf")
NOTICE = """\
llama.cpp is under the MIT License, in LICENSE. The libraries that it includes have their terms in
the LICENSE-* files. okazu's patches and kernels are under the Apache License 2.0.

libgcc_s, libgomp and libstdc++ are conda-forge's builds of GCC's run-time libraries. They are under
the GNU General Public License 3 with the GCC Runtime Library Exception, and their source is at
https://gcc.gnu.org.
"""
METADATA = f"""\
Metadata-Version: 2.4
Name: {NAME}
Version: {wheel_version()}
Summary: llama.cpp with okazu's patches, for every kind of CPU.
License-Expression: MIT AND Apache-2.0 AND GPL-3.0-or-later WITH GCC-exception-3.1
"""


def toolchain(settings: Settings) -> Path:
    return build.conda_compiler(settings, settings.home / "wheel-compiler", SYSROOT, "patchelf")


def copy_portably(file: Path, copy: Path, compiler: Path) -> None:
    """It then loads only the libraries beside it, and the system's."""
    subprocess.run([next(compiler.glob("bin/*-gnu-strip")), file, "-o", copy], check=True)
    patchelf = [compiler / "bin/patchelf", "--force-rpath", "--set-rpath", "$ORIGIN"]
    subprocess.run([*patchelf, copy], check=True)
    needed = max(map(int, re.findall(rb"GLIBC_2\.(\d+)", copy.read_bytes())), default=0)
    if needed > GLIBC:
        sys.exit(f"{file.name} needs glibc 2.{needed}, but the wheel's tag says 2.{GLIBC}.")


def build_programs(settings: Settings, folder: Path) -> None:
    compiler = toolchain(settings)
    source = filled(folder / "source", lambda to: build.patch(settings, to))
    options = [*build.PORTABLE_OPTIONS, *build.compiler_options(compiler)]
    options.append(f"-DCMAKE_EXE_LINKER_FLAGS=-Wl,-rpath-link,{compiler / 'lib'}")
    for kind in ("C", "CXX"):  # No path of this machine goes into the wheel.
        options.append(f"-DCMAKE_{kind}_FLAGS=-ffile-prefix-map={source}=.")
    title = "Building llama.cpp for every kind of CPU"
    built = build.compiled(title, source, folder / "build", options, settings, Hardware.detect())

    # A wheel has no links, so each library goes by the one name that others load it by.
    files = [f for f in built.iterdir() if re.fullmatch(r"lib.*\.so\.\d+", f.name)]
    files += [f for f in built.glob("*.so") if not f.is_symlink()]
    files += [built / name for name in build.PROGRAMS] + [compiler / "lib" / n for n in RUNTIME]
    (folder / "bin").mkdir(exist_ok=True)
    for file in files:
        copy_portably(file, folder / "bin" / file.name, compiler)
    for file in (source / "LICENSE", *source.glob("licenses/*")):
        shutil.copy(file, folder / "bin")
    for file in source.glob("vendor/*/LICENSE"):
        shutil.copy(file, folder / f"bin/LICENSE-{file.parent.name}")
    (folder / "bin/NOTICE").write_text(NOTICE)
    shutil.rmtree(built.parent)
    shutil.rmtree(source)


def main(destination: Path) -> None:
    settings = load_settings()
    source, kept = build.llama_source(settings), f"llamacpp-portable-{wheel_version()}"
    programs = filled(settings.home / kept, lambda to: build_programs(settings, to)) / "bin"
    with tempfile.TemporaryDirectory() as name:
        shutil.copytree(programs, Path(name, PACKAGE, "bin"))
        for file in (file for pattern in CONVERTERS for file in source.glob(pattern)):
            copy = Path(name, PACKAGE, "converters", file.relative_to(source))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
        (info := Path(name, f"{PACKAGE}-{wheel_version()}.dist-info")).mkdir()
        (info / "METADATA").write_text(METADATA)
        (info / "WHEEL").write_text(f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {TAG}\n")
        destination.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", "wheel", "pack", name, "-d", destination], check=True)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except OkazuError as error:
        sys.exit(f"Error: {error}")
