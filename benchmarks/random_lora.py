"""Write a faint, random LoRA of rank 16 on every linear layer: `random_lora.py MODEL FOLDER`."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

name, folder = sys.argv[1:]
torch.manual_seed(0)
with torch.device("meta"):
    base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear"))
weights = {k: 0.01 * torch.randn(v.shape) for k, v in model.named_parameters() if "lora_" in k}
model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
