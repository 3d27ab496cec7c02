"""Which engine runs which weights on which hardware. Every choice and refusal comes from here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from okazu.catalog.declarations import EngineOptions
from okazu.engines import llamacpp, transformers, vllm
from okazu.engines.contract import Engine
from okazu.errors import OkazuError
from okazu.generation import Chat, GenerationRequest, RequestError
from okazu.host.hardware import Hardware
from okazu.settings import EngineName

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
    "an encoder-decoder model",
    "a GGUF adapter",
    "an adapter beyond plain LoRA",
]
Support = Literal["yes", "by name", "by name, with BF16", "no"]
"""With "by name", the engine runs it but is never chosen unasked."""
Field = Literal["tools", "response_format", "logprobs together with tools", "beam search"]


@dataclass(frozen=True)
class Row:
    engine: Engine
    loads: Literal["gguf", "plain", "peft"]
    """The form in which it takes adapters. With "gguf", it takes models so too."""
    runs: Mapping[Need, tuple[Support, Support]]
    """With a GPU, and without one."""
    unused_options: tuple[str, ...]
    refused_fields: tuple[Field, ...] = ()

    def support(self, need: Need, hardware: Hardware) -> Support:
        support = self.runs.get(need, ("no", "no"))[not hardware.gpus]
        if support == "by name, with BF16":
            return "by name" if "avx512_bf16" in hardware.cpu_flags else "no"
        return support

    def lacks(self, needs: Sequence[Need], hardware: Hardware) -> Need | None:
        return next((need for need in needs if self.support(need, hardware) == "no"), None)


_ANYWHERE: tuple[Support, Support] = ("yes", "yes")
_GPU_ONLY: tuple[Support, Support] = ("yes", "no")

# In order of preference.
ENGINES: Mapping[EngineName, Row] = {
    "vllm": Row(
        engine=vllm,
        loads="plain",
        runs={
            "unquantized weights": ("yes", "by name"),
            "4-bit GPTQ": ("yes", "by name, with BF16"),
            "8-bit GPTQ": _GPU_ONLY,
            "W8A8": _GPU_ONLY,  # Its CPU kernel drops the weight that the LoRA layer reads.
            "AWQ": _GPU_ONLY,
            "bitsandbytes": _GPU_ONLY,
            "other quantized weights": _GPU_ONLY,
            "a model that llama.cpp cannot convert": ("yes", "by name"),
        },
        unused_options=("gpu_layers", "mlock"),
    ),
    "llamacpp": Row(
        engine=llamacpp,
        loads="gguf",
        runs={
            "unquantized weights": _ANYWHERE,
            "GGUF": _ANYWHERE,
            "adapters on an architecture that vLLM cannot adapt": _ANYWHERE,
            "a GGUF adapter": _ANYWHERE,
        },
        unused_options=("tensor_parallel",),
        refused_fields=("logprobs together with tools", "beam search"),
    ),
    "transformers": Row(
        engine=transformers,
        loads="peft",
        runs={
            "unquantized weights": _ANYWHERE,
            "4-bit GPTQ": _ANYWHERE,
            "8-bit GPTQ": _ANYWHERE,
            "other GPTQ": _ANYWHERE,
            "W8A8": _ANYWHERE,
            "AWQ": _ANYWHERE,
            "bitsandbytes": _ANYWHERE,
            "a model that llama.cpp cannot convert": _ANYWHERE,
            "adapters on an architecture that vLLM cannot adapt": _ANYWHERE,
            "an encoder-decoder model": _ANYWHERE,
            "an adapter beyond plain LoRA": _ANYWHERE,
        },
        unused_options=("slots", "tensor_parallel", "gpu_layers", "mlock", "engine_args"),
        refused_fields=("tools", "response_format", "beam search"),
    ),
}

_QUANTIZED: Mapping[str, Need] = {
    "gptq-4bit": "4-bit GPTQ",
    "gptq-8bit": "8-bit GPTQ",
    "w4a16": "4-bit GPTQ",
    "w8a16": "8-bit GPTQ",
    "w8a8": "W8A8",
    "awq-4bit": "AWQ",
    "bnb-nf4": "bitsandbytes",
    "bnb-fp4": "bitsandbytes",
    "bnb-int8": "bitsandbytes",
}


def quantized_need(weight_type: str) -> Need:
    """What a quantized transformers checkpoint of this type asks of an engine."""
    other: Need = "other GPTQ" if weight_type.startswith("gptq") else "other quantized weights"
    return _QUANTIZED.get(weight_type, other)


def able_engines(needs: Sequence[Need], hardware: Hardware) -> list[EngineName]:
    """Those that would be chosen unasked, the best first."""
    return [
        name
        for name, row in ENGINES.items()
        if all(row.support(need, hardware) == "yes" for need in needs)
    ]


def choose_engine(
    needs: Sequence[Need], named: EngineName | None, hardware: Hardware
) -> EngineName:
    able, place = able_engines(needs, hardware), "a GPU" if hardware.gpus else "this CPU"
    lacking = ENGINES[named].lacks(needs, hardware) if named else None
    if named and not lacking:
        return named
    if not able:
        raise OkazuError(
            f"no engine runs {' with '.join(needs)} on {place}. Use the unquantized model as the "
            "source, alone or with `quantize: bnb-int8`."
        )
    if named:
        raise OkazuError(
            f"{named} does not run {lacking} on {place}. Use the engine {able[0]}, or name none."
        )
    return able[0]


def unused_options(engine: EngineName, options: EngineOptions) -> list[str]:
    """The declared options that mean nothing to this engine."""
    declared = options.model_dump(exclude_defaults=True)
    return [option for option in ENGINES[engine].unused_options if option in declared]


def check_fields(engine: EngineName, request: GenerationRequest) -> None:
    with_tools = isinstance(request.input, Chat) and bool(request.input.tools)
    asked: dict[Field, bool] = {
        "tools": with_tools,
        "response_format": request.schema is not None,
        "logprobs together with tools": with_tools and request.logprobs is not None,
        "beam search": request.beams is not None,
    }
    for field in ENGINES[engine].refused_fields:
        if asked[field]:
            able = next(name for name, row in ENGINES.items() if field not in row.refused_fields)
            raise RequestError(
                f"The engine {engine} does not take {field}. Leave that out, or serve the model on "
                f"{able}.",
                param="use_beam_search" if field == "beam search" else field.split()[0],
            )
