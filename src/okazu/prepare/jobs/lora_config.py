"""What each option of PEFT's LoraConfig means for serving. One that is not listed is refused.

It needs no torch, so that a config is judged before any job starts.
"""

from dataclasses import dataclass
from typing import Any

from . import Refusal

# They decide which modules have weights, and at what scale. The plain form takes them all in.
FOLLOWED = {
    "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_modules",
    "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out",
    "target_parameters", "trainable_token_indices",
}  # fmt: skip
# They matter in training only, or their effect is a tensor that is checked by itself.
HARMLESS = {
    "auto_mapping", "base_model_name_or_path", "revision", "peft_type", "peft_version", "task_type",
    "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config",
    "eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config", "bias",
    "ensure_weight_tying", "init_lora_weights", "modules_to_save", "merge_weights", "unsloth_fixed",
}  # fmt: skip
BEYOND_PLAIN = {
    "use_dora", "lora_bias", "alora_invocation_tokens", "use_bdlora",
    "velora_config", "monteclora_config",
}  # fmt: skip
MERGE_ONLY = {"layer_replication", "kasa_config"}
# They need what a saved adapter does not come with: Megatron, its experts, or its GPTQ base.
REFUSED = {"megatron_config", "arrow_config", "use_qalora"}

_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal")
_VARIANT_STARTS = ("mica", "nora")
# PEFT changes the base's weights again each time that it loads one of these.
_REPEATED_STARTS = ("pissa", "olora", "loftq")
EXACT_STARTS = ("pissa", "olora")
"""Those that depend on the base alone. `pissa_niter_N` draws random numbers."""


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
    if config.get("task_type") not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS"):
        raise Refusal(
            f"it was trained for {config['task_type']}, but okazu serves adapters that generate or "
            "classify a text. Train it for CAUSAL_LM or SEQ_CLS."
        )
    if config.get("lora_alpha") == 0:
        raise Refusal(
            "its lora_alpha is 0, as verl's merger leaves it, so it would change nothing. Set the "
            "value of the training in adapter_config.json."
        )
    reach, start = Reach(), start_of(config)
    if start.startswith(_REPEATED_STARTS):
        reach.merge_only = None if start in EXACT_STARTS else changed_base(config)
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


def changed_base(config: dict[str, Any]) -> str:
    return (
        f"its init_lora_weights, {start_of(config)}, changed the base in a way that stays its own"
    )


def changes_base(config: dict[str, Any]) -> bool:
    """Whether PEFT alters the base as it loads the adapter, beyond the tensors in its file."""
    return start_of(config).startswith(_REPEATED_STARTS) or any(map(config.get, MERGE_ONLY))


def start_of(config: dict[str, Any]) -> str:
    return str(config.get("init_lora_weights", True)).lower()


def is_mlx(config: dict[str, Any]) -> bool:
    return "peft_type" not in config and ("lora_parameters" in config or "fine_tune_type" in config)
