"""Quantize with bitsandbytes, which needs no calibration."""

from typing import Any

from transformers import BitsAndBytesConfig

from .loading import load_model


def bnb_config(weight_type: str, compute_type: str) -> Any:
    if weight_type == "bnb-int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_type
    )


def quantize(source: str, target: str, trusted: bool, weight_type: str, dtype: str) -> None:
    config = bnb_config(weight_type, dtype)
    # No forward pass may come first: on a CPU it repacks NF4, which then reloads as noise.
    load_model(source, trusted, quantization_config=config).save_pretrained(target)
