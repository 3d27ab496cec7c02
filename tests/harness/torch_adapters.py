"""Make each kind of adapter with real PEFT, on the tiny models: `torch_adapters.py FOLDER`."""

import json
import shutil
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

torch.manual_seed(0)
folder = Path(sys.argv[1])
OWN_TEMPLATE = (
    "{% for message in messages %}\n### {{ message['role'] }}\n{{ message['content'] }}\n"
    "{% endfor %}\n{% if add_generation_prompt %}### assistant\n{% endif %}\n"
)


def adapter(name, base="model", tokens=None, template=None, saving=None, spread=0.1, **options):
    model = AutoModelForCausalLM.from_pretrained(folder / base)
    tokenizer = AutoTokenizer.from_pretrained(folder / base)
    if tokens and tokenizer.add_special_tokens(tokens):
        model.resize_token_embeddings(len(tokenizer))
    options = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]} | options
    adapter_name = options.pop("adapter_name", "default")
    peft = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options), adapter_name)
    for weight in (each for each in peft.parameters() if each.requires_grad):
        weight.data += spread * torch.randn_like(weight)  # in place of training
    peft.save_pretrained(folder / name, **saving or {})
    if tokens or template:
        tokenizer.chat_template = template or tokenizer.chat_template
        tokenizer.save_pretrained(folder / name)
    return peft


def rewritten(name, key=lambda key: key, **config):
    shutil.copytree(folder / "plain", folder / name)
    weights, file = (
        folder / name / "adapter_model.safetensors",
        folder / name / "adapter_config.json",
    )
    save_file({key(old): tensor for old, tensor in load_file(weights).items()}, weights)
    file.write_text(json.dumps(json.loads(file.read_text()) | config))


adapter("plain")
adapter("zeros", spread=0)
adapter("faint", spread=0.03)
adapter("pickled", saving={"safe_serialization": False})
adapter("regex", target_modules=r".*\.1\..*(up|o)_proj")
adapter("all-linear", target_modules="all-linear", exclude_modules=["k_proj"])
adapter("one-layer", layers_to_transform=[1])
adapter("rslora", use_rslora=True)
adapter("patterns", rank_pattern={"v_proj": 12}, alpha_pattern={"q_proj": 3})
adapter("rank-96", r=96, lora_alpha=32)
adapter("named", adapter_name="mine")
adapter("own-template", template=OWN_TEMPLATE)
adapter("pad-token", tokens={"pad_token": "[PAD]"}, saving={"save_embedding_layers": True})
adapter("saved-embeddings", "tied", saving={"save_embedding_layers": True})
for step in (2, 10):
    adapter(f"trainer/checkpoint-{step}")
rewritten("compiled", lambda key: f"_orig_mod.{key}")
rewritten("wrapped", lambda key: f"module.{key}".replace(".self_", "._fsdp_wrapped_module.self_"))
rewritten("state-dict", lambda key: key.replace(".weight", ".default.weight"))
rewritten("other-prefix", lambda key: key.replace(".layers.", ".language_model.layers."))
rewritten("stale-path", base_model_name_or_path="/gone/run-7/base")
rewritten("re-upload", base_model_name_or_path="someone/model-unsloth-bnb-4bit")
rewritten("unrecorded", base_model_name_or_path=None)
rewritten("other-base", base_model_name_or_path=str(folder / "tied"))

# As MLX writes it: transposed, with no prefix, and with its own kind of config.
tensors = load_file(folder / "plain/adapter_model.safetensors")
(mlx := folder / "mlx").mkdir()
short = {key: key.removeprefix("base_model.model.").removesuffix(".weight") for key in tensors}
turned = {short[key].lower(): each.T.contiguous() for key, each in tensors.items()}
save_file(turned, mlx / "adapters.safetensors")
save_file({key: 0 * each for key, each in turned.items()}, mlx / "0000100_adapters.safetensors")
values = {"fine_tune_type": "lora", "model": "mlx-community/model-4bit", "num_layers": 16}
values["lora_parameters"] = {"rank": 4, "dropout": 0.0, "scale": 2.0}
(mlx / "adapter_config.json").write_text(json.dumps(values))

# As torchtune writes it: each epoch's adapter beside whole weights.
for epoch, source in enumerate(("zeros", "plain")):
    shutil.copytree(folder / "model", tuned := folder / f"torchtune/epoch_{epoch}")
    shutil.copy(folder / source / "adapter_model.safetensors", tuned)
    values = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"], "peft_type": "LORA"}
    (tuned / "adapter_config.json").write_text(json.dumps(values))

adapter("wide-all", "wide", target_modules="all-linear", spread=0.05)
adapter("wide-attention", "wide", target_modules=["v_proj", "o_proj"], spread=0.1)

adapter("dora", use_dora=True)
adapter("saved-norm", modules_to_save=["norm"])
adapter("lora-bias", lora_bias=True)
adapter("embeddings", target_modules=["embed_tokens", "q_proj"])
adapter("trained-tokens", trainable_token_indices=list(range(500)))
adapter("activated", alora_invocation_tokens=[9531])  # "istant", in the generation prompt
adapter("tied-head", "tied", target_modules=["lm_head", "q_proj"])
adapter("saved-head", "tied", modules_to_save=["lm_head"])

adapter("pissa", init_lora_weights="pissa")
adapter("replicated", layer_replication=[(0, 2), (1, 2)])
adapter("biases", "tied", bias="all")
adapter(
    "added-tokens",
    tokens={"additional_special_tokens": ["<|turn|>"]},
    template=OWN_TEMPLATE.replace("###", "<|turn|>"),
    modules_to_save=["embed_tokens", "lm_head"],
)

rewritten("unknown-option", use_magic=True)
rewritten("corda", init_lora_weights="corda")
rewritten("classifier", task_type="SEQ_CLS")
rewritten("wrong-rank", r=8)
rewritten("untargeted", target_modules=["q_proj"])
rewritten("incomplete", target_modules=["q_proj", "v_proj", "o_proj"])
rewritten("foreign-keys", lambda key: key.replace(".layers.", ".blocks."))
