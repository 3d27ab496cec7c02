"""What transformers with PEFT gives to a text's tokens, or with a head, to its labels.

Standard input lists cases, each with `base`, `adapter` (a folder, or null) and `text`. With
`labels`, the text is a user's message, and each label gets its chance where no other text may come.
"""

import json
import sys
from functools import lru_cache
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer


@lru_cache(maxsize=1)
def load(base, adapter):
    tensors = load_file(Path(adapter, "adapter_model.safetensors")) if adapter else {}
    has_own = adapter and Path(adapter, "tokenizer.json").exists()
    tokenizer = AutoTokenizer.from_pretrained(adapter if has_own else base)
    if (head := tensors.get("base_model.model.score.weight")) is not None:
        model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=len(head))
    else:
        model = AutoModelForCausalLM.from_pretrained(base)
    if len(tokenizer) > model.config.vocab_size:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = PeftModel.from_pretrained(model.float(), adapter) if adapter else model.float()
    return model.eval(), tokenizer


def chance(model, prompt, own, others):
    logits, found = model(torch.tensor([prompt + own])).logits[0, len(prompt) - 1 :], 1.0
    for depth, token in enumerate(own):
        ids = sorted({each[depth] for each in others if each[:depth] == own[:depth]})
        found *= float(logits[depth, ids].softmax(-1)[ids.index(token)])
    return found


@torch.no_grad()
def scored(base, adapter, text, labels=None):
    model, tokenizer = load(base, adapter)
    if labels:
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        answers = [tokenizer.encode(label + tokenizer.eos_token) for label in labels]
        return [chance(model, prompt, each, answers) for each in answers]
    tokens = tokenizer.encode(text)
    logits = model(torch.tensor([tokens])).logits[0]
    if logits.dim() == 1:
        return logits.softmax(-1).tolist()
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()


print(json.dumps([scored(**case) for case in json.load(sys.stdin)]))
