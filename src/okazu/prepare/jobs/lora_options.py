"""An adapter's config, in PEFT's hands."""

import re
from dataclasses import fields
from typing import Any

from peft import LoraConfig, get_peft_model

from . import Refusal


def known_options(config: dict[str, Any]) -> dict[str, Any]:
    known = {field.name for field in fields(LoraConfig)} - {"runtime_config"}
    return {key: value for key, value in config.items() if key in known and value is not None}


def layout_config(config: dict[str, Any]) -> Any:
    """A config that gives the same modules and scales, on a model that has no weights."""
    unset = {"init_lora_weights": True, "bias": "none", "loftq_config": {}, "eva_config": None}
    try:
        return LoraConfig(**known_options(config) | unset)
    except (TypeError, ValueError) as error:
        raise Refusal(f"PEFT refuses its adapter_config.json ({error}). Restore it.") from None


def with_adapter(model: Any, config: dict[str, Any], otherwise: str) -> Any:
    try:
        return get_peft_model(model, layout_config(config), low_cpu_mem_usage=True)
    except ValueError as error:
        if "are fused into" in str(error):
            raise Refusal(f"PEFT cannot load it ({error}). Train it on both.") from None
        if not re.search("not found in the base model|No modules were targeted", str(error)):
            raise
        raise Refusal(otherwise) from None
