"""Rewrite a PEFT adapter in the one plain form that every engine reads as PEFT does.

Engines fail quietly on the rest: vLLM serves the base when a key has a prefix that it does not
know, and llama.cpp's converter ignores rsLoRA and per-module scales. So keys are made canonical,
each module's scale is folded into its weights, and whatever else changes the answer is refused.
"""

import json
import pickle
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from . import Refusal
from .checkpoints import chat_template, damaged, read_json

_MERGE = "Merge it into its base with PEFT's merge_and_unload, and declare the result in models/."
_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.[^.]+)?\.weight")
_WRAPPER = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIX = re.compile(r"^(module\.|base_model\.model\.)+")

# Options that decide which modules have weights, and at what scale.
_FOLLOWED = {
    "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_modules",
    "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out",
}  # fmt: skip
# Options that matter in training only, or whose effect is a tensor that is checked by itself.
_HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "revision", "peft_type", "peft_version", "task_type",
    "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config",
    "eva_config", "corda_config", "loftq_config", "lora_ga_config", "ensure_weight_tying",
    "init_lora_weights", "bias", "modules_to_save", "merge_weights", "unsloth_fixed",
}  # fmt: skip
# The other initialisations change the base's own weights when PEFT loads the adapter.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")


def normalise(source: str, target: str, base: str, base_name: str, trusted: bool) -> dict[str, Any]:
    folder = Path(source)
    config = read_json(folder / "adapter_config.json")
    _check_options(config)
    trained_on = config.get("base_model_name_or_path") or None
    fix = "Set base to the model it was trained on" + (f" ({trained_on})." if trained_on else ".")
    pairs = _pairs(_tensors(folder))
    with torch.device("meta"):
        base_config = AutoConfig.from_pretrained(base, trust_remote_code=trusted)
        model = AutoModelForCausalLM.from_config(base_config, trust_remote_code=trusted)
    _check_shapes(pairs, model, base_name, fix)
    scales = _scales(config, model)
    if odd := sorted(pairs.keys() ^ scales.keys()):
        has = "weights that its config does not target" if odd[0] in pairs else "no weights"
        raise Refusal(f"it has {has} for {odd[0]} of {base_name}. {fix}")
    if any(pair["A"].shape[0] != scales[module][0] for module, pair in pairs.items()):
        raise Refusal(
            "the rank in adapter_config.json is not that of its weights. Restore the file."
        )
    rank = max(rank for rank, _ in scales.values())
    tensors = {}
    for module, pair in pairs.items():
        padding = rank - scales[module][0]
        down = torch.nn.functional.pad(pair["A"].float(), (0, 0, 0, padding))
        up = torch.nn.functional.pad(pair["B"].float() * scales[module][1], (0, padding))
        if not (down.isfinite().all() and up.isfinite().all()):
            raise Refusal(f"its weights for {module} hold NaN or infinity. Train it again.")
        tensors[f"base_model.model.{module}.lora_A.weight"] = down.contiguous()
        tensors[f"base_model.model.{module}.lora_B.weight"] = up.contiguous()
    save_file(tensors, Path(target, "adapter_model.safetensors"), {"format": "pt"})
    plain = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": trained_on,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted(pairs),
        "fan_in_fan_out": bool(config.get("fan_in_fan_out")),
    }
    Path(target, "adapter_config.json").write_text(json.dumps(plain, indent=2))
    template = chat_template(folder)
    return {"format": "peft", "rank": rank, "trained_on": trained_on, "chat_template": template}


def _check_options(config: dict[str, Any]) -> None:
    if str(config.get("peft_type")).upper() != "LORA":
        raise Refusal(f"its peft_type is {config.get('peft_type')}, not LORA. {_MERGE}")
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise Refusal(f"it was trained for {config['task_type']}, and does not generate text.")
    start = config.get("init_lora_weights", True)
    if str(start).lower() not in _PLAIN_STARTS:
        raise Refusal(f"init_lora_weights is {start}, which changes the base's weights. {_MERGE}")
    for option, value in config.items():
        if value and option not in _FOLLOWED | _HARMLESS:
            raise Refusal(f"it sets {option}, which no engine follows. {_MERGE}")


def _tensors(folder: Path) -> dict[str, Any]:
    file = next(folder.glob("adapter_model.*"))
    try:
        if file.suffix == ".safetensors":
            return dict(load_file(file))
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise damaged(file, error) from None


def _pairs(tensors: dict[str, Any]) -> dict[str, dict[str, Any]]:
    pairs: dict[str, dict[str, Any]] = {}
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(_PREFIX.sub("", _WRAPPER.sub("", key)))
        if not match or match["module"].endswith("lm_head"):
            raise Refusal(f"it changes {key}, which is no LoRA of a layer's projection. {_MERGE}")
        if match["side"] in pairs.setdefault(match["module"], {}):
            raise Refusal("its file holds more than one adapter. Save each to a folder of its own.")
        pairs[match["module"]][match["side"]] = tensor
    if not pairs or any(len(pair) != 2 for pair in pairs.values()):
        raise Refusal("its file lacks some or all of the LoRA weights. Save the adapter again.")
    return pairs


def _check_shapes(pairs: dict[str, dict[str, Any]], model: Any, name: str, fix: str) -> None:
    modules, hidden = dict(model.named_modules()), model.config.get_text_config().hidden_size
    for module in sorted(pairs.keys() & modules.keys(), key=lambda module: "q_proj" not in module):
        weight = modules[module].weight
        # GPT-2's Conv1D keeps its weights transposed.
        outputs, inputs = (
            weight if isinstance(modules[module], torch.nn.Linear) else weight.T
        ).shape
        trained = pairs[module]["B"].shape[0], pairs[module]["A"].shape[-1]
        if inputs == hidden != trained[1]:
            raise Refusal(
                f"trained on a model of hidden size {trained[1]}, but {name} has {hidden}. {fix}"
            )
        if trained != (outputs, inputs):
            raise Refusal(f"its {module} is {trained}, but {name}'s is {outputs, inputs}. {fix}")
    if unknown := sorted(pairs.keys() - modules.keys()):
        raise Refusal(f"it has weights for {unknown[0]}, which {name} does not have. {fix}")


def _scales(config: dict[str, Any], model: Any) -> dict[str, tuple[int, float]]:
    """The rank and scale of each targeted module, as PEFT itself works them out."""
    known = _FOLLOWED & {field.name for field in fields(LoraConfig)}
    options = {key: config[key] for key in known if config.get(key) is not None}
    inject_adapter_in_model(LoraConfig(**options), model, low_cpu_mem_usage=True)
    return {
        name: (module.r["default"], module.scaling["default"])
        for name, module in model.named_modules()
        if isinstance(module, LoraLayer)
    }
