"""The patched llama-server under AddressSanitizer, for AVX2 and for this CPU."""

import os
import shutil
from dataclasses import replace

from okazu.engines.installs import llamacpp
from okazu.engines.installs.folders import filled
from okazu.host.hardware import Hardware
from okazu.settings import load_settings
from tests.harness.processes import run

KINDS = {
    "avx2": ["-DGGML_NATIVE=OFF", *(f"-DGGML_{each}=ON" for each in ("AVX2", "FMA", "F16C"))],
    "native": ["-DGGML_NATIVE=ON"],
}


def sanitized_server(kind):
    settings, hardware = load_settings(), replace(Hardware.detect(), gpus=())

    def build(folder):
        source = filled(folder / "source", lambda to: llamacpp._patch(settings, to))
        flags = [f"-DCMAKE_{each}_FLAGS_RELEASE=-O1 -fsanitize=address" for each in ("C", "CXX")]
        flags.append(f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={llamacpp.COMPILE_OPTIONS}")
        cmake = [folder, "cmake"]
        env = {"PATH": llamacpp._build_path(settings), "GIT_CEILING_DIRECTORIES": settings.home}
        for name, own in KINDS.items():  # The second compiles only the CPU's kernels again.
            options = [*llamacpp._cmake_options(hardware), *flags, *own]
            run(*cmake, "-S", source, "-B", "build", "-G", "Ninja", *options, **env)
            run(*cmake, "--build", "build", "-j", os.cpu_count(), "-t", "llama-server", **env)
            (folder / name).mkdir(exist_ok=True)
            shutil.copy(folder / "build/bin/llama-server", folder / name)
        shutil.rmtree(folder / "build")
        shutil.rmtree(source)

    folder = llamacpp.build_folder(settings, hardware)
    return filled(folder.with_name(f"tests-asan-{folder.name}"), build) / kind / "llama-server"
