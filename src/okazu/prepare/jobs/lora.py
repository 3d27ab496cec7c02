"""Import an adapter, leaving no option or tensor unread.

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

from peft import get_peft_model_state_dict
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers as with_fused_experts,
)

from . import Refusal, experts
from .checkpoints import chat_template, read_json
from .loading import load_tokenizer, skeleton
from .lora_layouts import from_mlx, is_mlx, under_own_names
from .lora_options import Reach, known_options, read_options, with_adapter
from .lora_plain import CONFIG, lora_layers
from .lora_tensors import (
    PREFIX,
    base_name_of,
    module_of,
    read_tensors,
    stored_tensor,
    write_tensors,
)
from .text_model import TextModel

_PLAIN_KEY = re.compile(r".+\.lora_[AB]\.weight")


def normalise(source: str, target: str, base: str, base_name: str, trusted: bool) -> dict[str, Any]:
    folder, out = Path(source), Path(target)
    config, tensors = read_json(folder / CONFIG), read_tensors(folder)
    if is_mlx(config):
        config, tensors = from_mlx(config, tensors)
    reach = read_options(config)
    trained_on = config.get("base_model_name_or_path") or None
    fix = "Set base to the model it was trained on" + (f" ({trained_on})." if trained_on else ".")
    model = skeleton(base, trusted)
    text_config = model.config.get_text_config()
    if not model.config.is_encoder_decoder:
        config, tensors = under_own_names(config, tensors, TextModel(model))
    config["task_type"] = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    own, names = model.state_dict(), {module: name for name, module in model.named_modules()}
    ends = [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]
    layout = with_adapter(model, config, f"{base_name} has none of its target_modules. {fix}")
    layers = lora_layers(layout)
    if any(getattr(layer, "num_experts", 1) > 1 for layer in layers.values()):
        tensors = with_fused_experts(layout, layout.active_peft_config, tensors)
    _check_parameters(layers, text_config.model_type, reach)
    expected = get_peft_model_state_dict(layout, save_embedding_layers=False)
    expected = {key: tensor for key, tensor in expected.items() if ".original_module." not in key}
    _check_tokenizer(folder, base, trusted, reach)
    _check_shapes(tensors, expected, text_config, base_name, fix, reach)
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
    if reach.merge_only or reach.end_token is not None:  # A merge takes its tokenizer.
        for file in folder.iterdir():
            if not file.name.startswith("adapter"):
                shutil.copy(file, out)
    if not reach.merge_only:
        config["bias"] = "none"  # None was trained, and PEFT allows one such adapter a model.
    if template := chat_template(folder):
        (out / "chat_template.jinja").write_text(template, "utf-8")
    write_tensors(tensors, out)
    (out / CONFIG).write_text(json.dumps(known_options(config), indent=2))
    rank = max((layer.r["default"] for layer in layers.values()), default=config.get("r", 8))
    facts = {"format": "peft", "rank": rank, "trained_on": trained_on, "chat_template": template}
    return facts | asdict(reach)


def _check_parameters(layers: dict[str, Any], model_type: str, reach: Reach) -> None:
    """A LoRA may be on a bare tensor. Engines follow that for a router, and for known experts."""
    for key, layer in layers.items():
        name = getattr(layer, "parameter_name", "weight")
        is_known = model_type in experts.LAYOUTS and name in ("gate_up_proj", "down_proj")
        if name != "weight" and not is_known:
            reach.beyond_plain = reach.beyond_plain or f"it changes {base_name_of(key)}.{name}"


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
            raise Refusal(f"the rank in {CONFIG} does not match its weights. Restore the file.")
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
        reach.end_token = vocabulary.get(end)
        if reach.end_token is None:
            reach.merge_only = f"it ends its answers with {end}, which the base does not have"
