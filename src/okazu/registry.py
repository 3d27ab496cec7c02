"""The engines, quantizers and deployment targets. To add one, write its module and add a row here.

A row names its module as text, so that settings, declarations and `--help` can list the choices
without importing them. The dialects' table is `DIALECTS` in `api/app.py`.
"""

import importlib
from collections.abc import Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar, cast

_Item = TypeVar("_Item")

# In order of preference. Each module defines ENGINE.
ENGINE_MODULES = {
    "vllm": "okazu.engines.vllm",
    "llamacpp": "okazu.engines.llamacpp",
    "transformers": "okazu.engines.transformers",
}


class Quantizer(NamedTuple):
    module: str
    """It defines `quantize`."""
    types: tuple[str, ...]
    writes_gguf: bool = False
    calibrated: bool = False


# The types that llama-quantize writes without an importance matrix.
_LLAMA_TYPES = (
    "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s",
    "q4_1", "q4_0", "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "iq3_m", "iq3_s", "q2_k",
)  # fmt: skip
QUANTIZERS = (
    Quantizer("okazu.prepare.quantizers.gguf", _LLAMA_TYPES, writes_gguf=True),
    Quantizer("okazu.prepare.quantizers.gptq", ("gptq-4bit", "gptq-8bit", "w8a8"), calibrated=True),
    Quantizer("okazu.prepare.quantizers.bnb", ("bnb-nf4", "bnb-int8")),
)
QUANTIZER_OF = {name: row.module for row in QUANTIZERS for name in row.types}
GGUF_TYPES = tuple(name for row in QUANTIZERS if row.writes_gguf for name in row.types)
CALIBRATED_TYPES = tuple(name for row in QUANTIZERS if row.calibrated for name in row.types)

# Each module defines TARGET.
TARGET_MODULES = {
    "compose": "okazu.bundle.targets.compose",
    "kubernetes": "okazu.bundle.targets.kubernetes",
    "skypilot": "okazu.bundle.targets.skypilot",
    "bentocloud": "okazu.bundle.targets.bentocloud",
    "ray": "okazu.cluster.target",
}


class Loaded(Mapping[str, _Item], Generic[_Item]):
    """What each module of a table defines under this name, imported on first use."""

    def __init__(self, modules: Mapping[str, str], attribute: str) -> None:
        self._modules, self._attribute = modules, attribute

    def __getitem__(self, name: str) -> _Item:
        return cast(_Item, getattr(importlib.import_module(self._modules[name]), self._attribute))

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)
