"""An adapter's tensors, under the names that PEFT's own save_pretrained gives them."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from . import Refusal
from .checkpoints import damaged

PREFIX = "base_model.model."
_RESPELLINGS = (
    (r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.", ""),
    (r"^(module\.|base_model\.model\.)*", PREFIX),
    # An adapter's name, as in a state dict that was saved directly.
    (r"(\.lora_\w+|\.trainable_tokens_delta)\.(?!weight$|bias$)[^.]+", r"\1"),
    (r"\.modules_to_save(\.[^.]+(?=\.))?", ""),
    (r"(\.lora_magnitude_vector)\.weight$", r"\1"),
)


def read_tensors(folder: Path) -> dict[str, Any]:
    file = next(folder.glob("adapter*.safetensors"), folder / "adapter_model.bin")
    try:
        saved = load_file(file) if file.suffix == ".safetensors" else _unpickled(file)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise damaged(file, error) from None
    tensors: dict[str, Any] = {}
    for key, tensor in saved.items():
        for pattern, replacement in _RESPELLINGS:
            key = re.sub(pattern, replacement, key)
        if key in tensors and not tensors[key].equal(tensor):
            raise Refusal("its file holds more than one adapter. Save each to a folder of its own.")
        if not tensor.isfinite().all():
            raise Refusal(f"its {module_of(key)} holds NaN or infinity. Train it again.")
        tensors[key] = tensor
    return tensors


def write_tensors(
    tensors: dict[str, Any], folder: Path, name: str = "adapter_model.safetensors"
) -> None:
    # Tied tensors share their memory, which safetensors refuses.
    own = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(own, folder / name, {"format": "pt"})


def module_of(key: str) -> str:
    return re.sub(r"\.(lora_.*|token_adapter.*|weight|bias)$", "", base_name_of(key))


def base_name_of(key: str) -> str:
    """What the base model calls a tensor of its own that was saved with the adapter."""
    wrappers = r"\.(token_adapter\.base_layer|base_layer|original_module)\b"
    return re.sub(wrappers, "", key.removeprefix(PREFIX))


def stored_tensor(folder: Path, names: list[str]) -> Any:
    """The first of these tensors that a model's files hold, or None."""
    for name in names:
        for file in folder.glob("*.safetensors"):
            with safe_open(file, "pt") as shard:
                if name in shard.keys():  # noqa: SIM118
                    return shard.get_tensor(name)
        for file in folder.glob("*.bin"):
            if (tensor := _unpickled(file).get(name)) is not None:
                return tensor
    return None


def stored_tensors(folder: Path) -> dict[str, Any]:
    """All that a model's files hold. Safetensors are mapped, and read only when they are used."""
    shards = [load_file(file) for file in folder.glob("*.safetensors")]
    shards = shards or [_unpickled(file) for file in folder.glob("*.bin")]
    return {key: tensor for shard in shards for key, tensor in shard.items()}


def _unpickled(file: Path) -> dict[str, Any]:
    return dict(torch.load(file, map_location="cpu", weights_only=True))
