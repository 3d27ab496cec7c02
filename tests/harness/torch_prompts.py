"""transformers' tokens for chats, with the control tokens in their texts read as text.

Standard input lists cases, each with a tokenizer's `folder`, a `template`, `markers` and `chats`.
A case may have tokens to add, `special` and `added`, and a folder to `save` the result in.
"""

import json
import re
import sys

from tokenizers import AddedToken
from transformers import AutoTokenizer


def tokens_of(chat, case, tokenizer):
    stand_ins, text = dict(enumerate(case["markers"], 0xE000)), json.dumps(chat)
    for code, marker in stand_ins.items():
        text = text.replace(marker, chr(code))
    chat = json.loads(text)
    for call in (call for message in chat["messages"] for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    options = {"chat_template": case["template"], "add_generation_prompt": True, "tokenize": False}
    whole = tokenizer.apply_chat_template(chat["messages"], tools=chat.get("tools"), **options)
    added, tokens = tokenizer.get_added_vocab(), []
    for piece in re.split(f"({'|'.join(map(re.escape, added))})", whole):
        options = {"add_special_tokens": False, "split_special_tokens": piece not in added}
        tokens += tokenizer.encode(piece.translate(stand_ins), **options)
    return tokens


results = []
for case in json.load(sys.stdin):
    tokenizer = AutoTokenizer.from_pretrained(case["folder"])
    special = [AddedToken(t, special=True, normalized=False) for t in case.get("special", ())]
    tokenizer.add_tokens(special, True)
    tokenizer.add_tokens([AddedToken(t, normalized=False) for t in case.get("added", ())])
    if "save" in case:
        tokenizer.eos_token = case["special"][0]
        tokenizer.save_pretrained(case["save"])
    results.append([tokens_of(chat, case, tokenizer) for chat in case["chats"]])
print(json.dumps(results))
