"""Make tiny random models of the families: `torch_families.py SMOLLM2 LLAMA_CPP FOLDER`.

Standard input has the cases of families.py, as JSON. Each model gets two adapters: NAME-noisy from
PEFT on all its linear layers, and NAME-foreign, which is the same as another trainer names it.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

smollm2, llama, folder = map(Path, sys.argv[1:])
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TEXT = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TEXT |= {"max_position_embeddings": 1024, "initializer_range": 0.1}
QWEN_EYES = {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
EYES = {
    "gemma3": {"num_attention_heads": 2, "image_size": 28, "patch_size": 14},
    "mistral3": {"model_type": "pixtral", "num_attention_heads": 2, "head_dim": 32},
    "qwen3_5": QWEN_EYES,
    "qwen3_vl": QWEN_EYES,
}
IMAGE_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def tokenizer_of(case):
    if case["vocabulary"]:
        file = f"ggml-vocab-{case['vocabulary']}.gguf"
        tokenizer = AutoTokenizer.from_pretrained(llama / "models", gguf_file=file)
    else:
        tokenizer = AutoTokenizer.from_pretrained(smollm2)
    special = [case["end"], *case["special"].split(), *IMAGE_TOKENS]
    tokenizer.add_tokens([AddedToken(t, special=True, normalized=False) for t in special], True)
    tokenizer.add_tokens([AddedToken(t, normalized=False) for t in case["added"].split()])
    tokenizer.eos_token = case["end"]
    tokenizer.chat_template = (llama / f"models/templates/{case['template']}.jinja").read_text()
    return tokenizer


def model_of(case, tokenizer):
    kind, ids = case["model_type"], tokenizer.convert_tokens_to_ids
    ends = [tokenizer.eos_token_id, *([ids("<|call|>")] if kind == "gpt_oss" else [])]
    # Most checkpoints pad their vocabulary. llama.cpp takes that of Gemma only with its own kind.
    size = len(tokenizer) if kind == "gemma3" else -(-len(tokenizer) // 64) * 64
    text = TEXT | case["config"] | {"vocab_size": size}
    text |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": ends, "pad_token_id": 0}
    if kind not in EYES:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **text))
    text |= {"model_type": "mistral"} if kind == "mistral3" else {}
    more = {"mm_tokens_per_image": 4} if kind == "gemma3" else {"tie_word_embeddings": False}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=SIZES | EYES[kind], **more)
    return transformers.AutoModelForImageTextToText.from_config(config)


def one_pair_for_each_expert(tensors, count):
    """As PEFT saved them under transformers 4."""
    for key in [key for key in tensors if ".experts." in key and ".lora_A." in key]:
        a, b = tensors.pop(key), tensors.pop(key.replace(".lora_A.", ".lora_B."))
        a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
        parts = {"down_proj": (a, b)}
        if ".base_layer." in key:
            halves = zip(a.chunk(2, 1), b.chunk(2, 1), (slice(4), slice(4, 8)), strict=True)
            pairs = [(down, up[..., ranks]) for down, up, ranks in halves]
            parts = dict(zip(("gate_proj", "up_proj"), pairs, strict=True))
        for name, stacks in parts.items():
            for side, stack in zip("AB", stacks, strict=True):
                for index, each in enumerate(stack):
                    module = f"{key.partition('.experts.')[0]}.experts.{index}.{name}"
                    tensors[f"{module}.lora_{side}.weight"] = each.clone().contiguous()


def write_adapters(name, kind):
    has_eyes = kind in EYES and kind != "qwen3_5"
    loader = transformers.AutoModelForImageTextToText if has_eyes else AutoModelForCausalLM
    more = {"target_parameters": ["gate_up_proj", "down_proj"]} if kind == "gpt_oss" else {}
    config = LoraConfig(
        r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM", **more
    )
    model = get_peft_model(loader.from_pretrained(folder / name), config)
    for key, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
        if kind == "qwen3_moe" and "experts.base_layer.lora_B" in key:
            # Each half has four ranks of its own, so that the old layout can hold the same.
            halves = weight.data.view(2, -1, 2, 4, 4)
            halves[0, :, 1], halves[1, :, 0] = 0, 0
    model.save_pretrained(noisy := folder / f"{name}-noisy")
    foreign = shutil.copytree(noisy, folder / f"{name}-foreign")
    tensors = load_file(noisy / "adapter_model.safetensors")
    values = json.loads((noisy / "adapter_config.json").read_text())
    prefix = "model.language_model" if kind == "qwen3_5" else "language_model.model"
    if kind == "qwen3_moe":
        one_pair_for_each_expert(tensors, 4)
        targets = [f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")]
        values = {
            "peft_type": "LORA",
            "r": 4,
            "lora_alpha": 8,
            "target_modules": [*targets, "gate"],
        }
    elif kind in EYES:
        old = r"(?<=base_model\.model\.)model\.(language_model\.)?(?=layers)"
        tensors = {re.sub(old, f"{prefix}.", key): each for key, each in tensors.items()}
        values["target_modules"] = r".*language_model.*_(proj|proj_\w+)"
    save_file(tensors, foreign / "adapter_model.safetensors")
    (foreign / "adapter_config.json").write_text(json.dumps(values))


for name, case in json.load(sys.stdin).items():
    torch.manual_seed(0)
    tokenizer = tokenizer_of(case)
    model = model_of(case, tokenizer)
    # Spread the logits, or most steps of a random model are near a tie.
    model.get_output_embeddings().weight.data *= 5
    model.save_pretrained(folder / name)
    tokenizer.save_pretrained(folder / name)
    write_adapters(name, case["model_type"])
