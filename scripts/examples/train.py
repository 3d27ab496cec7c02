"""Train one example adapter with PEFT: `train.py DATA.jsonl FOLDER`.

It prints the exact matches on the records in DATA-held-out.jsonl.
"""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 4

torch.manual_seed(0)
data, folder = map(Path, sys.argv[1:])
chats, held_out = (
    [json.loads(line)["messages"] for line in file.read_text("utf-8").splitlines()]
    for file in (data, data.with_stem(f"{data.stem}-held-out"))
)
tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")
config = LoraConfig(
    r=8, lora_alpha=16, target_modules=["q_proj", "v_proj", "o_proj"], task_type="CAUSAL_LM"
)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), config)


def prompt(chat):
    return tokenizer.apply_chat_template(chat[:-1], tokenize=False, add_generation_prompt=True)


def answer_loss(batch):
    answers = [tokenizer.encode(chat[-1]["content"] + tokenizer.eos_token) for chat in batch]
    rows = [tokenizer.encode(prompt(chat)) + ids for chat, ids in zip(batch, answers, strict=True)]
    longest = max(map(len, answers))
    labels = torch.tensor([[-100] * (longest - len(ids)) + ids for ids in answers])
    inputs = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
    logits = model(**inputs, logits_to_keep=longest + 1).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def exact_matches(batch):
    inputs = tokenizer([prompt(chat) for chat in batch], return_tensors="pt", padding=True)
    output = model.generate(**inputs, max_new_tokens=40, do_sample=False)
    texts = tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return sum(text == chat[-1]["content"] for text, chat in zip(texts, batch, strict=True))


starts = range(0, len(chats), BATCH)
weights = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = torch.optim.AdamW(weights)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, len(starts), pct_start=0.1)
for step, start in enumerate(starts):
    loss = answer_loss(chats[start : start + BATCH])
    loss.backward()
    torch.nn.utils.clip_grad_norm_(weights, 1.0)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    if step % 25 == 0:
        print(f"step {step}/{len(starts)}: loss {loss.item():.3f}", flush=True)

# bfloat16 halves the file. Round first, so that the score is that of the saved weights.
for weight in weights:
    weight.data = weight.data.bfloat16().float()
with model.disable_adapter():
    print(f"base: {exact_matches(held_out)} of {len(held_out)} exact")
print(f"{folder.name}: {exact_matches(held_out)} of {len(held_out)} exact")
model.bfloat16().save_pretrained(folder)
(folder / "README.md").unlink()
