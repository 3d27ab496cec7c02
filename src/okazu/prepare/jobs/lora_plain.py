"""The plain form of an imported LoRA: one rank, a scale of 1, and names that an engine reads."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from . import encoder_lora, experts
from .added_tokens import gguf_texts
from .checkpoints import read_json
from .ends import End, end_names, gguf_tensors, read_ends, without_head
from .loading import skeleton
from .lora_options import with_adapter
from .lora_tensors import PREFIX, base_name_of, read_tensors, write_tensors
from .text_model import checkpoint_prefix, is_text, tail

CONFIG = "adapter_config.json"
ENDS, ENDS_VALUES = "ends.safetensors", "ends.json"


def lora_layers(layout: Any) -> dict[str, Any]:
    """Each has its rank and its scale, as PEFT itself works them out."""
    return {name: each for name, each in layout.named_modules() if isinstance(each, LoraLayer)}


def plain(
    source: str,
    target: str,
    base: str,
    trusted: bool,
    for_gguf: bool,
    facts: dict[str, Any],
    encoder_folder: str | None = None,
) -> int:
    """`facts` are the adapter's. It returns the form's rank.

    With `encoder_folder`, it has the LoRA on the encoder too. For GGUF, that is a file there.
    """
    config, tensors = read_json(Path(source, CONFIG)), read_tensors(Path(source))
    config, tensors, head = without_head(config, tensors)
    size = facts["ends"] and facts["ends"]["vocab_size"]
    model = skeleton(base, trusted, size)
    names = end_names(model)
    model_type = model.config.get_text_config().model_type
    prefix = checkpoint_prefix(Path(base))
    pairs: dict[str, experts.Pair] = {}
    encoder: dict[str, experts.Pair] = {}
    stacks: dict[str, dict[str, experts.Pair]] = defaultdict(dict)
    for key, layer in lora_layers(with_adapter(model, config, "Import it again.")).items():
        if (name := base_name_of(key)) in names or not (is_text(name) or encoder_folder):
            continue
        down, up = (tensors[f"{key}.lora_{side}.weight"].float() for side in "AB")
        up = up * layer.scaling["default"]
        if prefix and tail(name).startswith("layers."):
            name = prefix + tail(name)
        if not is_text(name):
            encoder[name] = down, up
        elif (count := getattr(layer, "num_experts", 1)) > 1:
            stacks[name] |= experts.unfused(layer.parameter_name, down, up, count, model_type)
        else:
            pairs[name] = down, up
    if for_gguf and encoder_folder:
        encoder_lora.write_gguf(encoder, model.config, Path(encoder_folder))
    elif encoder:
        pairs |= encoder_lora.for_vllm(encoder, model.config)
    if for_gguf and stacks:
        parts = {f"{m}.{part}": pair for m, each in stacks.items() for part, pair in each.items()}
        write_tensors(_keyed(parts), Path(target), experts.FILE)
    elif stacks:
        for module, each in stacks.items():
            pairs |= experts.for_vllm(module, each, model_type)
    if size:
        first, last = read_ends(config, tensors, head, base, trusted, size)
        if for_gguf:
            write_tensors(gguf_tensors(first, last), Path(target), ENDS)
            added = [token["content"] for token in facts["ends"]["tokens"]]
            texts = gguf_texts(Path(source), added, facts["end_token"])
            own = {"adapter.vocab_size": size if head is None else len(head), **texts}
            Path(target, ENDS_VALUES).write_text(json.dumps(own))
        else:
            pairs |= _as_pairs(first, last)
    if not pairs and not for_gguf:  # It is on the encoder alone, and vLLM dies of an empty one.
        name, layer = next(
            (name, layer)
            for name, layer in model.named_modules()
            if name.endswith("o_proj") and is_text(name)
        )
        zeros = torch.zeros(1, layer.in_features), torch.zeros(layer.out_features, 1)
        pairs = {prefix + tail(name) if prefix else name: zeros}
    rank = max((a.shape[-2] for a, _ in pairs.values()), default=1)
    pairs = {name: experts.flattened(*_padded(*pair, rank)) for name, pair in pairs.items()}
    write_tensors(_keyed(pairs), Path(target))
    kept = ("peft_type", "task_type", "base_model_name_or_path", "fan_in_fan_out")
    values = {key: config[key] for key in kept if key in config}
    values |= {"r": rank, "lora_alpha": rank, "target_modules": sorted(pairs)}
    Path(target, CONFIG).write_text(json.dumps(values, indent=2))
    return int(rank)


def _as_pairs(first: End, last: End) -> dict[str, experts.Pair]:
    (in_tokens, in_width), (out_tokens, out_width) = first.as_lora(), last.as_lora()
    pairs = {first.name: (in_tokens, in_width.T), last.name: (out_width, out_tokens.T)}
    return {name: pair for name, pair in pairs.items() if len(pair[0])}


def _padded(a: Any, b: Any, rank: int) -> experts.Pair:
    more = rank - a.shape[-2]
    return torch.nn.functional.pad(a, (0, 0, 0, more)), torch.nn.functional.pad(b, (0, more))


def _keyed(pairs: dict[str, experts.Pair]) -> dict[str, Any]:
    def key(name: str, side: str) -> str:
        return f"lora_embedding_{side}" if name.endswith("embed_tokens") else f"lora_{side}.weight"

    return {
        f"{PREFIX}{name}.{key(name, side)}": tensor
        for name, pair in pairs.items()
        for side, tensor in zip("AB", pair, strict=True)
    }
