"""Import a PEFT adapter, leaving no option or tensor unread.

Engines fail quietly: vLLM serves the base when a key has a prefix that it does not know, and so
does PEFT; llama.cpp's converter ignores rsLoRA and per-module scales. So an entry has canonical
keys, each of them accounted for, and its plain form has each module's scale in its weights.
"""

import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer

from . import Refusal
from .checkpoints import chat_template, read_json
from .loading import load_tokenizer, skeleton
from .lora_options import Reach, known_options, layout_config, read_options
from .lora_tensors import (
    PREFIX,
    base_name_of,
    module_of,
    read_tensors,
    stored_tensor,
    write_tensors,
)

_CONFIG = "adapter_config.json"
_PLAIN_KEY = re.compile(r".+\.lora_[AB]\.weight")


def normalise(source: str, target: str, base: str, base_name: str, trusted: bool) -> dict[str, Any]:
    folder, out = Path(source), Path(target)
    config = read_json(folder / _CONFIG)
    reach, tensors = read_options(config), read_tensors(folder)
    trained_on = config.get("base_model_name_or_path") or None
    fix = "Set base to the model it was trained on" + (f" ({trained_on})." if trained_on else ".")
    model = skeleton(base, trusted)
    config["task_type"] = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    own, names = model.state_dict(), {module: name for name, module in model.named_modules()}
    ends = [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]
    layout = _with_adapter(model, config, f"{base_name} has none of its target_modules. {fix}")
    expected = get_peft_model_state_dict(layout, save_embedding_layers=False)
    expected = {key: tensor for key, tensor in expected.items() if ".original_module." not in key}
    _check_tokenizer(folder, base, trusted, reach)
    _check_shapes(tensors, expected, model.config.get_text_config(), base_name, fix, reach)
    for key in sorted(tensors.keys() - expected.keys()):
        if (name := base_name_of(key)) not in own:
            there = module_of(key) in names.values()
            cause = "its config does not target" if there else f"{base_name} does not have"
            raise Refusal(f"it has weights for {module_of(key)}, which {cause}. {fix}")
        spellings = [name, name.partition(".")[2]]
        if module_of(key) in ends and getattr(model.config, "tie_word_embeddings", False):
            spellings += [f"{ends[0]}.weight", f"{ends[0].partition('.')[2]}.weight"]
        if _is_unchanged(tensors[key], stored_tensor(Path(base), spellings)):
            del tensors[key]
        else:
            reach.merge_only = reach.merge_only or f"it changes the base's own {name}"
    if missing := sorted(expected.keys() - tensors.keys()):
        raise Refusal(f"it has no weights for {module_of(missing[0])} of {base_name}. {fix}")
    if odd := [key for key in tensors if not _PLAIN_KEY.fullmatch(key) or module_of(key) in ends]:
        reach.beyond_plain = reach.beyond_plain or f"it changes {module_of(odd[0])}"
    if reach.merge_only:
        for file in folder.iterdir():
            if not file.name.startswith("adapter_"):
                shutil.copy(file, out)
    else:
        config["bias"] = "none"  # None was trained, and PEFT allows one such adapter a model.
    if template := chat_template(folder):
        (out / "chat_template.jinja").write_text(template, "utf-8")
    write_tensors(tensors, out)
    (out / _CONFIG).write_text(json.dumps(known_options(config), indent=2))
    rank = max((rank for rank, _ in _scales(layout).values()), default=config.get("r", 8))
    facts = {"format": "peft", "rank": rank, "trained_on": trained_on, "chat_template": template}
    return facts | asdict(reach)


def plain(source: str, target: str, base: str, trusted: bool) -> None:
    """Write an imported plain LoRA with one rank and a scale of 1."""
    config, tensors = read_json(Path(source, _CONFIG)), read_tensors(Path(source))
    scales = _scales(_with_adapter(skeleton(base, trusted), config, "Import it again."))
    rank = max(rank for rank, _ in scales.values())
    for module, (own_rank, scale) in scales.items():
        down, up = (f"{PREFIX}{module}.lora_{side}.weight" for side in "AB")
        tensors[down] = torch.nn.functional.pad(tensors[down].float(), (0, 0, 0, rank - own_rank))
        tensors[up] = torch.nn.functional.pad(tensors[up].float() * scale, (0, rank - own_rank))
    write_tensors(tensors, Path(target))
    kept = ("peft_type", "task_type", "base_model_name_or_path", "fan_in_fan_out")
    values = {key: config[key] for key in kept if key in config}
    values |= {"r": rank, "lora_alpha": rank, "target_modules": sorted(scales)}
    Path(target, _CONFIG).write_text(json.dumps(values, indent=2))


def _with_adapter(model: Any, config: dict[str, Any], otherwise: str) -> Any:
    try:
        return get_peft_model(model, layout_config(config), low_cpu_mem_usage=True)
    except ValueError as error:
        if not re.search("not found in the base model|No modules were targeted", str(error)):
            raise
        raise Refusal(otherwise) from None


def _scales(layout: Any) -> dict[str, tuple[int, float]]:
    """The rank and scale of each targeted module, as PEFT itself works them out."""
    return {
        name.removeprefix(PREFIX): (module.r["default"], module.scaling["default"])
        for name, module in layout.named_modules()
        if isinstance(module, LoraLayer)
    }


def _check_shapes(
    tensors: dict[str, Any], expected: dict[str, Any], base: Any, name: str, fix: str, reach: Reach
) -> None:
    for key in sorted(tensors.keys() & expected.keys(), key=lambda key: "q_proj.lora_A" not in key):
        has, needs = tuple(tensors[key].shape), tuple(expected[key].shape)
        differences = {pair for pair in zip(needs, has, strict=False) if pair[0] != pair[1]}
        if has == needs:
            continue
        if {size for size, _ in differences} == {base.vocab_size}:
            reach.merge_only = reach.merge_only or "it has a vocabulary of another size"
        elif ".lora_A." in key and base.hidden_size == needs[-1] != has[-1]:
            raise Refusal(
                f"it was trained on a model of hidden size {has[-1]}, but {name} has "
                f"{needs[-1]}. {fix}"
            )
        elif ".lora_A." in key and has[1:] == needs[1:]:
            raise Refusal(f"the rank in {_CONFIG} does not match its weights. Restore the file.")
        else:
            raise Refusal(
                f"its {key.removeprefix(PREFIX)} is {has}, but {name} needs {needs}. {fix}"
            )


def _is_unchanged(saved: Any, stored: Any) -> bool:
    """Rows past the base's own are for padding, unless the tokenizer says otherwise."""
    if stored is None or saved.shape[1:] != stored.shape[1:]:
        return False
    rows = min(len(saved), len(stored))
    return bool(saved[:rows].allclose(stored[:rows].to(saved.dtype), rtol=0, atol=1e-6))


def _check_tokenizer(folder: Path, base: str, trusted: bool, reach: Reach) -> None:
    config = read_json(folder / "tokenizer_config.json")
    listed = read_json(folder / "tokenizer.json").get("added_tokens", [])
    listed += config.get("added_tokens_decoder", {}).values()
    added = {each["content"] for each in listed} | read_json(folder / "added_tokens.json").keys()
    if not added and not config:
        return
    gguf = Path(base, "model.gguf")
    tokenizer = load_tokenizer(str(gguf.resolve()) if gguf.exists() else base, trusted)
    pad, end = (config.get(f"{role}_token") for role in ("pad", "eos"))
    pad, end = (token["content"] if isinstance(token, dict) else token for token in (pad, end))
    vocabulary = tokenizer.get_vocab()
    ends = read_json(Path(base, "generation_config.json")).get("eos_token_id")
    if new := sorted(added - vocabulary.keys() - {pad}):
        reach.merge_only = f"it adds tokens, such as {new[0]}"
    elif end and vocabulary.get(end, -1) not in (
        *(ends if isinstance(ends, list) else [ends]),
        tokenizer.eos_token_id,
    ):
        reach.merge_only = f"it ends its answers with {end}, which the base does not stop at"
