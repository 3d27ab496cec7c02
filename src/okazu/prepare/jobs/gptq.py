"""Quantize with LLM Compressor's GPTQ, into the compressed-tensors format that vLLM prefers."""

import math
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier

from . import Refusal
from .loading import load_model, load_tokenizer

_ROW, _MOST_ROWS, _SAMPLED_TOGETHER = 256, 1024, 64
_GROUP_SIZES = (128, 64, 32)


def quantize(
    source: str,
    target: str,
    trusted: bool,
    weight_type: str,
    calibration: list[Any] | None,
    enough: int,
) -> dict[str, int | None]:
    """`calibration` holds texts and chats. Without it, the model writes `enough` tokens itself."""
    torch.manual_seed(0)
    tokenizer = load_tokenizer(source, trusted)
    # LLM Compressor moves one layer at a time to the GPU.
    model = load_model(source, trusted, device_map="cpu")
    linear = {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    # Neither the head nor a vision tower.
    decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    layers = [module for module in linear.values() if module in decoder]
    if not layers or model.config.is_encoder_decoder:
        raise Refusal(f"{weight_type} cannot quantize a {model.config.model_type}. Use bnb-int8.")
    # Eight-bit activations go with one scale for each row of weights.
    size = None if weight_type == "w8a8" else _group_size({each.in_features for each in layers})
    length = min(_ROW, getattr(model.config, "max_position_embeddings", _ROW))
    if calibration:
        rows = _rows(calibration, tokenizer, length)
    else:
        rows = _sampled(source, trusted, tokenizer, math.ceil(enough / length), length)
    whole = {"type": "int", "symmetric": True, "num_bits": 4 if weight_type == "gptq-4bit" else 8}
    scheme = {
        "targets": ["Linear"],
        "weights": whole | {"strategy": "group" if size else "channel", "group_size": size},
    }
    if weight_type == "w8a8":
        scheme["input_activations"] = whole | {"strategy": "token", "dynamic": True}
    ignored = [name for name, module in linear.items() if module not in decoder]
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_list([{"input_ids": r, "attention_mask": [1] * len(r)} for r in rows]),
        recipe=GPTQModifier(config_groups={"linear": scheme}, ignore=ignored),
        num_calibration_samples=len(rows),
        max_seq_length=length,
    )
    model.save_pretrained(target, save_compressed=True)
    Path(target, "recipe.yaml").unlink(missing_ok=True)
    return {"group_size": size, "calibration_tokens": sum(map(len, rows))}


def _group_size(widths: set[int]) -> int | None:
    return next((size for size in _GROUP_SIZES if all(w % size == 0 for w in widths)), None)


def _rows(calibration: list[Any], tokenizer: Any, length: int) -> list[list[int]]:
    tokens: list[int] = []
    for item in calibration:
        if isinstance(item, str):
            tokens += tokenizer.encode(item)
        elif tokenizer.chat_template:
            tokens += tokenizer.apply_chat_template(item, return_dict=False)
        else:
            tokens += tokenizer.encode("\n".join(message["content"] for message in item))
        if len(tokens) >= length * _MOST_ROWS:
            break
    return [tokens[start : start + length] for start in range(0, len(tokens), length)][:_MOST_ROWS]


def _sampled(source: str, trusted: bool, tokenizer: Any, count: int, length: int) -> list[Any]:
    """Text that the model writes from nothing, and so like what it was trained on."""
    model, rows = load_model(source, trusted), []
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    for done in range(0, count, _SAMPLED_TOGETHER):
        starts = torch.full((min(_SAMPLED_TOGETHER, count - done), 1), start, device=model.device)
        rows += model.generate(
            starts,
            attention_mask=torch.ones_like(starts),
            do_sample=True,
            temperature=1.0,
            top_k=50,
            top_p=1.0,
            min_length=length,
            max_length=length,
        ).tolist()
    return rows
