"""Other trainers' adapters, as PEFT would have saved them for this very model."""

import re
from typing import Any

from peft.utils.other import get_pattern_key

from . import Refusal
from .lora_tensors import PREFIX, module_of
from .text_model import TextModel, tail

Config = dict[str, Any]
Tensors = dict[str, Any]
_MLX_PARTS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_ONE_EXPERT = re.compile(r"(?<=\.experts)\.\d+")
_SELECTORS = ("exclude_modules", "layers_to_transform", "layers_pattern")


def from_mlx(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """MLX multiplies by `scale` itself, and stores both matrices transposed, but for experts."""
    kind, options = config.get("fine_tune_type", "lora"), config.get("lora_parameters") or {}
    if kind == "full":
        raise Refusal(
            "MLX trained all of its weights, so it is no LoRA. Run `mlx_lm.fuse --dequantize`, and "
            "add the result as a model."
        )
    if not {"rank", "scale"} <= options.keys():
        raise Refusal("its adapter_config.json has no rank and scale in lora_parameters. Add them.")
    converted = {}
    for key, tensor in tensors.items():
        module, _, part = key.rpartition(".")
        if part not in _MLX_PARTS or module.endswith("embed_tokens"):
            raise Refusal(
                f"okazu cannot follow its {key.removeprefix(PREFIX)}. Run `mlx_lm.fuse "
                "--dequantize`, and add the result as a model."
            )
        if tensor.dim() == 3:
            for index, each in enumerate(tensor):
                expert = module.replace(".switch_mlp.", f".experts.{index}.")
                converted[f"{expert}.{_MLX_PARTS[part]}"] = each
        else:
            converted[f"{module}.{_MLX_PARTS[part]}"] = tensor.t()
    targets = sorted(set(map(tail, _targets(converted))))
    values = {"peft_type": "LORA", "r": options["rank"], "use_dora": kind == "dora"}
    values |= {"lora_alpha": options["scale"] * options["rank"], "target_modules": targets}
    return values | {"base_model_name_or_path": config.get("model")}, converted


def under_own_names(config: Config, tensors: Tensors, text: TextModel) -> tuple[Config, Tensors]:
    """Match each tensor by its module, and leave out those of the parts that never run."""
    # Tinker has a name of its own for the output layer.
    given = {k: k.removeprefix(PREFIX).replace("unembed_tokens", "lm_head") for k in tensors}
    keys = {key: PREFIX + text.own_name(name) for key, name in given.items() if text.has(name)}
    if not keys:
        raise Refusal("it has no weights for the text model, and its base reads no images.")
    if list(keys.values()) == list(tensors) and not text.has_other_parts:
        return config, tensors
    if len(set(keys.values())) < len(keys):
        raise Refusal("its file holds more than one adapter. Save each to a folder of its own.")
    renamed = {new: tensors[old] for old, new in keys.items()}
    # Its patterns were written for the old names, so name each module outright.
    values = {key: value for key, value in config.items() if key not in _SELECTORS}
    values["target_modules"] = _targets(renamed)
    for option in ("target_parameters", "modules_to_save"):
        values[option] = [tail(name) for name in config.get(option) or () if text.has(f"{name}.")]
    for option in ("rank_pattern", "alpha_pattern"):
        old = config.get(option) or {}
        values[option] = {key: value for key, value in old.items() if "gate_up_proj" in key}
        for key, new in keys.items():
            if (pattern := get_pattern_key(old.keys(), module_of(key))) in old:
                values[option][re.escape(module_of(new))] = old[pattern]
    return {key: value or None if value == [] else value for key, value in values.items()}, renamed


def _targets(tensors: Tensors) -> list[str]:
    """PEFT itself takes a target on single experts for one on their fused tensor."""
    modules = {_ONE_EXPERT.sub("", module_of(key)) for key in tensors if ".lora_" in key}
    return sorted(name for name in modules if not name.endswith(".experts"))
