"""llama.cpp's llama-server."""

import os
import re
import tempfile
from functools import cache
from pathlib import Path

from okazu.catalog.declarations import EngineOptions
from okazu.engines.engine import ANYWHERE, Engine
from okazu.engines.installs.environments import is_own
from okazu.engines.installs.llamacpp import IMAGE, installed_server, llama_server
from okazu.engines.installs.llamacpp_build import CHANGES, VERSION
from okazu.engines.llamacpp.command import launch
from okazu.engines.llamacpp.session import LlamaSession
from okazu.host.child import output_of
from okazu.host.gpus import Gpu
from okazu.host.hardware import Hardware
from okazu.host.toolchain import nvcc_gpus
from okazu.settings import Settings
from okazu.store.digests import digest_of

_NOT_INSTRUCTIONS = ("LLAMAFILE", "OPENMP", "REPACK", "ACCELERATE", "KLEIDIAI")


def install(settings: Settings, hardware: Hardware) -> Path:
    return llama_server(settings, hardware)


def version(settings: Settings, hardware: Hardware) -> str:
    return str(settings.llama_server or f"llama.cpp of llama-cpp-python {VERSION}")


def vector_instructions(program: Path, hardware: Hardware) -> list[str]:
    # It reports them on the way to loading a model, so give it one that fails to load.
    with tempfile.TemporaryDirectory() as folder:
        log = output_of([program, "-lv", 4, "--model", os.devnull, "--host", f"{folder}/a.sock"])
    report = re.search(r"CPU : (.*)", log)
    features = re.findall(r"(\w+) = 1", report[1]) if report else []
    return [feature for feature in features if feature not in _NOT_INSTRUCTIONS]


def warnings(program: Path, options: EngineOptions) -> list[str]:
    if not options.gpu_layers or "MiB" in output_of([program, "--list-devices"]):
        return []
    return [
        "gpu_layers has no effect, because llama-server finds no GPU. Its CUDA build needs an "
        "nvcc that suits the GPU and the driver; or set OKAZU_LLAMA_SERVER to a build of your own."
    ]


def usable_gpus(settings: Settings, hardware: Hardware) -> tuple[Gpu, ...]:
    if settings.llama_server:  # The image's build is for a CPU.
        return hardware.gpus if is_own(settings.llama_server) else ()
    return nvcc_gpus(hardware)


ENGINE = Engine(
    loads="gguf",
    runs={
        "unquantized weights": ANYWHERE,
        "GGUF": ANYWHERE,
        "adapters on an architecture that vLLM cannot adapt": ANYWHERE,
        "adapters on a mixture of experts": ANYWHERE,
        "an embedding or reranking model": ANYWHERE,
        "a GGUF adapter": ANYWHERE,
        "an adapter's own tokens or output layer": ANYWHERE,
    },
    install=install,
    installed=installed_server,
    version=version,
    launch=launch,
    connect=LlamaSession,
    own_program=lambda settings: settings.llama_server,
    patches=cache(lambda: digest_of([file.read_text() for file in CHANGES])[:10]),
    refused_features=("logprobs together with tools", "beam search"),
    unused_options=("tensor_parallel",),
    warnings=warnings,
    vector_instructions=vector_instructions,
    usable_gpus=usable_gpus,
    gpu_count=lambda options: 0 if options.gpu_layers == 0 else None,
    image=IMAGE,
    start_seconds=60,
)
