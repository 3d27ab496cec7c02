"""Make each kind of adapter with real PEFT, on the tiny models: `torch_adapters.py FOLDER`."""

import json
import shutil
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

torch.manual_seed(0)
folder = Path(sys.argv[1])
OWN_TEMPLATE = (
    "{% for message in messages %}\n### {{ message['role'] }}\n{{ message['content'] }}\n"
    "{% endfor %}\n{% if add_generation_prompt %}### assistant\n{% endif %}\n"
)


def adapter(name, base="model", tokens=None, template=None, saving=None, spread=0.1, **options):
    if labels := options.pop("labels", None):
        model = AutoModelForSequenceClassification.from_pretrained(folder / base, num_labels=labels)
        model.score.weight.data *= 0.3
    else:
        model = AutoModelForCausalLM.from_pretrained(folder / base)
    tokenizer = AutoTokenizer.from_pretrained(folder / base)
    if tokens and tokenizer.add_special_tokens(tokens):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    options = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]} | options
    adapter_name = options.pop("adapter_name", "default")
    config = LoraConfig(task_type="SEQ_CLS" if labels else "CAUSAL_LM", **options)
    peft = get_peft_model(model, config, adapter_name)
    for weight in (each for each in peft.parameters() if each.requires_grad):
        weight.data += spread * torch.randn_like(weight)  # in place of training
    peft.save_pretrained(folder / name, **saving or {})
    if tokens or template:
        tokenizer.chat_template = template or tokenizer.chat_template
        tokenizer.save_pretrained(folder / name)
    return peft


def rewritten(name, key=lambda key: key, source="plain", **config):
    shutil.copytree(folder / source, folder / name)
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

adapter("output-layer", target_modules=["lm_head", "q_proj"])
adapter("few-tokens", trainable_token_indices={"embed_tokens": [19556, 28], "lm_head": [665, 28]})
BOTH = ["embed_tokens", "lm_head"]
adapter("tied-both", "tied", target_modules=["q_proj", *BOTH], ensure_weight_tying=True)
adapter("tied-tokens", "tied", trainable_token_indices=[19556, 665, 28])
adapter("saved-tied", "tied", modules_to_save=["embed_tokens"], ensure_weight_tying=True)
WORDS = {"eos_token": "<|done|>", "additional_special_tokens": ["<fruit>", "<tool>"]}
adapter("added-words", tokens=WORDS, target_modules=["q_proj", *BOTH])
UNSAVED = {"save_embedding_layers": False}
adapter(
    "added-trained", "tied", WORDS, saving=UNSAVED, trainable_token_indices=[49152, 49153, 49154]
)
adapter("wide-ends", "wide", WORDS, modules_to_save=BOTH, spread=0.01)
for count in (1, 3, 7):
    adapter(f"head-{count}", labels=count)
(folder / "head-3/config.json").write_text('{"id2label": {"0": "red", "1": "green", "2": "blue"}}')
adapter("head-tied", "tied", labels=2)
adapter("head-wide", "wide", labels=4, spread=0.03)
adapter("head-padded", tokens={"pad_token": "[PAD]"}, labels=5, modules_to_save=["embed_tokens"])
adapter("olora", init_lora_weights="olora", use_rslora=True, rank_pattern={"v_proj": 6})
adapter("pissa-fast", init_lora_weights="pissa_niter_4")

# As Tinker writes it: its own name for the output layer, which its config does not list.
adapter("all-and-output", target_modules=r".*(_proj|lm_head)", saving=UNSAVED)
rewritten(
    "tinker",
    lambda key: key.replace("lm_head", "model.unembed_tokens"),
    "all-and-output",
    target_modules="all-linear",
)

rewritten("unknown-option", use_magic=True)
rewritten("corda", init_lora_weights="corda")
rewritten("classifier", task_type="SEQ_CLS")
rewritten("wrong-rank", r=8)
rewritten("untargeted", target_modules=["q_proj"])
rewritten("incomplete", target_modules=["q_proj", "v_proj", "o_proj"])
rewritten("foreign-keys", lambda key: key.replace(".layers.", ".blocks."))
