"""Write a faint, random LoRA of rank 16 on each linear layer: `random_lora.py MODEL FOLDER KIND`.

KIND is plain, output, tokens, copies, images, or head-N for N labels.
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

name, folder, kind = sys.argv[1:]
torch.manual_seed(0)
config, options = AutoConfig.from_pretrained(name), {"target_modules": "all-linear"}
if kind == "output":
    options["target_modules"] = r".*(_proj|embed_tokens|lm_head)"
elif kind == "copies":
    options["modules_to_save"] = ["embed_tokens", "lm_head"]
elif kind == "tokens":
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens([f"<own {index}>" for index in range(8)])
    tokenizer.save_pretrained(folder)
    options["trainable_token_indices"] = list(range(config.vocab_size, len(tokenizer)))
    config.vocab_size = len(tokenizer)
elif kind not in ("plain", "images"):
    config.num_labels, options["task_type"] = int(kind.removeprefix("head-")), "SEQ_CLS"
with torch.device("meta"):
    auto = AutoModelForSequenceClassification if "task_type" in options else AutoModelForCausalLM
    auto = AutoModelForImageTextToText if kind == "images" else auto
    model = get_peft_model(auto.from_config(config), LoraConfig(r=16, **options))
weights = {
    key: (0.01 * torch.randn(tensor.shape)).to(tensor.dtype)
    for key, tensor in model.named_parameters()
    if tensor.requires_grad
}
model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
