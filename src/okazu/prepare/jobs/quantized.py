"""What a checkpoint that is quantized already says of itself."""

from typing import Any


def quantization_config(config: dict[str, Any], gptq: dict[str, Any], awq: dict[str, Any]) -> Any:
    """auto-gptq and early AutoAWQ keep it in a file that transformers never reads."""
    if found := config.get("quantization_config"):
        return found
    if gptq:
        if gptq.get("is_marlin_format"):
            gptq["checkpoint_format"] = "marlin"
        kept = ("bits", "group_size", "desc_act", "sym", "checkpoint_format", "lm_head", "dynamic")
        usual = {"quant_method": "gptq", "group_size": -1, "desc_act": False, "sym": True}
        return usual | {key: gptq[key] for key in kept if key in gptq}
    if "w_bit" in awq:
        found = {"quant_method": "awq", "bits": awq["w_bit"], "group_size": awq["q_group_size"]}
        version = awq.get("version", "gemm").lower()
        return found | {"zero_point": awq.get("zero_point", True), "version": version}
    return None


def quantized_type(config: dict[str, Any]) -> str:
    method = config.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes":
        four = config.get("load_in_4bit")
        return f"bnb-{config.get('bnb_4bit_quant_type', 'fp4')}" if four else "bnb-int8"
    if method in ("gptq", "awq"):
        asymmetric = method == "gptq" and not config.get("sym", True)
        reordered = bool(config.get("desc_act")) and config.get("group_size") != -1
        marks = "-asym" * asymmetric + "-actorder" * reordered
        return f"{method}-{config.get('bits', 4)}bit{marks}"
    if method == "compressed-tensors" and len(config.get("config_groups") or ()) == 1:
        (scheme,) = config["config_groups"].values()
        weights, inputs = scheme.get("weights") or {}, scheme.get("input_activations") or {}
        if weights.get("type") == inputs.get("type", "int") == "int":
            return f"w{weights['num_bits']}a{inputs.get('num_bits', 16)}"
    return str(method)
