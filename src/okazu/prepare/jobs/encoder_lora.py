"""An adapter's LoRA on the image encoder and the connector, under each engine's names."""

import re
from pathlib import Path
from typing import Any

import torch

from .lora_tensors import base_name_of, module_of
from .text_model import is_text, tail

GGUF_FILE = "encoder.gguf"
Pairs = dict[str, tuple[Any, Any]]
_IN_A_LAYER = {
    "q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "qkv": "attn_qkv",
    "out_proj": "attn_out", "o_proj": "attn_out", "proj": "attn_out",
    "fc1": "ffn_up", "linear_fc1": "ffn_up", "up_proj": "ffn_up", "gate_proj": "ffn_gate",
    "fc2": "ffn_down", "linear_fc2": "ffn_down", "down_proj": "ffn_down",
}  # fmt: skip
_CONNECTORS = {
    "connector.modality_projection.proj": "mm.model.fc",
    "multi_modal_projector.linear_1": "mm.1",
    "multi_modal_projector.linear_2": "mm.2",
    "multi_modal_projector.patch_merger.merging_layer": "mm.patch_merger",
    "visual.merger.linear_fc1": "mm.0",
    "visual.merger.linear_fc2": "mm.2",
}


def gguf_name(module: str, config: Any) -> str | None:
    """None for a module on which no engine puts a LoRA."""
    name = tail(module)
    if found := re.fullmatch(r".*\.(?:layers|blocks)\.(\d+)\.\w+\.(\w+)", name):
        return f"v.blk.{found[1]}.{_IN_A_LAYER[found[2]]}" if found[2] in _IN_A_LAYER else None
    if found := re.fullmatch(r"visual\.deepstack_merger_list\.(\d+)\.linear_(fc\d)", name):
        layer = config.vision_config.deepstack_visual_indexes[int(found[1])]
        return f"v.deepstack.{layer}.{found[2]}"
    return _CONNECTORS.get(name)


def obstacle(tensors: dict[str, Any], config: Any) -> str | None:
    """Why the engines could not apply all that these tensors do to the encoder."""
    for key in (key for key in tensors if not is_text(base_name_of(key))):
        if not re.search(r"\.lora_[AB]\.weight$", key) or not gguf_name(module_of(key), config):
            return f"it changes {tail(module_of(key))} by more than a LoRA on a linear layer."
    return None


def for_vllm(pairs: Pairs, config: Any) -> Pairs:
    start = "model." if config.model_type == "idefics3" else ""
    return {start + tail(name): pair for name, pair in pairs.items()}


def write_gguf(pairs: Pairs, config: Any, folder: Path) -> None:
    import gguf

    writer = gguf.GGUFWriter(folder / GGUF_FILE, "clip")
    for module, (down, up) in pairs.items():
        if config.model_type == "mistral3" and module.endswith(("q_proj", "k_proj")):
            # llama.cpp turns neighbours where transformers turns halves, and orders the rows so.
            heads = config.vision_config.num_attention_heads
            up = up.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        for side, tensor in zip("ab", (down, up), strict=True):
            name = f"{gguf_name(module, config)}.weight.lora_{side}"
            writer.add_tensor(name, tensor.to(torch.float32).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
