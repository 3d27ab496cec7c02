"""A transformers pipeline with PEFT, a request at a time: `SCRIPT PORT MODEL ADAPTERS`."""

import json
import sys

import transformers
from aiohttp import web

port, model, adapters = sys.argv[1:]
pipeline = transformers.pipeline("text-generation", model)
for name, path in json.loads(adapters).items():
    pipeline.model.load_adapter(path, adapter_name=name)


async def health(_):
    return web.Response()


async def complete(request):
    body = await request.json()
    pipeline.model.set_adapter(body["model"])
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), body["max_tokens"])
    [reply] = pipeline(body["prompt"], do_sample=False, return_tensors=True, **lengths)
    prompt, tokens = len(pipeline.tokenizer.encode(body["prompt"])), reply["generated_token_ids"]
    usage = {"prompt_tokens": prompt, "completion_tokens": len(tokens) - prompt}
    choice = {"text": pipeline.tokenizer.decode(tokens[prompt:]), "finish_reason": "length"}
    return web.Response(text=f"data: {json.dumps({'choices': [choice], 'usage': usage})}\n\n")


app = web.Application()
app.add_routes([web.get("/health", health), web.post("/v1/completions", complete)])
web.run_app(app, host="127.0.0.1", port=int(port))
