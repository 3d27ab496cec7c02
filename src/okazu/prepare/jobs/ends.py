"""What an adapter makes of a model's two ends: its embeddings and its output layer.

PEFT has four ways to change them, and rules of its own where they are tied. So PEFT itself loads
the adapter on a model that has only those two, and each is then read as a LoRA and as own rows.
"""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

from .experts import Pair
from .loading import skeleton
from .lora_options import layout_config
from .lora_tensors import PREFIX, module_of, stored_tensor
from .text_model import checkpoint_prefix, tail

Tensors = dict[str, Any]
HEAD = f"{PREFIX}score.weight"
_HEADS = ("score", "classifier")
# llama.cpp's graphs for these read the embeddings once, and leave the logits as they are.
MODEL_TYPES = (
    "gemma3_text", "gpt_oss", "llama", "ministral3", "mistral", "phi3", "qwen2", "qwen2_moe",
    "qwen3", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_vl_text", "smollm3",
)  # fmt: skip


@dataclass
class End:
    name: str
    base: Any
    """The base's own weights, or None for a GGUF file's."""
    by_token: Any
    by_width: Any
    """Its LoRA adds `by_token.T @ by_width`."""
    ids: Any
    rows: Any
    """For these tokens, the whole of their weights."""

    def as_lora(self) -> Pair:
        """`by_token` and `by_width` for all of it, with one more rank for each row."""
        size, count = len(self.base), len(self.ids)
        by_token = torch.nn.functional.pad(self.by_token, (0, size - self.by_token.shape[1]))
        by_token[:, self.ids] = 0
        chosen = torch.zeros(count, size)
        chosen[range(count), self.ids] = 1
        changes = self.rows - self.base[self.ids].float()
        return torch.cat([by_token, chosen]), torch.cat([self.by_width, changes])


def end_names(model: Any) -> list[str]:
    names = {module: name for name, module in model.named_modules()}
    return [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]


def without_head(config: dict[str, Any], tensors: Tensors) -> tuple[dict[str, Any], Tensors, Any]:
    """A classifier, as the adapter of a model that generates, and its head's weights."""
    if config.get("task_type") != "SEQ_CLS":
        return config, tensors, None
    saved = [each for each in config.get("modules_to_save") or () if each not in _HEADS]
    rest = {key: tensor for key, tensor in tensors.items() if key != HEAD}
    values = {"task_type": "CAUSAL_LM", "modules_to_save": saved or None}
    return config | values, rest, tensors.get(HEAD)


def with_head(config: dict[str, Any]) -> dict[str, Any]:
    saved = [*(config.get("modules_to_save") or ()), "score"]
    return config | {"task_type": "SEQ_CLS", "modules_to_save": saved}


def vocabulary_size(config: dict[str, Any], tensors: Tensors, ends: list[str], usual: int) -> int:
    """That of the model which it was trained on, as far as its files show."""
    for key, tensor in tensors.items():
        if module_of(key) in ends and key.endswith("lora_embedding_A"):
            return int(tensor.shape[1])
        if module_of(key) in ends and key.endswith(".weight") and ".lora_A." not in key:
            return len(tensor)
    trained = config.get("trainable_token_indices") or []
    lists = trained.values() if isinstance(trained, dict) else [trained]
    return max([usual, *(int(id) + 1 for ids in lists for id in ids)])


def read_ends(
    config: dict[str, Any], tensors: Tensors, head: Any, base: str, trusted: bool, size: int
) -> tuple[End, End]:
    model = skeleton(base, trusted, size)
    names, layers = end_names(model), [model.get_input_embeddings(), model.get_output_embeddings()]
    is_tied = layers[0].weight is layers[1].weight
    own = {key: tensor for key, tensor in tensors.items() if module_of(key) in names}
    # What is still no number afterwards is the base's.
    layers[0].weight = _unknown(layers[0].weight)
    layers[1].weight = layers[0].weight if is_tied else _unknown(layers[1].weight)
    with warnings.catch_warnings(action="ignore"):
        set_peft_model_state_dict(get_peft_model(model, layout_config(config)), own)
    stored = [_stored(Path(base), name) for name in names]
    stored[1] = stored[0] if is_tied else stored[1]
    first, last = (_end(model, *each) for each in zip(names, stored, (True, False), strict=True))
    if head is not None:
        none = last.by_token[:0], last.by_width[:0]
        last = End(last.name, last.base, *none, torch.arange(len(head)), head.float())
    return first, last


def _unknown(weight: Any) -> Any:
    return torch.nn.Parameter(torch.full(weight.shape, math.nan, dtype=torch.float32), False)


def _stored(base: Path, name: str) -> Any:
    prefix = checkpoint_prefix(base) or ""
    spellings = [name, prefix + tail(name), prefix.removesuffix("model.") + tail(name)]
    return stored_tensor(base, [f"{each}.weight" for each in spellings])


@torch.no_grad()  # type: ignore[untyped-decorator]
def _end(model: Any, name: str, base: Any, is_input: bool) -> End:
    layer = model.get_submodule(name)
    if isinstance(layer, ModulesToSaveWrapper):
        weights = layer.modules_to_save["default"].weight
    elif isinstance(layer, TrainableTokensWrapper):
        weights = layer.token_adapter.get_merged_weights(["default"])
    else:
        weights = (layer.get_base_layer() if isinstance(layer, LoraLayer) else layer).weight
    by_token, by_width = weights.new_zeros(0, len(weights)), weights.new_zeros(0, weights.shape[1])
    if isinstance(layer, LoraLayer) and is_input:
        by_token, by_width = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"].T
    elif isinstance(layer, LoraLayer):
        by_token, by_width = layer.lora_B["default"].weight.T, layer.lora_A["default"].weight
    by_width = by_width.float() * (layer.scaling["default"] if len(by_width) else 1)
    is_own = ~weights[:, 0].isnan()
    if base is not None:
        shared = min(len(base), len(weights))
        is_own[:shared] &= (weights[:shared] != base[:shared]).any(1)
    ids, by_token = is_own.nonzero()[:, 0], by_token.float().clone()
    return End(name, base, by_token, by_width, ids, weights[ids] + by_token[:, ids].T @ by_width)


def gguf_tensors(first: End, last: End) -> Tensors:
    """As `llama-ends.h` names them. Rows take 16 bits where that loses nothing."""
    tensors: Tensors = {}
    for side, end in (("input", first), ("output", last)):
        if len(end.by_token):
            tensors |= {
                f"ends.{side}.by_token": end.by_token,
                f"ends.{side}.by_width": end.by_width,
            }
        if len(end.ids):
            narrow = end.rows.bfloat16()
            rows = narrow if narrow.float().equal(end.rows) else end.rows
            tensors |= {f"ends.{side}.ids": end.ids.int(), f"ends.{side}.rows": rows}
    return tensors
