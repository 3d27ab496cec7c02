"""Where a checkpoint's text model is, and which of its modules an adapter's tensor is for.

The same module is `model.layers.0`, `model.language_model.layers.0` or
`language_model.model.layers.0`, by the class and the version of transformers that trained it.
"""

import re
from pathlib import Path
from typing import Any

from safetensors import safe_open

# The parts beside the text model: encoders with their connectors, and extra heads for speculation.
NOT_TEXT = r"(?:.*\.)?(?:\w*(?:vision|audio)\w*|visual|multi_modal_projector|connector|mtp)\..*"
_WRAPPERS = re.compile(r"^(?:(?:model|language_model|text_model|llm)\.)*")


def is_text(name: str) -> bool:
    return not re.fullmatch(NOT_TEXT, name)


def tail(name: str) -> str:
    """The name within the text model, or with an encoder's own name at its start."""
    return _WRAPPERS.sub("", name).replace("vision_tower.vision_model.", "vision_tower.")


class TextModel:
    def __init__(self, model: Any, *, with_encoder: bool = False) -> None:
        self._with_encoder = with_encoder
        names = [name for name, _ in model.named_modules()]
        self.has_other_parts = not all(is_text(f"{name}.") for name in names)
        self._by_tail = {tail(name): name for name in names if self.has(f"{name}.")}

    def has(self, name: str) -> bool:
        return self._with_encoder or is_text(name)

    def own_name(self, name: str) -> str:
        """What this model calls a module or a tensor. A name that it does not know stays."""
        parts = tail(name).split(".")
        for count in range(len(parts), 0, -1):
            if found := self._by_tail.get(".".join(parts[:count])):
                return ".".join([found, *parts[count:]])
        return name


def checkpoint_prefix(folder: Path) -> str | None:
    """What stands before `layers.0` in the model's files. Each engine maps those names itself."""
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as shard:
            for key in filter(is_text, shard.keys()):
                if tail(key).startswith("layers."):
                    return str(key.removesuffix(tail(key)))
    return None
