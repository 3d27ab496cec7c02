"""The patched llama-server under AddressSanitizer, for AVX2 and for this CPU."""

import shutil
from dataclasses import replace

from okazu.engines.installs.folders import filled
from okazu.engines.installs.llamacpp_build import build_folder, compiled, native_options, patch
from okazu.host.hardware import Hardware
from okazu.settings import load_settings

KINDS = {
    "avx2": ["-DGGML_NATIVE=OFF", *(f"-DGGML_{each}=ON" for each in ("AVX2", "FMA", "F16C"))],
    "native": ["-DGGML_NATIVE=ON"],
}


def sanitized_server(kind):
    settings, hardware = load_settings(), replace(Hardware.detect(), gpus=())

    def build(folder):
        source = filled(folder / "source", lambda to: patch(settings, to))
        flags = [f"-DCMAKE_{each}_FLAGS_RELEASE=-O1 -fsanitize=address" for each in ("C", "CXX")]
        for name, own in KINDS.items():  # The second compiles only the CPU's kernels again.
            options = [*native_options(hardware), *flags, *own]
            built = compiled("Building", source, folder / "build", options, settings, hardware)
            (folder / name).mkdir(exist_ok=True)
            shutil.copy(built / "llama-server", folder / name)
        shutil.rmtree(folder / "build")
        shutil.rmtree(source)

    folder = build_folder(settings, hardware)
    return filled(folder.with_name(f"tests-asan-{folder.name}"), build) / kind / "llama-server"
