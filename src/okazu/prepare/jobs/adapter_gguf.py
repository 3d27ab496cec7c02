"""What llama.cpp's converter cannot write, and so is added to an adapter's file after it."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file

from . import experts
from .lora_plain import ENDS, ENDS_VALUES


def complete(plain: str, file: str) -> None:
    """That is a LoRA on fused experts, and the adapter's own embeddings and output layer."""
    import gguf

    stacked, ends = (Path(plain, name) for name in (experts.FILE, ENDS))
    if not stacked.exists() and not ends.exists():
        return
    reader = gguf.GGUFReader(file)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(draft := Path(f"{file}.draft"), architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)  # A scale of 1, whatever the rank.
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    for key, tensor in load_file(stacked).items() if stacked.exists() else ():
        [(layer, part, side)] = re.findall(r"layers\.(\d+)\..*\.(\w+)_proj\.lora_([AB])", key)
        name = f"blk.{layer}.ffn_{part}_exps.weight.lora_{side.lower()}"
        writer.add_tensor(name, tensor.numpy())
    if ends.exists():
        for key, value in json.loads(Path(plain, ENDS_VALUES).read_bytes()).items():
            (writer.add_string if isinstance(value, str) else writer.add_uint32)(key, value)
        for name, tensor in load_file(ends).items():
            if tensor.dtype == torch.bfloat16:
                raw = tensor.view(torch.uint8).numpy()
                writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(file)
