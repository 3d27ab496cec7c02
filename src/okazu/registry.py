"""The engines, quantizers and deployment targets. To add one, write its module and add a row here.

A row names its module as text, so that settings, declarations and `--help` can list the choices
without importing them. The dialects' table is `DIALECTS` in `api/app.py`.
"""

import importlib
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar, cast

_Item = TypeVar("_Item")

# In order of preference. Each module defines ENGINE.
ENGINE_MODULES = {
    "vllm": "okazu.engines.vllm",
    "llamacpp": "okazu.engines.llamacpp",
    "transformers": "okazu.engines.transformers",
}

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
