"""Load a stored model, its tokenizer and its adapters with transformers and PEFT."""

from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    CompressedTensorsConfig,
)


def _place(weights: str, trusted: bool) -> dict[str, Any]:
    path = Path(weights)
    where = {"pretrained_model_name_or_path": weights, "trust_remote_code": trusted}
    if path.is_file():
        where |= {"pretrained_model_name_or_path": str(path.parent), "gguf_file": path.name}
    return where


def _class_of(config: Any) -> Any:
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    kind = type(config)
    if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def load_tokenizer(weights: str, trusted: bool) -> Any:
    return AutoTokenizer.from_pretrained(**_place(weights, trusted))


def load_model(weights: str, trusted: bool, dtype: str = "auto", **options: Any) -> Any:
    """With `num_labels`, it has a new head in place of its output layer."""
    place = _place(weights, trusted)
    options.setdefault("device_map", "auto" if torch.cuda.is_available() else "cpu")
    config = AutoConfig.from_pretrained(**place)
    packing = getattr(config, "quantization_config", None) or {}
    if packing.get("quant_method") == "compressed-tensors":
        # Otherwise a hook unpacks it on first use, and PEFT calls the model without its hooks.
        options["quantization_config"] = CompressedTensorsConfig(dequantize=True)
    kind = AutoModelForSequenceClassification if "num_labels" in options else _class_of(config)
    return kind.from_pretrained(**place, dtype=dtype, **options)


def skeleton(folder: str, trusted: bool, vocab_size: int | None = None) -> Any:
    """The model's modules, with shapes and no weights."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    if vocab_size:
        config.get_text_config().vocab_size = vocab_size
    with torch.device("meta"):
        return _class_of(config).from_config(config, trust_remote_code=trusted)


def show_progress(done: int, total: int, detail: str = "") -> None:
    print(f"\n[{done}/{total}]" + f" okazu: {detail}" * bool(detail), flush=True)


def show_note(line: str) -> None:
    print(f"\n[okazu] {line}", flush=True)
