"""An adapter whose start took a part out of its base, as a plain LoRA of twice the rank.

PiSSA and OLoRA begin with a pair of matrices from each weight, and train on what is left of that
weight. The second half of the new pair takes that first pair out again.
"""

import math
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model

from .loading import load_model, show_progress
from .lora_config import start_of
from .lora_tensors import base_name_of


@torch.no_grad()  # type: ignore[untyped-decorator]
def without_start(
    config: dict[str, Any],
    tensors: dict[str, Any],
    layers: dict[str, Any],
    base: str,
    trusted: bool,
) -> tuple[dict[str, Any], dict[str, Any]]:
    model, tensors = load_model(base, trusted, device_map="cpu"), dict(tensors)
    for done, (key, layer) in enumerate(layers.items()):
        show_progress(done, len(layers))
        weight, rank = model.get_submodule(base_name_of(key)).weight, layer.r["default"]
        down, up = _start(weight, rank, layer.scaling["default"], start_of(config))
        a, b = (f"{key}.lora_{side}.weight" for side in "AB")
        tensors[a] = torch.cat([tensors[a].float(), down])
        tensors[b] = torch.cat([tensors[b].float(), -up], 1)
    factor = math.sqrt(2) if config.get("use_rslora") else 2
    values = {"init_lora_weights": True, "r": 2 * config.get("r", 8)}
    values["lora_alpha"] = factor * config.get("lora_alpha", 8)
    for option, times in (("rank_pattern", 2), ("alpha_pattern", factor)):
        values[option] = {name: times * v for name, v in (config.get(option) or {}).items()}
    return config | values, tensors


def _start(weight: Any, rank: int, scale: float, kind: str) -> tuple[Any, Any]:
    """By PEFT itself, on a copy. Their product is the same whatever signs a machine finds."""
    holder = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    holder[0].weight.data = weight.to(torch.float32, copy=True)
    holder[0].out_features, holder[0].in_features = weight.shape
    options = {"r": rank, "lora_alpha": scale * rank, "init_lora_weights": kind}
    inject_adapter_in_model(LoraConfig(target_modules=["0"], **options), holder)
    return holder[0].lora_A["default"].weight, holder[0].lora_B["default"].weight
