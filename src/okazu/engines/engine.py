"""All that the rest of okazu may ask of an engine. No other code goes by an engine's name."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from okazu.catalog.declarations import EngineOptions
from okazu.engines.contract import Capacity, Launch, ServedModel
from okazu.engines.installs.images import ImageInstall
from okazu.engines.session import Session
from okazu.engines.sizing import least_memory, wanted_memory
from okazu.engines.wire import USUAL_SAMPLING, Wire
from okazu.host.gpus import Gpu
from okazu.host.hardware import Hardware
from okazu.settings import Settings
from okazu.store.manifest import ModelFacts

Need = Literal[
    "unquantized weights",
    "GGUF",
    "4-bit GPTQ",
    "8-bit GPTQ",
    "other GPTQ",
    "W8A8",
    "AWQ",
    "bitsandbytes",
    "other quantized weights",
    "a model that llama.cpp cannot convert",
    "adapters on an architecture that vLLM cannot adapt",
    "adapters on a mixture of experts",
    "an encoder-decoder model",
    "an embedding or reranking model",
    "a GGUF adapter",
    "an adapter's own tokens or output layer",
    "an adapter beyond plain LoRA",
]
Support = Literal["yes", "by name", "by name, with BF16", "no"]
"""With "by name", the engine runs it but is never chosen unasked."""
Feature = Literal["tools", "response_format", "logprobs together with tools", "beam search"]

ANYWHERE: tuple[Support, Support] = ("yes", "yes")
GPU_ONLY: tuple[Support, Support] = ("yes", "no")


@dataclass(frozen=True)
class Engine:
    """A module in `registry.ENGINE_MODULES` defines one of these as ENGINE."""

    loads: Literal["gguf", "plain", "peft"]
    """The form in which it takes adapters. With "gguf", it takes models so too."""
    runs: Mapping[Need, tuple[Support, Support]]
    """With a GPU, and without one."""
    install: Callable[[Settings, Hardware], Path]
    """The program to run, installed first if need be."""
    installed: Callable[[Settings, Hardware], Path | None]
    """The same program, if it is there already."""
    version: Callable[[Settings, Hardware], str]
    """The pinned version, or else the path of the program that the user named."""
    launch: Callable[[ServedModel, Hardware, Path], Launch]
    """For this socket, whose folder is private and may take other files."""
    connect: Callable[[Wire, ServedModel, Capacity], Session]
    """For a process that was launched with this model."""

    own_program: Callable[[Settings], Path | None] = lambda settings: None
    """The user's own build, which may change at the same path."""
    patches: Callable[[], str] = lambda: ""
    """A digest of okazu's changes to the pinned version."""
    sampling: Sequence[str] = USUAL_SAMPLING
    """The fields of `Sampling` that it honours. A request with another is refused."""
    refused_features: Sequence[Feature] = ()
    unused_options: Sequence[str] = ()
    text_alone: Sequence[str] = ()
    """Architectures whose images it cannot be trusted to read."""
    warnings: Callable[[Path, EngineOptions], Sequence[str]] = lambda program, options: ()
    """About declared options that this very program cannot follow."""
    vector_instructions: Callable[[Path, Hardware], Sequence[str]] = lambda program, hardware: ()
    """The CPU features that this very program uses, by its own report."""

    usable_gpus: Callable[[Settings, Hardware], tuple[Gpu, ...]] = lambda settings, hardware: ()
    gpu_count: Callable[[EngineOptions], int | None] = lambda options: None
    """How many GPUs a model takes. None where it spreads over any number."""
    obstacle: Callable[[Settings, Hardware, EngineOptions, int], str | None] = lambda *_: None
    """Why it cannot run weights of this size on this machine, with the fix. It installs nothing."""
    model_obstacle: Callable[
        [ModelFacts, EngineOptions, Sequence[Gpu], Collection[str]], str | None
    ] = lambda *_: None
    """Why it cannot run this model on these GPUs, with adapters on these modules, and the fix."""
    wanted_memory: Callable[[ServedModel], int] = wanted_memory
    """By which the models of one server divide its GPUs and its memory."""

    ships_for_gpu: bool = False
    """Whether a Bento that is built for it needs a GPU."""
    image: ImageInstall | None = None
    host_memory: Callable[[ServedModel], int] = least_memory
    """What a deployment should ask for."""
    start_seconds: int = 600
    """How long a deployment should wait for it, once the weights are read."""

    def support(self, need: Need, hardware: Hardware) -> Support:
        support = self.runs.get(need, ("no", "no"))[not hardware.gpus]
        if support == "by name, with BF16":
            return "by name" if "avx512_bf16" in hardware.cpu_flags else "no"
        return support

    def lacks(self, needs: Sequence[Need], hardware: Hardware) -> Need | None:
        return next((need for need in needs if self.support(need, hardware) == "no"), None)
