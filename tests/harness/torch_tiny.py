"""Make tiny random-weight models: `torch_tiny.py TOKENIZER FOLDER NAME...`."""

import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GATED = {"intermediate_size": 128, "num_key_value_heads": 1}
# Rows of 256 weights, as K-quants need, and so small that rounding moves the output only a little.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
WIDE |= {"initializer_range": 0.03, "max_position_embeddings": 512}
MODELS = {
    "model": ("llama", GATED),
    "tied": ("llama", GATED | {"tie_word_embeddings": True, "attention_bias": True}),
    "wide": ("llama", WIDE),
    "phi": ("phi", {"intermediate_size": 256}),
    "qwen": ("qwen2", GATED),
    "mistral": ("mistral", GATED),
    "opt": ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.3}),
    "falcon": ("falcon", {"num_kv_heads": 1}),
    "starcoder": ("gpt_bigcode", {"n_inner": 256}),
}

tokenizer, folder = map(Path, sys.argv[1:3])
for name in sys.argv[3:]:
    torch.manual_seed(0)
    kind, own = MODELS[name]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | own))
    if not model.config.tie_word_embeddings:
        # Spread the logits, or most steps of a random model are near a tie.
        model.lm_head.weight.data *= 4
    model.save_pretrained(folder / name)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer / file, folder / name / file)
