"""One base model, many fine-tunes, one container.

What this module exports is okazu's public Python surface. Every submodule is private.
"""

import importlib
import os
from typing import TYPE_CHECKING

from okazu.errors import OkazuError

if TYPE_CHECKING:
    from okazu.service.bento import Service
    from okazu.service.llm import LLM, Answer

__all__ = ["LLM", "Answer", "OkazuError", "Service"]

# Both libraries read these once, early, and every child process inherits them.
os.environ["BENTOML_DO_NOT_TRACK"] = "True"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def __getattr__(name: str) -> object:
    # Importing BentoML takes a second, which `okazu query` and `okazu --help` need not pay.
    if module := {"Service": "bento", "LLM": "llm", "Answer": "llm"}.get(name):
        return getattr(importlib.import_module(f"okazu.service.{module}"), name)
    if name == "ray_application":  # Serve configs name it. It is not in __all__: it needs Ray.
        return importlib.import_module("okazu.cluster.application").ray_application
    raise AttributeError(f"module 'okazu' has no attribute {name!r}")
