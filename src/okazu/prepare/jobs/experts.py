"""A LoRA on the experts of a mixture, in the layouts that the engines read.

PEFT keeps two fused tensors for each layer. Here each layer has a pair for `gate_proj`, `up_proj`
and `down_proj`: A is [experts, rank, inputs], and B is [experts, outputs, rank].
"""

from typing import Any

import torch

Pair = tuple[Any, Any]
FILE = "experts.safetensors"
PARTS = ("gate_proj", "up_proj", "down_proj")
# By model type, the layout that vLLM reads. llama.cpp has three tensors a layer for each of these.
LAYOUTS = {
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "qwen3_next", "glm4_moe", "deepseek_v3"), "each"),
    **dict.fromkeys(("qwen3_5_moe_text", "qwen3_vl_moe_text", "gpt_oss"), "fused"),
}


def _halves(model_type: str, size: int) -> tuple[slice, slice]:
    """The outputs of `gate_up_proj` that are the gate's, and the others."""
    if model_type == "gpt_oss":
        return slice(0, None, 2), slice(1, None, 2)
    return slice(size // 2), slice(size // 2, None)


def unfused(parameter: str, down: Any, up: Any, count: int, model_type: str) -> dict[str, Pair]:
    a, b = down.unflatten(0, (count, -1)), up.unflatten(1, (-1, count)).permute(2, 0, 1)
    if parameter == "down_proj":
        return {parameter: (a, b)}
    pairs = {}
    for name, rows in zip(PARTS, _halves(model_type, b.shape[1]), strict=False):
        # In an adapter that had a pair for each half, the other half's ranks are zeros here.
        used = b[:, rows].abs().sum((0, 1)) > 0
        used[0] |= not used.any()
        pairs[name] = a[:, used], b[:, rows][..., used]
    return pairs


def for_vllm(module: str, pairs: dict[str, Pair], model_type: str) -> dict[str, Pair]:
    """By module name. vLLM needs all three parts, so one that was not trained is zeros."""
    a, b = next(iter(pairs.values()))
    inner, hidden = b.shape[1], a.shape[2]
    if next(iter(pairs)) == "down_proj":
        inner, hidden = hidden, inner
    sizes = zip(PARTS, ((hidden, inner), (hidden, inner), (inner, hidden)), strict=True)
    zeros = {n: (a.new_zeros(len(a), 1, i), a.new_zeros(len(a), o, 1)) for n, (i, o) in sizes}
    pairs = zeros | pairs
    if LAYOUTS[model_type] == "each":
        return {
            f"{module}.{index}.{name}": pair
            for name, stacks in pairs.items()
            for index, pair in enumerate(zip(*stacks, strict=True))
        }
    (gate_a, gate_b), (up_a, up_b) = pairs["gate_proj"], pairs["up_proj"]
    is_shared = gate_a.shape == up_a.shape and gate_a.equal(up_a)
    both_a = gate_a if is_shared else torch.cat([gate_a, up_a], 1)
    both_b = a.new_zeros(len(a), 2 * inner, both_a.shape[1])
    gate_rows, up_rows = _halves(model_type, 2 * inner)
    both_b[:, gate_rows, : gate_a.shape[1]], both_b[:, up_rows, -up_a.shape[1] :] = gate_b, up_b
    return {f"{module}.base_layer": (both_a, both_b), module: pairs["down_proj"]}


def flattened(a: Any, b: Any) -> Pair:
    """A stack of experts as PEFT saves it."""
    return (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1, 2)) if a.dim() == 3 else (a, b)
