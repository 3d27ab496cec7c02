"""What the names and sizes of an entry's tensors say, read from the heads of its files."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

_BESIDE_TEXT = re.compile(
    r"(^|\.)(\w*(vision|audio)\w*|visual|multi_modal_projector|connector|mtp)\."
)


@lru_cache(4096)  # An entry never changes.
def adapted_modules(folder: Path) -> frozenset[str]:
    """The last name of each module that a LoRA is on, such as q_proj. All experts count as one."""
    modules = (name.partition(".lora_")[0] for name, _ in _tensors(folder) if ".lora_" in name)
    return frozenset(
        "experts" if "experts" in (parts := module.split(".")) else parts[-1] for module in modules
    )


def size_beside_text(folder: Path) -> int:
    """The bytes of a model's encoders of images and sound, and of its heads for speculation."""
    return sum(size for name, size in _tensors(folder) if _BESIDE_TEXT.search(name))


def _tensors(folder: Path) -> Iterator[tuple[str, int]]:
    from huggingface_hub import parse_local_safetensors_file_metadata  # Only vLLM's starts need it.

    for file in folder.glob("*.safetensors"):
        for name, tensor in parse_local_safetensors_file_metadata(file).tensors.items():
            yield name, tensor.data_offsets[1] - tensor.data_offsets[0]
