"""transformers with PEFT on an image at a time: `SCRIPT PORT MODEL ADAPTERS DTYPE`."""

import base64
import io
import json
import sys

import transformers
from aiohttp import web
from peft import PeftModel
from PIL import Image

port, folder, adapters, dtype = sys.argv[1:]
processor = transformers.AutoProcessor.from_pretrained(folder, size={"longest_edge": 512})
model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
(name, path), *others = json.loads(adapters).items()
model = PeftModel.from_pretrained(model, path, adapter_name=name)
for name, path in others:
    model.load_adapter(path, adapter_name=name)


async def health(_):
    return web.Response()


async def complete(request):
    body = await request.json()
    model.set_adapter(body["model"])
    image, text = body["messages"][0]["content"]
    file = io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2]))
    chat = [{"role": "user", "content": [{"type": "image", "image": Image.open(file)}, text]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    inputs = processor.apply_chat_template(chat, return_tensors="pt", **options)
    assert inputs["pixel_values"].shape[1] == 1, "it must read one tile, as okazu does"
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), body["max_tokens"])
    [tokens] = model.generate(**inputs.to(model.dtype), do_sample=False, **lengths)
    written = len(tokens) - inputs["input_ids"].shape[1]
    return web.json_response({"usage": {"completion_tokens": written}})


app = web.Application()
app.add_routes([web.get("/health", health), web.post("/v1/chat/completions", complete)])
web.run_app(app, host="127.0.0.1", port=int(port))
