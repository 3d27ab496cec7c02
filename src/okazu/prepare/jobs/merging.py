"""Merge an imported adapter into its base, and check that the result answers as the two did."""

import json
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from . import Refusal
from .loading import load_model, load_tokenizer
from .lora_tensors import base_name_of, read_tensors

_PROBE = "The quick brown fox jumps over the lazy dog, and then it asks: what is 17 times 3?"
_MOST_KL = 0.02


@torch.no_grad()  # type: ignore[untyped-decorator]
def merge(base: str, adapter: str, target: str, trusted: bool, dtype: str, saved_as: str) -> None:
    """`target` holds the tokenizer's files already."""
    model = load_model(base, trusted, dtype, device_map="cpu")
    model.config.save_pretrained(target)
    _keep_image_settings(Path(adapter), Path(target))
    tokenizer = load_tokenizer(target, trusted)
    _resize(model, read_tensors(Path(adapter)), len(tokenizer))
    tokens = torch.tensor([tokenizer.encode(_PROBE)])
    adapted = PeftModel.from_pretrained(model, adapter, torch_device="cpu").eval()
    if adapted.active_peft_config.alora_invocation_tokens:
        raise Refusal("it acts only after its invocation tokens, so it cannot be merged.")
    before = adapted(input_ids=tokens, labels=tokens).logits.float().log_softmax(-1)
    was_tied = getattr(model.config, "tie_word_embeddings", False)
    _unshare(adapted)
    model.config.tie_word_embeddings = False
    merged = adapted.merge_and_unload(safe_merge=True)
    after = merged(input_ids=tokens, labels=tokens).logits.float().log_softmax(-1)
    if (before.exp() * (before - after)).sum(-1).mean() > _MOST_KL:
        raise Refusal(
            "the merged model does not answer as the adapter does. Serve it without merging."
        )
    head, embeddings = merged.get_output_embeddings(), merged.get_input_embeddings()
    if was_tied and head.weight.equal(embeddings.weight):
        head.weight, merged.config.tie_word_embeddings = embeddings.weight, True
    elif was_tied:
        merged._tied_weights_keys = merged.all_tied_weights_keys = {}
    ends = merged.generation_config.eos_token_id
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    merged.generation_config.eos_token_id = [e for e in dict.fromkeys(ends) if e is not None]
    merged.to(getattr(torch, saved_as)).save_pretrained(target)


def _keep_image_settings(adapter: Path, target: Path) -> None:
    """transformers prefers those in processor_config.json, which may have come from the base."""
    own, whole = adapter / "preprocessor_config.json", target / "processor_config.json"
    if own.exists() and whole.exists() and not (adapter / whole.name).exists():
        settings = json.loads(whole.read_bytes()) | {
            "image_processor": json.loads(own.read_bytes())
        }
        whole.write_text(json.dumps(settings))


def _unshare(model: Any) -> None:
    """Or a change to a tied head or a replicated layer would reach its twin too."""
    seen = set()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.data_ptr() in seen:
                setattr(module, name, torch.nn.Parameter(weight.clone()))
            seen.add(weight.data_ptr())


def _resize(model: Any, tensors: dict[str, Any], tokens: int) -> None:
    """To the size of the embeddings that the adapter was saved with."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    names = {f"{name}.weight" for name, module in model.named_modules() if module in ends}
    saved = [len(tensor) for key, tensor in tensors.items() if base_name_of(key) in names]
    size = saved[0] if saved else max(tokens, len(ends[0].weight))
    if size != len(ends[0].weight):
        torch.manual_seed(0)
        model.resize_token_embeddings(size)
