"""transformers with PEFT on chats with an image, one at a time: `SCRIPT PORT MODEL ADAPTERS`."""

import json
import sys

import torch
import transformers
from aiohttp import web
from peft import PeftModel

port, folder, adapters = sys.argv[1:]
processor = transformers.AutoProcessor.from_pretrained(folder, size={"longest_edge": 512})
model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
(name, path), *others = json.loads(adapters).items()
model = PeftModel.from_pretrained(model, path, adapter_name=name)
for name, path in others:
    model.load_adapter(path, adapter_name=name)


async def health(_):
    return web.Response()


async def complete(request):
    body = await request.json()
    model.set_adapter(body["model"])
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    inputs = processor.apply_chat_template(body["messages"], return_tensors="pt", **options)
    assert inputs["pixel_values"].shape[1] == 1, "it must read one tile, as okazu does"
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), body["max_tokens"])
    [tokens] = model.generate(**inputs, do_sample=False, **lengths)
    written = len(tokens) - inputs["input_ids"].shape[1]
    return web.json_response({"usage": {"completion_tokens": written}})


app = web.Application()
app.add_routes([web.get("/health", health), web.post("/v1/chat/completions", complete)])
web.run_app(app, host="127.0.0.1", port=int(port))
