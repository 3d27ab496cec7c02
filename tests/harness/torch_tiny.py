"""Make tiny random-weight models, and adapters by real PEFT: `torch_tiny.py TOKENIZER FOLDER`."""

import copy
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
tokenizer, folder = AutoTokenizer.from_pretrained(sys.argv[1]), Path(sys.argv[2])
config = LlamaConfig(
    vocab_size=len(tokenizer),
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    max_position_embeddings=256,
    initializer_range=0.3,
    bos_token_id=tokenizer.bos_token_id,
    eos_token_id=tokenizer.eos_token_id,
)
model = LlamaForCausalLM(config)
# Spread the logits, or most steps of a random model are near a tie.
model.lm_head.weight.data *= 4
model.save_pretrained(folder / "model")
tokenizer.save_pretrained(folder / "model")


def adapter(name, as_safetensors=True, **options):
    options = {"r": 4, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]} | options
    lora = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    peft = get_peft_model(copy.deepcopy(model), lora)
    peft.save_pretrained(folder / name, safe_serialization=as_safetensors)


adapter("plain")
adapter("pickled", as_safetensors=False)
adapter("all-linear", target_modules="all-linear")
adapter("rslora", use_rslora=True)
adapter("patterns", rank_pattern={"v_proj": 12}, alpha_pattern={"q_proj": 3})
adapter("dora", use_dora=True)
adapter("saved-norm", modules_to_save=["norm"])

# As saved from a model under torch.compile.
(folder / "compiled").mkdir()
(folder / "compiled/adapter_config.json").hardlink_to(folder / "plain/adapter_config.json")
tensors = load_file(folder / "plain/adapter_model.safetensors")
renamed = {f"_orig_mod.{key}": tensor for key, tensor in tensors.items()}
save_file(renamed, folder / "compiled/adapter_model.safetensors")
