"""Save variants of a tiny Llama as 8-bit compressed-tensors: `torch_rescaled.py MODEL FOLDER`.

"smoothed" is rescaled as AWQ does it, "rounded" is not, and "rotated" is no rescaling at all.
"exact" is "smoothed" before its weights are rounded.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import load_file, save_file

model, folder = map(Path, sys.argv[1:3])
# What takes the inverse of the factors, and whose inputs take the factors.
FOLDS = {
    "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.up_proj": ["mlp.down_proj"],
}
WEIGHTS = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
PACKING = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"all": {"targets": ["Linear"], "weights": WEIGHTS}},
    "ignore": ["lm_head"],
}


def smooth(tensors):
    for layer in ("model.layers.0", "model.layers.1"):
        for before, after in FOLDS.items():
            weight = tensors[f"{layer}.{before}.weight"]
            factors = 2 ** torch.empty(len(weight)).uniform_(-1.5, 1.5)
            weight /= factors if weight.ndim == 1 else factors[:, None]
            for name in after:
                tensors[f"{layer}.{name}.weight"] *= factors


def rotate(tensors):
    smooth(tensors)
    for key in [key for key in tensors if "q_proj" in key]:
        tensors[key] = tensors[key] @ torch.linalg.qr(torch.randn(64, 64)).Q


def changed(name, change):
    torch.manual_seed(0)
    shutil.copytree(model, folder / name)
    change(tensors := load_file(model / "model.safetensors"))
    return tensors


save_file(changed("exact", smooth), folder / "exact/model.safetensors", {"format": "pt"})
for name, change in {"rounded": len, "smoothed": smooth, "rotated": rotate}.items():
    tensors = changed(name, change)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        weight = tensors.pop(key)
        scale = tensors[f"{key}_scale"] = weight.abs().amax(1, keepdim=True) / 127
        tensors[f"{key}_packed"] = pack_to_int32((weight / scale).round().to(torch.int8), 8)
        tensors[f"{key}_shape"] = torch.tensor(weight.shape)
    save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    config = json.loads((model / "config.json").read_text()) | {"quantization_config": PACKING}
    (folder / name / "config.json").write_text(json.dumps(config))
