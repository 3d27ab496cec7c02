"""Greedy answers by transformers with PEFT, in float32.

Standard input lists cases, each with `base`, `adapter` (a folder, or null), `prompt` and `tokens`.
An answer stops short of the first step whose top two tokens are near a tie, where rounding alone
could decide. If that leaves too little, the prompt is made longer.
"""

import json
import sys
from functools import lru_cache
from pathlib import Path

import torch
from peft import PeftModel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

NEAR_TIE = 0.02


@lru_cache(maxsize=1)
def load(base, adapter):
    has_eyes = AutoConfig.from_pretrained(base).model_type in ("mistral3", "qwen3_vl")
    loader = AutoModelForImageTextToText if has_eyes else AutoModelForCausalLM
    model = loader.from_pretrained(base, dtype=torch.float32)
    has_own = adapter and Path(adapter, "tokenizer.json").exists()
    tokenizer = AutoTokenizer.from_pretrained(adapter if has_own else base)
    if len(tokenizer) > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(len(tokenizer))
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval(), tokenizer


def answer(base, adapter, prompt, tokens):
    model, tokenizer = load(base, adapter)
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    steps = model.generate(
        **inputs,
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids, logprobs = [], []
    for logits in steps.logits:
        top = logits[0].log_softmax(-1).topk(2)
        if top.values[0] - top.values[1] < NEAR_TIE:
            break
        if "\ufffd" in tokenizer.decode(top.indices[:1]):
            break  # llama-server gives no logprob for part of a character.
        ids.append(int(top.indices[0]))
        logprobs.append(float(top.values[0]))
    if len(ids) < 4 and len(prompt) < 100:
        return answer(base, adapter, f"{prompt} Please.", tokens)
    text = tokenizer.decode(ids, skip_special_tokens=True)
    return {
        "prompt": prompt,
        "text": text,
        "ids": ids,
        "logprobs": logprobs,
        "prompt_ids": inputs["input_ids"][0].tolist(),
        "prompt_tokens": inputs["input_ids"].shape[1],
    }


print(json.dumps([answer(**case) for case in json.load(sys.stdin)]))
