"""Which engine runs which weights on which hardware. Every choice and refusal comes from here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from okazu.catalog.declarations import EngineOptions
from okazu.engines import llamacpp, vllm
from okazu.engines.contract import Engine
from okazu.engines.hardware import Hardware
from okazu.errors import OkazuError
from okazu.generation import Chat, GenerationRequest, RequestError
from okazu.settings import EngineName

Weights = Literal["unquantized", "GGUF", "pre-quantized"]
Support = Literal["yes", "by name", "no"]
"""With "by name", the engine runs the weights but is never chosen unasked."""


@dataclass(frozen=True)
class Row:
    engine: Engine
    loads: Literal["transformers", "gguf"]
    on_gpu: Mapping[Weights, Support]
    on_cpu: Mapping[Weights, Support]
    unused_options: tuple[str, ...]
    logprobs_with_tools: bool

    def support(self, weights: Weights, hardware: Hardware) -> Support:
        return (self.on_gpu if hardware.gpus else self.on_cpu).get(weights, "no")


# In order of preference.
ENGINES: Mapping[EngineName, Row] = {
    "vllm": Row(
        engine=vllm,
        loads="transformers",
        on_gpu={"unquantized": "yes", "pre-quantized": "yes"},
        on_cpu={"unquantized": "by name"},
        unused_options=("gpu_layers", "mlock"),
        logprobs_with_tools=True,
    ),
    "llamacpp": Row(
        engine=llamacpp,
        loads="gguf",
        on_gpu={"unquantized": "yes", "GGUF": "yes"},
        on_cpu={"unquantized": "yes", "GGUF": "yes"},
        unused_options=("tensor_parallel",),
        logprobs_with_tools=False,
    ),
}


def choose_engine(weights: Weights, named: EngineName | None, hardware: Hardware) -> EngineName:
    able = [name for name, row in ENGINES.items() if row.support(weights, hardware) == "yes"]
    place = "a GPU" if hardware.gpus else "a CPU"
    if not able:
        raise OkazuError(
            f"no engine runs {weights} weights on {place}. Use the unquantized model as the "
            "source, with `quantize: q8_0` or another GGUF type."
        )
    if named and ENGINES[named].support(weights, hardware) == "no":
        raise OkazuError(
            f"{named} does not run {weights} weights on {place}. Use the engine {able[0]}, "
            "or name none."
        )
    return named or able[0]


def unused_options(engine: EngineName, options: EngineOptions) -> list[str]:
    """The declared options that mean nothing to this engine."""
    declared = options.model_dump(exclude_defaults=True)
    return [option for option in ENGINES[engine].unused_options if option in declared]


def check_fields(engine: EngineName, request: GenerationRequest) -> None:
    with_tools = isinstance(request.input, Chat) and request.input.tools
    if with_tools and request.logprobs is not None and not ENGINES[engine].logprobs_with_tools:
        able = next(name for name, row in ENGINES.items() if row.logprobs_with_tools)
        raise RequestError(
            f"The engine {engine} gives no logprobs together with tools. Leave out one of the two, "
            f"or serve the model on {able}.",
            param="logprobs",
        )
