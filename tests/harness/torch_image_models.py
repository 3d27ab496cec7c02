"""Make a tiny random model that reads images: `torch_image_models.py SMOLLM2 FOLDER MODEL_TYPE`.

FOLDER gets `model`, and these adapters from PEFT: `one` on all linear layers, `other`, which
differs from it only in the encoder, `eyes` on the encoder alone, `small`, which is `one` with a
processor of its own, and `normed`, which has trained a whole layer of the encoder too.
"""

import shutil
import sys
from pathlib import Path

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken

smollm2, folder, kind = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"initializer_range": 0.1}
TEXT = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TEXT |= {"max_position_embeddings": 1024}
EYES = SIZES | {"num_attention_heads": 2, "num_hidden_layers": 3}  # The converter wants three.
TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{{- 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>
{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"""
PLAIN = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def tokenizer_with(*tokens, **named):
    tokenizer = hf.AutoTokenizer.from_pretrained(smollm2, extra_special_tokens=named)
    added = [AddedToken(token, special=True, normalized=False) for token in tokens]
    tokenizer.add_tokens(added, special_tokens=True)
    return tokenizer


def idefics3():
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"
    tokenizer = tokenizer_with("<image>", *marks, *places)
    sizes = {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}}
    processor = hf.Idefics3Processor(hf.Idefics3ImageProcessor(**sizes), tokenizer, 4)
    config = {"vision_config": EYES | {"image_size": 64, "patch_size": 16}, "scale_factor": 2}
    config |= {"image_token_id": processor.image_token_id, "pad_token_id": 0}
    text = {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]}
    return processor, "<image>", text, config, {"longest_edge": 128}


def gemma3():
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer = tokenizer_with(**named, image_token="<image_soft_token>")
    images = hf.Gemma3ImageProcessor(size={"height": 112, "width": 112}, image_seq_length=4)
    processor = hf.Gemma3Processor(images, tokenizer, image_seq_length=4)
    config = {
        "vision_config": EYES | {"image_size": 112, "patch_size": 14, "vision_use_head": False}
    }
    config |= {"mm_tokens_per_image": 4, "image_token_index": tokenizer.image_token_id}
    config |= {"boi_token_index": tokenizer.boi_token_id, "eoi_token_index": tokenizer.eoi_token_id}
    text = {"query_pre_attn_scalar": 32, "sliding_window": 512}
    return processor, "<start_of_image>", text, config, None


def qwen3_vl():
    marks = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"
    tokenizer = tokenizer_with(*marks)
    given = PLAIN | {"patch_size": 16, "size": {"shortest_edge": 64**2, "longest_edge": 256**2}}
    videos = hf.Qwen3VLVideoProcessor(**given)
    processor = hf.Qwen3VLProcessor(hf.Qwen2VLImageProcessor(**given), tokenizer, videos)
    eyes = SIZES | {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
    config = {
        "vision_config": eyes | {"deepstack_visual_indexes": [1], "num_position_embeddings": 64}
    }
    names = "vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"
    config |= dict(zip(names, tokenizer.convert_tokens_to_ids(list(marks)), strict=True))
    rope = {"rope_type": "default", "rope_theta": 10000.0}
    text = {"rope_parameters": rope | {"mrope_section": [6, 5, 5], "mrope_interleaved": True}}
    return (
        processor,
        "".join(marks[:3]),
        text,
        config,
        {"shortest_edge": 64**2, "longest_edge": 128**2},
    )


def mistral3():
    tokenizer = tokenizer_with("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    images = hf.PixtralImageProcessor(size={"longest_edge": 196}, patch_size=14)
    processor = hf.PixtralProcessor(images, tokenizer, patch_size=14, spatial_merge_size=2)
    eyes = {"model_type": "pixtral", "head_dim": 32, "patch_size": 14, "hidden_act": "silu"}
    config = {"vision_config": EYES | eyes | {"image_size": 196}}
    config |= {"image_token_index": processor.image_token_id}
    text = {"model_type": "mistral", "sliding_window": None}
    return processor, "[IMG]", text, config, {"longest_edge": 112}


def adapter(name, **options):
    model = hf.AutoModelForImageTextToText.from_pretrained(folder / "model")
    options = {"target_modules": "all-linear", "exclude_modules": r".*patch_embed\..*"} | options
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, task_type="CAUSAL_LM", **options))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder / name)


torch.manual_seed(0)
processor, image, text, more, smaller = globals()[kind]()
tokenizer = processor.tokenizer
processor.chat_template = tokenizer.chat_template = TEMPLATE.replace("IMAGE", image)
size = len(tokenizer) if kind == "gemma3" else -(-len(tokenizer) // 64) * 64
ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
text = TEXT | text | ends | {"vocab_size": size, "pad_token_id": 0}
tied = {"tie_word_embeddings": kind == "gemma3"}
config = hf.AutoConfig.for_model(kind, text_config=text | tied, **more, **tied)
model = hf.AutoModelForImageTextToText.from_config(config)
for name, weight in model.named_parameters():  # Some connectors start as zeros.
    if "multi_modal_projector" in name or "connector" in name or "merger" in name:
        weight.data += 0.1 * torch.randn_like(weight)
# Or most steps are near a tie. A tied model would only repeat its last token.
model.get_output_embeddings().weight.data *= 3 if kind == "gemma3" else 5
model.save_pretrained(folder / "model")
processor.save_pretrained(folder / "model")

adapter("one")
adapter("eyes", target_modules=r".*(vision|visual).*\.(layers|blocks)\.\d\.\w+\.(qkv|v_proj)")
norm = next(n for n, m in model.named_modules() if "vis" in n and "Norm" in type(m).__name__)
adapter("normed", modules_to_save=[norm.removeprefix("model.")])

file = shutil.copytree(folder / "one", folder / "other") / "adapter_model.safetensors"
tensors = load_file(file)
for key in (key for key in tensors if "vis" in key and "lora_B" in key):
    tensors[key] = 0.1 * torch.randn_like(tensors[key])
save_file(tensors, file)

shutil.copytree(folder / "one", folder / "small")
if smaller:
    hf.AutoImageProcessor.from_pretrained(folder / "model", size=smaller).save_pretrained(
        folder / "small"
    )
