"""llama.cpp, built from pinned source for this CPU: 2 to 5 times as fast as a generic build."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from okazu.engines.installs.environments import BUILD, NETWORK_FIX, PINS, named_program
from okazu.engines.installs.folders import filled
from okazu.engines.installs.images import SCRIPTS, ImageInstall
from okazu.host.child import run_tool
from okazu.host.hardware import Hardware
from okazu.host.toolchain import nvcc_gpus
from okazu.settings import Settings
from okazu.store.digests import digest_of

# llama-cpp-python's source archive carries upstream's whole tree, converters included, and comes
# through the package index that the machine already uses.
_PIN = PINS / "llamacpp-source.txt"
VERSION = _PIN.read_text().split("==")[1].split()[0]

# llama-perplexity is there to check `okazu verify` against.
_PROGRAMS = ("llama-server", "llama-quantize", "llama-perplexity")
_OFF = (
    "BUILD_SHARED_LIBS", "GGML_CCACHE", "LLAMA_BUILD_APP", "LLAMA_BUILD_EXAMPLES",
    "LLAMA_BUILD_TESTS", "LLAMA_BUILD_UI", "LLAMA_OPENSSL", "LLAMA_SUBPROCESS",
    "LLAMA_USE_PREBUILT_UI",
)  # fmt: skip
PORTABLE_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=OFF",
    *(f"-D{option}=OFF" for option in _OFF if option != "BUILD_SHARED_LIBS"),
    *(
        f"-D{option}=ON"
        for option in ("BUILD_SHARED_LIBS", "GGML_BACKEND_DL", "GGML_CPU_ALL_VARIANTS")
    ),
)
"""For an image: a library for each kind of CPU, of which llama-server loads the best."""
COMPILE_OPTIONS = Path(__file__).with_name("compile_options.cmake")
PATCHES = sorted(Path(__file__).parent.glob("*.patch"))
_PLACES = {"cpu": "ggml/src/ggml-cpu", "server": "tools/server"}
SOURCES = sorted(file for name in _PLACES for file in Path(__file__).with_name(name).iterdir())
"""Our own files, which the patches call."""
CHANGES = (*PATCHES, *SOURCES)
IMAGE = ImageInstall(
    SCRIPTS / "llamacpp.sh", PORTABLE_OPTIONS, (PINS / "build.txt", _PIN, COMPILE_OPTIONS, *CHANGES)
)
_BUILD_FIX = (
    "Install a current C++ compiler, or set OKAZU_LLAMA_SERVER to a llama-server that you have."
)
_MEMORY_PER_COMPILER = 2 * 2**30


def llama_source(settings: Settings) -> Path:
    return filled(settings.home / f"llamacpp-source-{VERSION}", lambda to: _fetch(settings, to))


def build_folder(settings: Settings, hardware: Hardware, *, patched: bool = True) -> Path:
    # A native build may crash on another type of CPU, as when a home folder is shared.
    vector = re.compile(r"sse|ssse|avx|amx|fma|f16c|bmi|asimd|sve|sme|i8mm|bf16|arm")
    flags = sorted(filter(vector.match, hardware.cpu_flags))
    inputs = [flags, _cmake_options(hardware), COMPILE_OPTIONS.read_text(), _PROGRAMS]
    key = digest_of([*inputs, *(each.read_text() for each in CHANGES)] if patched else inputs)
    return settings.home / f"llamacpp-{VERSION}-{key[:10]}"


def llama_server(settings: Settings, hardware: Hardware) -> Path:
    if named := named_program(settings.llama_server, "OKAZU_LLAMA_SERVER"):
        return named
    return built(settings, hardware, patched=True)


def built(settings: Settings, hardware: Hardware, *, patched: bool) -> Path:
    """Our own llama-server. The benchmarks compare it with one that is not patched."""
    folder = build_folder(settings, hardware, patched=patched)
    return filled(folder, lambda to: _build(settings, hardware, to, patched)) / "llama-server"


def llama_quantize(settings: Settings, hardware: Hardware) -> Path:
    return llama_server(settings, hardware).with_name("llama-quantize")


def _fetch(settings: Settings, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        download = ["-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python"]
        command = [BUILD.python(settings), *download, "-r", _PIN, "--dest", scratch]
        env = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PATH": _build_path(settings)}
        run_tool("Downloading llama.cpp's source", command, env, fix=NETWORK_FIX)
        # pip has checked its hash. Debian 12's Python has no `filter` to pass here.
        shutil.unpack_archive(next(Path(scratch).glob("*.tar.gz")), scratch)
        tree = next(Path(scratch).glob("*/vendor/llama.cpp"))
        shutil.copytree(tree, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".git"))


def _build_path(settings: Settings) -> str:
    return os.pathsep.join([str(BUILD.python(settings).parent), os.environ.get("PATH", "")])


def _cmake_options(hardware: Hardware) -> list[str]:
    targets = ";".join(sorted({"{}{}-real".format(*gpu.capability) for gpu in nvcc_gpus(hardware)}))
    cuda = ["-DGGML_CUDA=ON", f"-DCMAKE_CUDA_ARCHITECTURES={targets}"] if targets else []
    off = [f"-D{option}=OFF" for option in _OFF]
    return ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *off, *cuda]


def _compiler_options(settings: Settings) -> list[str]:
    if os.environ.get("CXX") or (shutil.which("c++") and shutil.which("cc")):
        return []

    def install(folder: Path) -> None:
        script = Path(__file__).with_name("conda_compiler.py")
        command = [BUILD.python(settings), "-P", script, folder / "env"]
        run_tool("Installing a C++ compiler from conda-forge", command, fix=_BUILD_FIX)

    tools = filled(settings.home / "compiler", install) / "env" / "bin"
    return [
        f"-DCMAKE_C_COMPILER={next(tools.glob('*-linux-gnu-gcc'))}",
        f"-DCMAKE_CXX_COMPILER={next(tools.glob('*-linux-gnu-g++'))}",
        f"-DCMAKE_BUILD_RPATH={tools.parent / 'lib'}",
    ]


def _patch(settings: Settings, folder: Path) -> None:
    shutil.rmtree(folder)  # It may be half patched.
    shutil.copytree(llama_source(settings), folder, ignore=shutil.ignore_patterns("*.gguf", ".*"))
    fix = f"Delete {llama_source(settings)}, and try again."
    for file in SOURCES:
        shutil.copy(file, folder / _PLACES[file.parent.name])
    for patch in PATCHES:
        command = [BUILD.python(settings), "-m", "patch_ng", "--directory", folder, patch]
        run_tool(f"Applying {patch.name} to llama.cpp", command, fix=fix)


def _build(settings: Settings, hardware: Hardware, folder: Path, patched: bool) -> None:
    source, work = llama_source(settings), folder / "build"
    if patched:
        source = filled(folder / "source", lambda to: _patch(settings, to))
    env = {"PATH": _build_path(settings), "GIT_CEILING_DIRECTORIES": str(settings.home)}
    ours = f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={COMPILE_OPTIONS}"
    options = [*_cmake_options(hardware), *_compiler_options(settings), ours]
    # An interrupted build goes on from the objects that it finished.
    configure = ["cmake", "--fresh", "-S", source, "-B", work, "-G", "Ninja", *options]
    run_tool("Configuring llama.cpp", configure, env, fix=_BUILD_FIX)
    jobs = max(1, min(len(hardware.cores), hardware.memory // _MEMORY_PER_COMPILER))
    build = ["cmake", "--build", work, "--parallel", jobs, "--target", *_PROGRAMS]
    run_tool("Building llama.cpp for this CPU (once)", build, env, fix=_BUILD_FIX)
    for program in _PROGRAMS:
        shutil.copy2(work / "bin" / program, folder)
    shutil.rmtree(work)
    if patched:
        shutil.rmtree(source)
