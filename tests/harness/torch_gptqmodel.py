"""Quantize with GPTQModel, as others do: `torch_gptqmodel.py MODEL TEXT FOLDER KIND`.

"auto-gptq" is then laid out as that library's save_quantized did it.
"""

import json
import sys
from pathlib import Path

from gptqmodel import GPTQModel
from gptqmodel.quantization import AWQConfig, GPTQConfig

source, text, folder, kind = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4]
options = {"bits": 4, "group_size": 64, "desc_act": False, "offload_to_disk": False}
# AutoAWQ's checkpoints have zero points, which GPTQModel leaves out unless it is told otherwise.
config = AWQConfig(sym=False, **options) if kind == "awq" else GPTQConfig(**options)
model = GPTQModel.load(source, config, device="cpu")
model.quantize(text.read_text().split("\n\n"), backend="torch_awq" if kind == "awq" else "auto")
model.save(str(folder))

if kind == "auto-gptq":
    stem = "gptq_model-4bit-64g"
    (folder / "model.safetensors").rename(folder / f"{stem}.safetensors")
    values = json.loads((folder / "config.json").read_text())
    saved = values.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(values))
    own = {key: saved[key] for key in ("bits", "group_size", "desc_act", "sym")}
    own |= {"damp_percent": 0.01, "true_sequential": True, "model_file_base_name": stem}
    (folder / "quantize_config.json").write_text(json.dumps(own))
