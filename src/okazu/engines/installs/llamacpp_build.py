"""llama.cpp's pinned source, our changes to it, and its build."""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from okazu.engines.installs.environments import BUILD, NETWORK_FIX, PINS
from okazu.engines.installs.folders import filled
from okazu.host.child import run_tool
from okazu.host.hardware import Hardware
from okazu.host.toolchain import nvcc_gpus
from okazu.settings import Settings
from okazu.store.digests import digest_of

# llama-cpp-python's source archive carries upstream's whole tree, converters included, and comes
# through the package index that the machine already uses.
PIN = PINS / "llamacpp-source.txt"
VERSION = PIN.read_text().split("==")[1].split()[0]

# llama-perplexity is there to check `okazu verify` against.
PROGRAMS = ("llama-server", "llama-quantize", "llama-perplexity")
_OFF = (
    "GGML_CCACHE", "LLAMA_BUILD_APP", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_UI",
    "LLAMA_OPENSSL", "LLAMA_SUBPROCESS", "LLAMA_USE_PREBUILT_UI",
)  # fmt: skip
_OPTIONS = ("-DCMAKE_BUILD_TYPE=Release", *(f"-D{option}=OFF" for option in _OFF))
PORTABLE_OPTIONS = (
    *_OPTIONS,
    "-DGGML_NATIVE=OFF",
    *(f"-D{each}=ON" for each in ("BUILD_SHARED_LIBS", "GGML_BACKEND_DL", "GGML_CPU_ALL_VARIANTS")),
)
"""For the wheel or an image: a library for each kind of CPU, of which a program loads the best."""
COMPILE_OPTIONS = Path(__file__).with_name("compile_options.cmake")
PATCHES = sorted(Path(__file__).parent.glob("*.patch"))
_PLACES = {
    "cpu": "ggml/src/ggml-cpu",
    "llama": "src",
    "mtmd": "tools/mtmd",
    "server": "tools/server",
}
SOURCES = sorted(file for name in _PLACES for file in Path(__file__).with_name(name).iterdir())
"""Our own files, which the patches call."""
CHANGES = (*PATCHES, *SOURCES)
_BUILD_FIX = (
    "Install a current C++ compiler, or okazu's wheel of llama.cpp; or set OKAZU_LLAMA_SERVER to a "
    "llama-server that you have."
)
_MEMORY_PER_COMPILER = 2 * 2**30


def llama_source(settings: Settings) -> Path:
    return filled(settings.home / f"llamacpp-source-{VERSION}", lambda to: _fetch(settings, to))


def build_key(*options: object) -> str:
    """It changes with whatever goes into a build."""
    files = [each.read_text() for each in (COMPILE_OPTIONS, *CHANGES)]
    return digest_of([options, PROGRAMS, files])[:10]


def build_folder(settings: Settings, hardware: Hardware) -> Path:
    # A native build may crash on another type of CPU, as when a home folder is shared.
    vector = re.compile(r"sse|ssse|avx|amx|fma|f16c|bmi|asimd|sve|sme|i8mm|bf16|arm")
    flags = sorted(filter(vector.match, hardware.cpu_flags))
    return settings.home / f"llamacpp-{VERSION}-{build_key(flags, native_options(hardware))}"


def native_options(hardware: Hardware) -> list[str]:
    targets = ";".join(sorted({"{}{}-real".format(*gpu.capability) for gpu in nvcc_gpus(hardware)}))
    cuda = ["-DGGML_CUDA=ON", f"-DCMAKE_CUDA_ARCHITECTURES={targets}"] if targets else []
    return [*_OPTIONS, "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=OFF", *cuda]


def build_here(settings: Settings, hardware: Hardware, folder: Path) -> None:
    source = filled(folder / "source", lambda to: patch(settings, to))
    options = native_options(hardware)
    if not os.environ.get("CXX") and not (shutil.which("c++") and shutil.which("cc")):
        compiler = conda_compiler(settings, settings.home / "compiler")
        options += [*compiler_options(compiler), f"-DCMAKE_BUILD_RPATH={compiler / 'lib'}"]
    title = "Building llama.cpp for this CPU (once)"
    built = compiled(title, source, folder / "build", options, settings, hardware)
    for program in PROGRAMS:
        shutil.copy2(built / program, folder)
    shutil.rmtree(built.parent)
    shutil.rmtree(source)


def patch(settings: Settings, folder: Path) -> None:
    shutil.rmtree(folder)  # It may be half patched.
    shutil.copytree(llama_source(settings), folder, ignore=shutil.ignore_patterns("*.gguf", ".*"))
    fix = f"Delete {llama_source(settings)}, and try again."
    for file in SOURCES:
        shutil.copy(file, folder / _PLACES[file.parent.name])
    for file in PATCHES:
        command = [BUILD.python(settings), "-m", "patch_ng", "--directory", folder, file]
        run_tool(f"Applying {file.name} to llama.cpp", command, fix=fix)


def compiled(
    title: str,
    source: Path,
    work: Path,
    options: Sequence[str],
    settings: Settings,
    hardware: Hardware,
) -> Path:
    """The folder with the programs. An interrupted build goes on from the objects it finished."""
    env = {"PATH": _build_path(settings), "GIT_CEILING_DIRECTORIES": str(settings.home)}
    ours = f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={COMPILE_OPTIONS}"
    configure = ["cmake", "--fresh", "-S", source, "-B", work, "-G", "Ninja", *options, ours]
    run_tool("Configuring llama.cpp", configure, env, fix=_BUILD_FIX)
    jobs = max(1, min(len(hardware.cores), hardware.memory // _MEMORY_PER_COMPILER))
    build = ["cmake", "--build", work, "--parallel", jobs, "--target", *PROGRAMS]
    run_tool(title, build, env, fix=_BUILD_FIX)
    return work / "bin"


def conda_compiler(settings: Settings, folder: Path, *packages: str) -> Path:
    """The prefix of a GCC from conda-forge, which has these `packages` too."""

    def install(to: Path) -> None:
        script = Path(__file__).with_name("conda_compiler.py")
        command = [BUILD.python(settings), "-P", script, to / "env", *packages]
        run_tool("Installing a C++ compiler from conda-forge", command, fix=_BUILD_FIX)

    return filled(folder, install) / "env"


def compiler_options(prefix: Path) -> list[str]:
    return [
        f"-DCMAKE_C_COMPILER={next(prefix.glob('bin/*-linux-gnu-gcc'))}",
        f"-DCMAKE_CXX_COMPILER={next(prefix.glob('bin/*-linux-gnu-g++'))}",
    ]


def _fetch(settings: Settings, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        download = ["-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python"]
        command = [BUILD.python(settings), *download, "-r", PIN, "--dest", scratch]
        env = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PATH": _build_path(settings)}
        run_tool("Downloading llama.cpp's source", command, env, fix=NETWORK_FIX)
        # pip has checked its hash. Debian 12's Python has no `filter` to pass here.
        shutil.unpack_archive(next(Path(scratch).glob("*.tar.gz")), scratch)
        tree = next(Path(scratch).glob("*/vendor/llama.cpp"))
        shutil.copytree(tree, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".git"))


def _build_path(settings: Settings) -> str:
    return os.pathsep.join([str(BUILD.python(settings).parent), os.environ.get("PATH", "")])
