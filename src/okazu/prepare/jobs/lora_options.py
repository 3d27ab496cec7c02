"""What each option of PEFT's LoraConfig means for serving. One that is not listed is refused."""

import re
from dataclasses import dataclass, fields
from typing import Any

from peft import LoraConfig, get_peft_model

from . import Refusal

# They decide which modules have weights, and at what scale. The plain form takes them all in.
FOLLOWED = {
    "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_modules",
    "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out",
    "target_parameters",
}  # fmt: skip
# They matter in training only, or their effect is a tensor that is checked by itself.
HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "revision", "peft_type", "peft_version", "task_type",
    "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config",
    "eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config", "bias",
    "ensure_weight_tying", "init_lora_weights", "modules_to_save", "merge_weights", "unsloth_fixed",
}  # fmt: skip
BEYOND_PLAIN = {
    "use_dora", "lora_bias", "trainable_token_indices", "alora_invocation_tokens", "use_bdlora",
    "velora_config", "monteclora_config",
}  # fmt: skip
MERGE_ONLY = {"layer_replication", "kasa_config"}
# They need what a saved adapter does not come with: Megatron, its experts, or its GPTQ base.
REFUSED = {"megatron_config", "arrow_config", "use_qalora"}

_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal")
_VARIANT_STARTS = ("mica", "nora")
# PEFT changes the base's weights again each time that it loads one of these.
_REPEATED_STARTS = ("pissa", "olora", "loftq")


@dataclass
class Reach:
    """Why an adapter needs PEFT itself, and why it needs a base of its own."""

    beyond_plain: str | None = None
    merge_only: str | None = None
    end_token: int | None = None


def read_options(config: dict[str, Any]) -> Reach:
    if str(config.get("peft_type")).upper() != "LORA":
        raise Refusal(
            f"its peft_type is {config.get('peft_type')}, not LORA. Merge it into its base with "
            "PEFT's merge_and_unload, and declare the result in models/."
        )
    if config.get("task_type") not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise Refusal(f"it was trained for {config['task_type']}, and does not generate text.")
    reach, start = Reach(), _start(config)
    if start.startswith(_REPEATED_STARTS):
        reach.merge_only = f"its init_lora_weights, {start}, changes the base's weights"
    elif start in _VARIANT_STARTS:
        reach.beyond_plain = f"its init_lora_weights is {start}"
    elif start not in _PLAIN_STARTS:
        raise Refusal(
            f"its init_lora_weights, {start}, changed the base in a way that its files do not "
            "record. Save it again with PEFT's path_initial_model_for_weight_conversion."
        )
    for option in (key for key, value in config.items() if value):
        if option in BEYOND_PLAIN:
            reach.beyond_plain = f"it sets {option}"
        elif option in MERGE_ONLY:
            reach.merge_only = f"it sets {option}"
        elif option not in FOLLOWED | HARMLESS:
            raise Refusal(
                f"it sets {option}, which okazu cannot follow. Merge it into its base where it was "
                "trained, and declare the result in models/."
            )
    return reach


def changes_base(config: dict[str, Any]) -> bool:
    """Whether PEFT alters the base as it loads the adapter, beyond the tensors in its file."""
    return _start(config).startswith(_REPEATED_STARTS) or any(map(config.get, MERGE_ONLY))


def _start(config: dict[str, Any]) -> str:
    return str(config.get("init_lora_weights", True)).lower()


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
