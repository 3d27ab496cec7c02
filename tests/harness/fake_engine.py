"""Stands in for llama-server, to inject faults and to test scheduling.

It answers with the name of the adapter's entry, then the prompt's last 20 characters, then dots up
to max_tokens. FAKE_TOKEN_SECONDS is the time of a token. The prompt "hang" is never answered, and
one with "die" ends the process. So does any use of an adapter whose path holds FAKE_BAD_ADAPTER.
"""

import asyncio
import csv
import json
import os
import sys
from pathlib import Path

import uvloop
from aiohttp import web

FLAGS = dict(zip(sys.argv, sys.argv[1:], strict=False))
ADAPTERS = next(csv.reader([FLAGS.get("--lora", "")]))
SECONDS = float(os.environ.get("FAKE_TOKEN_SECONDS", 0))


def event(chat, text, reason=None, **fields):
    choice = {"delta": {"content": text}} if chat else {"text": text}
    chunk = {"choices": [choice | {"finish_reason": reason}], **fields}
    return f"data: {json.dumps(chunk)}\n\n".encode()


async def complete(request):
    body = await request.json()
    chat = "messages" in body
    prompt = str(body["messages"][-1]["content"] if chat else body["prompt"])
    used = [ADAPTERS[each["id"]] for each in body.get("lora", ()) if each["scale"]]
    if prompt == "die" or any(os.environ.get("FAKE_BAD_ADAPTER", "\0") in path for path in used):
        print("error: the adapter kernel failed", flush=True)
        os._exit(1)
    if prompt == "hang":
        await asyncio.Event().wait()
    count = body.get("max_tokens", 2)
    name = ":".join(Path(used[0]).parts[-3:-1]) if used else "base"
    events = [event(chat, f"{name} "), event(chat, prompt[-20:]), *[event(chat, ".")] * count][
        :count
    ]
    usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": count}
    reply, loop = web.StreamResponse(), asyncio.get_running_loop()
    await reply.prepare(request)
    began = loop.time()
    for index, each in enumerate(events, 1):
        await asyncio.sleep(began + index * SECONDS - loop.time())
        await reply.write(each)
    await reply.write_eof(event(chat, "", "length", usage=usage))
    return reply


async def health(_):
    return web.Response()


app = web.Application()
app.add_routes([web.get("/health", health), web.post("/v1/{route:.*}", complete)])
options = {"handler_cancellation": True, "access_log": None, "print": None, "backlog": 1024}
web.run_app(
    app, path=FLAGS["--host"], loop=uvloop.new_event_loop(), shutdown_timeout=0.1, **options
)
