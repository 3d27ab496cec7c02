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

import torch
from peft import get_peft_model_state_dict
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers as with_fused_experts,
)

from . import Refusal, encoder_lora, experts
from .added_tokens import read_tokenizer
from .checkpoints import chat_template, read_json
from .ends import (
    HEAD,
    MODEL_TYPES,
    End,
    end_names,
    read_ends,
    vocabulary_size,
    with_head,
    without_head,
)
from .loading import skeleton
from .lora_config import EXACT_STARTS, Reach, changed_base, is_mlx, read_options, start_of
from .lora_layouts import from_mlx, under_own_names
from .lora_options import known_options, with_adapter
from .lora_plain import CONFIG, lora_layers
from .lora_starts import without_start
from .lora_tensors import (
    PREFIX,
    base_name_of,
    module_of,
    read_tensors,
    stored_tensor,
    write_tensors,
)
from .text_model import TextModel, is_text

_PLAIN_KEY = re.compile(r".+\.lora_[AB]\.weight")


def normalise(
    source: str,
    target: str,
    base: str,
    base_name: str,
    trusted: bool,
    is_exact: bool,
    with_encoder: bool = False,
) -> dict[str, Any]:
    """`is_exact` says that the base's files hold its unquantized weights."""
    folder, out = Path(source), Path(target)
    config, tensors = read_json(folder / CONFIG), read_tensors(folder)
    if is_mlx(config):
        config, tensors = from_mlx(config, tensors)
    reach = read_options(config)
    trained_on = config.get("base_model_name_or_path") or None
    fix = "Set base to the model it was trained on" + (f" ({trained_on})." if trained_on else ".")
    model, is_classifier = skeleton(base, trusted), config.get("task_type") == "SEQ_CLS"
    config, tensors, head = without_head(config, tensors)
    text_config, is_decoder = model.config.get_text_config(), not model.config.is_encoder_decoder
    if is_classifier:
        _check_head(head, tensors, model, f"{base_name} has {text_config.hidden_size}. {fix}")
    if is_decoder:
        config, tensors = under_own_names(
            config, tensors, TextModel(model, with_encoder=with_encoder)
        )
    config["task_type"] = "CAUSAL_LM" if is_decoder else "SEQ_2_SEQ_LM"
    added, ends = read_tokenizer(folder, base, trusted, reach), end_names(model)
    if not added:
        tensors = _without_copied_ends(config, tensors, ends, model, Path(base))
    size = vocabulary_size(config, tensors, ends, text_config.vocab_size)
    model = skeleton(base, trusted, size)
    own, modules = model.state_dict(), {name for name, _ in model.named_modules()}
    has_bias = getattr(model.get_output_embeddings(), "bias", None) is not None
    layout = with_adapter(model, config, f"{base_name} has none of its target_modules. {fix}")
    layers = lora_layers(layout)
    if any(getattr(layer, "num_experts", 1) > 1 for layer in layers.values()):
        tensors = with_fused_experts(layout, layout.active_peft_config, tensors)
    _check_parameters(layers, text_config.model_type, reach)
    expected = get_peft_model_state_dict(layout, save_embedding_layers=False)
    expected = {key: tensor for key, tensor in expected.items() if ".original_module." not in key}
    whole = {key: own[name] for key in tensors if (name := base_name_of(key)) in own}
    _check_shapes(tensors, whole | expected, text_config, base_name, fix)
    for key in sorted(tensors.keys() - expected.keys()):
        if (name := base_name_of(key)) not in own:
            there = module_of(key) in modules
            cause = "its config does not target" if there else f"{base_name} does not have"
            raise Refusal(f"it has weights for {module_of(key)}, which {cause}. {fix}")
        if is_decoder and module_of(key) in ends and name.endswith(".weight"):
            continue
        if _is_unchanged(tensors[key], stored_tensor(Path(base), [name, name.partition(".")[2]])):
            del tensors[key]
        elif is_text(name):
            reach.merge_only = reach.merge_only or f"it changes the base's own {name}"
    if missing := sorted(expected.keys() - tensors.keys()):
        raise Refusal(f"it has no weights for {module_of(missing[0])} of {base_name}. {fix}")
    at_ends = [key for key in tensors if module_of(key) in ends]
    odd = [key for key in tensors if key not in at_ends and not _PLAIN_KEY.fullmatch(key)]
    odd = [key for key in odd if is_text(base_name_of(key))]
    is_followed = text_config.model_type in MODEL_TYPES and not has_bias
    if not is_followed or getattr(text_config, "final_logit_softcapping", None):
        odd += [*at_ends, *[HEAD] * is_classifier]
    if odd:
        reach.beyond_plain = reach.beyond_plain or f"it changes {module_of(odd[0])}"
    if start_of(config) in EXACT_STARTS:
        if is_exact and not reach.beyond_plain and all(map(_is_linear, layers.values())):
            config, tensors = without_start(config, tensors, layers, base, trusted)
            layers = lora_layers(with_adapter(skeleton(base, trusted, size), config, fix))
        else:
            reach.merge_only = changed_base(config)
    facts: dict[str, Any] = {"format": "peft", "trained_on": trained_on}
    if added and not is_decoder:
        reach.merge_only = "it adds tokens to an encoder-decoder model"
    elif is_decoder and not reach.merge_only and (at_ends or added or is_classifier):
        found = read_ends(config, tensors, head, base, trusted, size)
        facts["ends"] = _ends_facts(*found, size, text_config.vocab_size, added, folder, reach)
    if with_encoder:
        facts["images"] = _images_facts(tensors, model, base, trusted, folder, out)
    if reach.merge_only or reach.end_token is not None or added:  # It needs its own tokenizer.
        for file in folder.iterdir():
            if not file.name.startswith(("adapter", "preprocessor", "processor")):
                shutil.copy(file, out)
    if not reach.merge_only:
        config["bias"] = "none"  # None was trained, and PEFT allows one such adapter a model.
    if template := chat_template(folder):
        (out / "chat_template.jinja").write_text(template, "utf-8")
    if is_classifier:
        config, tensors = with_head(config), tensors | {HEAD: head}
        labels = [f"LABEL_{index}" for index in range(len(head))]
        facts["classifier"] = {"labels": labels, "is_head": True}
    write_tensors(tensors, out)
    (out / CONFIG).write_text(json.dumps(known_options(config), indent=2))
    rank = max((layer.r["default"] for layer in layers.values()), default=config.get("r", 8))
    return facts | {"rank": rank, "chat_template": template} | asdict(reach)


def _images_facts(
    tensors: dict[str, Any], model: Any, base: str, trusted: bool, source: Path, target: Path
) -> dict[str, Any]:
    from . import processors  # Its imports take a second.

    facts: dict[str, Any] = {"refusal": encoder_lora.obstacle(tensors, model.config)}
    facts["adapts_encoder"] = not all(is_text(base_name_of(key)) for key in tensors)
    if model.config.model_type == "mistral3" and any("embed_tokens" in key for key in tensors):
        facts["refusal"] = "it changes the embeddings, one of which is built into the encoder."
    if facts["refusal"]:
        facts["refusal"] += " `okazu merge` makes a model of its own from it."
    try:
        if processors.has_processor(source) and processors.has_processor(Path(base)):
            facts["tiling"] = processors.own_tiling(base, trusted, str(source))
    except Refusal as refusal:
        facts["refusal"] = f"{refusal} Train it with its model's settings."
    for name in processors.FILES if facts.get("tiling") else ():
        if (source / name).exists():
            shutil.copy(source / name, target)
    return facts


def _check_head(head: Any, rest: dict[str, Any], model: Any, misfit: str) -> None:
    if model.config.is_encoder_decoder:
        raise Refusal("okazu serves a head only on a decoder-only model. Train it on one.")
    if head is None or any(module_of(key) == "score" for key in rest):
        raise Refusal(
            "it was trained for SEQ_CLS, but its file has no head that is one whole matrix. Train "
            'it with modules_to_save=["score"], and with no LoRA on that.'
        )
    if len(head) < 2:
        raise Refusal(
            "its head gives one score, as a reward model's does, and no labels. Train it with "
            "num_labels of 2 or more."
        )
    if head.shape[1] != model.config.get_text_config().hidden_size:
        raise Refusal(f"it was trained on a model of hidden size {head.shape[1]}, but {misfit}")


def _without_copied_ends(
    config: dict[str, Any], tensors: dict[str, Any], ends: list[str], model: Any, base: Path
) -> dict[str, Any]:
    """Trainers save the base's own, often with a row for padding. Alone, those change nothing."""
    if any(end.endswith(name) for end in ends for name in config.get("modules_to_save") or ()):
        return tensors
    at_ends = [key for key in tensors if module_of(key) in ends]
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    for key in at_ends:
        names = [base_name_of(key), *([f"{ends[0]}.weight"] if is_tied else [])]
        stored = stored_tensor(base, [each for n in names for each in (n, n.partition(".")[2])])
        if not key.endswith(".weight") or not _is_unchanged(tensors[key], stored):
            return tensors
    return {key: tensor for key, tensor in tensors.items() if key not in at_ends}


def _is_linear(layer: Any) -> bool:
    return type(layer.get_base_layer()) is torch.nn.Linear and not hasattr(layer, "parameter_name")


def _ends_facts(
    first: End,
    last: End,
    size: int,
    usual: int,
    added: dict[str, Any] | None,
    folder: Path,
    reach: Reach,
) -> dict[str, Any] | None:
    added, covered = added or {"tokens": [], "ids": []}, set(first.ids.tolist())
    pad = dict(added.get("roles", ())).get("pad_token")
    for id, token in zip(added.pop("ids"), added["tokens"], strict=True):
        if token["content"] != pad and (id >= size or (id >= usual and id not in covered)):
            reach.merge_only = f"it adds {token['content']}, but saved no embedding for that"
    if size > usual and not (folder / "tokenizer_config.json").exists():
        reach.merge_only = "its vocabulary is larger than its base's, and it has no tokenizer"
    facts = {"vocab_size": size, "rows": max(len(first.ids), len(last.ids)), **added}
    return None if reach.merge_only else facts


def _check_parameters(layers: dict[str, Any], model_type: str, reach: Reach) -> None:
    """A LoRA may be on a bare tensor. Engines follow that for a router, and for known experts."""
    for key, layer in layers.items():
        name = getattr(layer, "parameter_name", "weight")
        is_known = model_type in experts.LAYOUTS and name in ("gate_up_proj", "down_proj")
        if name != "weight" and not is_known:
            reach.beyond_plain = reach.beyond_plain or f"it changes {base_name_of(key)}.{name}"


def _check_shapes(
    tensors: dict[str, Any], expected: dict[str, Any], base: Any, name: str, fix: str
) -> None:
    for key in sorted(tensors.keys() & expected.keys(), key=lambda key: "q_proj.lora_A" not in key):
        has, needs = tuple(tensors[key].shape), tuple(expected[key].shape)
        if has == needs:
            continue
        if ".lora_A." in key and base.hidden_size == needs[-1] != has[-1]:
            raise Refusal(
                f"it was trained on a model of hidden size {has[-1]}, but {name} has "
                f"{needs[-1]}. {fix}"
            )
        if ".lora_A." in key and has[1:] == needs[1:]:
            raise Refusal(f"the rank in {CONFIG} does not match its weights. Restore the file.")
        raise Refusal(f"its {key.removeprefix(PREFIX)} is {has}, but {name} needs {needs}. {fix}")


def _is_unchanged(saved: Any, stored: Any) -> bool:
    """Rows past the base's own are for padding, unless the tokenizer says otherwise."""
    if stored is None or saved.shape[1:] != stored.shape[1:]:
        return False
    rows = min(len(saved), len(stored))
    return bool(saved[:rows].allclose(stored[:rows].to(saved.dtype), rtol=0, atol=1e-6))
