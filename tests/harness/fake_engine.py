"""Stands in for llama-server, to inject faults and to test scheduling.

It answers with the name of the adapter's entry, then the prompt's last 20 characters, then dots up
to max_tokens. Each word of a prompt is a token. The prompt "hang" is never answered, "grow" also
takes 100 MB, and "die" ends the process. "cached?" is answered with whether it may use its cache.
A chat's "think" gets two tokens of reasoning first. With a schema, the answer is the
prompt itself. With tools, it calls the first for Oslo; after a result it answers, or calls the last
if it must call one. If the user has lines such as `CALL NAME {"a": 1}`, it makes those calls in
turn, and then answers with all their results. These variables change it:

- FAKE_TOKEN_SECONDS is the time of a token.
- The file FAKE_HANG_MARK appears once it hangs.
- Any use of an adapter whose path holds FAKE_BAD_ADAPTER ends the process.
- It does not start with an adapter whose path holds FAKE_UNREADABLE.
- An adapter whose path holds FAKE_IDLE_ADAPTER gives exactly the base's text and logprobs.
- With FAKE_RENDERS, it lacks our patch for a chat's tokens and the penalties.
- With FAKE_PATCHED, it has our patch: it loads and unloads adapters, and reports that it can mix
  all but those whose path holds "experts".

It speaks HTTP by itself, because importing a server library would be most of its start.
"""

import asyncio
import csv
import json
import math
import os
import random
import re
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import uvloop

FLAGS = dict(zip(sys.argv, sys.argv[1:], strict=False))
ADAPTERS = next(csv.reader([FLAGS.get("--lora", "")]))
CONTEXT = int(FLAGS.get("--kv-unified-per-slot", 2048))
SECONDS = float(os.environ.get("FAKE_TOKEN_SECONDS", 0))
VOCABULARY = 1000
PATCHED = "FAKE_PATCHED" in os.environ and "--props" in sys.argv


class Refused(Exception):
    pass


def token_id(text):
    return zlib.crc32(text.encode()) % VOCABULARY


def tokenize(prompt):
    return prompt if isinstance(prompt, list) else [token_id(word) for word in prompt.split()]


def weights_of(body):
    """With no list, llama-server applies every adapter at once."""
    chosen = body.get("lora", [{"id": index, "scale": 1} for index in range(len(ADAPTERS))])
    used = [ADAPTERS[each["id"]] for each in chosen if each["scale"]]
    if None in used:
        raise Refused("No LoRA adapter is loaded with that id")
    if any(os.environ.get("FAKE_BAD_ADAPTER", "\0") in path for path in used):
        die()
    used = [path for path in used if os.environ.get("FAKE_IDLE_ADAPTER", "\0") not in path]
    return "+".join(":".join(path.split("/")[-3:-1]) for path in used) or "base"


def card(index):
    path = ADAPTERS[index]
    activated = {"alora_invocation_tokens": [1]} if "activated" in path else {}
    return {"id": index} | activated | ({"per_sequence": "experts" not in path} if PATCHED else {})


def load(path):
    if os.environ.get("FAKE_BAD_ADAPTER", "\0") in path:
        raise Refused(f"Failed to load the LoRA adapter {path}")
    index = [*ADAPTERS, None].index(None)
    ADAPTERS[index : index + 1] = [path]
    return card(index)


def die():
    print("error: the adapter kernel failed", flush=True)
    os._exit(1)


def logprobs(text, seed, count):
    """The token is the likeliest. Each one after it has half of the chance that is left."""
    chance = random.Random(seed).uniform(0.4, 0.9)
    texts = [text, *(f"<{rank}>" for rank in range(1, count))]
    chances = [chance, *((1 - chance) / 2**rank for rank in range(1, count))]
    top = [
        {"id": token_id(each), "token": each, "bytes": [*each.encode()], "logprob": math.log(p)}
        for each, p in zip(texts, chances, strict=True)
    ]
    return {"content": [top[0] | {"top_logprobs": top}]}


def until_stop(pieces, stops):
    """The pieces that come before any stop string, and whether there was one."""
    whole = "".join(pieces)
    left = min((whole.find(stop) for stop in stops if stop in whole), default=None)
    if left is None:
        return pieces, False
    kept = []
    for piece in pieces:
        kept.append(piece[:left])
        if (left := left - len(piece)) < 0:
            break
    return kept, True


def chunk(chat, text, reason=None, report=None, part="content", **fields):
    choice = {"delta": {part: text}} if chat else {"text": text}
    event = {"choices": [choice | {"logprobs": report, "finish_reason": reason}], **fields}
    data = f"data: {json.dumps(event)}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(data), data)


def head(status, kind, framing):
    lines = [f"HTTP/1.1 {status} -", f"Content-Type: {kind}", framing, "Connection: close"]
    return ("\r\n".join(lines) + "\r\n\r\n").encode()


def send(writer, content, status=200):
    data = json.dumps(content).encode()
    writer.write(head(status, "application/json", f"Content-Length: {len(data)}") + data)


def scripted(messages):
    """The calls that the user has asked for, and the results so far."""
    asked = "\n".join(each["content"] for each in messages if each["role"] == "user")
    results = [each["content"] for each in messages if each["role"] == "tool"]
    return re.findall(r"^CALL (\S+) (\{.*\})$", asked, re.MULTILINE), results


def call(name, length, writer, arguments='{"city": "Oslo"}', number=1):
    opening = {"id": f"call_{number}", "function": {"name": name, "arguments": arguments[:9]}}
    parts = opening, {"function": {"arguments": arguments[9:]}}
    chunks = [chunk(True, [{"index": 0, **each}], part="tool_calls") for each in parts]
    usage = {"prompt_tokens": length, "completion_tokens": 2}
    writer.write(head(200, "text/event-stream", "Transfer-Encoding: chunked") + b"".join(chunks))
    writer.write(chunk(True, "", "tool_calls", usage=usage) + b"0\r\n\r\n")


async def complete(body, writer):
    chat = "messages" in body
    given = body["messages"][-1]["content"] if chat else body["prompt"]
    prompt, length, name = str(given), len(tokenize(given)), weights_of(body)
    if prompt == "cached?":
        prompt = str(body.get("cache_prompt", True))
    if prompt == "die":
        die()
    if prompt == "grow":
        ADAPTERS.append("x" * 10**8)
    if prompt in ("hang", "grow"):
        Path(os.environ.get("FAKE_HANG_MARK", os.devnull)).write_text("")
        await asyncio.Event().wait()
    if length >= CONTEXT:
        raise Refused(
            f"request ({length} tokens) exceeds the available context size ({CONTEXT} tokens), "
            "try increasing it"
        )
    count = body.get("max_tokens", 2)
    calls, results = scripted(body.get("messages", ()))
    if len(results) < len(calls):
        tool, arguments = calls[len(results)]
        if tool not in [each["function"]["name"] for each in body.get("tools", ())]:
            raise Refused(f"The model was not offered {tool}")
        return call(tool, length, writer, arguments, len(results) + 1)
    if body.get("tool_choice", "none") != "none" and not calls:
        has_result = body["messages"][-1]["role"] == "tool"
        if not has_result or body["tool_choice"] == "required":
            return call(body["tools"][-has_result]["function"]["name"], length, writer)
        count = 2
    pieces = [f"{name} ", prompt[-20:], *"." * count][:count]
    if "response_format" in body or "json_schema" in body:
        pieces = [prompt]
    if calls:
        pieces = ["The results: ", "\n".join(results)]
    pieces, stopped = until_stop(pieces, body.get("stop") or ())
    thinks = body.get("chat_template_kwargs", {}).get("enable_thinking", True)
    thoughts = ["Hm", " yes"][: body.get("reasoning_budget_tokens")] * thinks
    thoughts = thoughts if chat and prompt == "think" else []
    pieces = thoughts + pieces
    loop = asyncio.get_running_loop()
    began, dot = loop.time(), chunk(chat, ".")
    writer.write(head(200, "text/event-stream", "Transfer-Encoding: chunked"))
    for index, piece in enumerate(pieces, 1):
        await asyncio.sleep(began + index * SECONDS - loop.time())
        fields = {"part": "reasoning_content"} if index <= len(thoughts) else {}
        if body.get("n_probs"):
            fields["report"] = logprobs(piece, f"{name} {prompt} {index}", body["n_probs"])
        if body.get("timings_per_token"):
            fields["timings"] = {"cache_n": 0, "prompt_n": length, "predicted_n": index}
        writer.write(dot if piece == "." and not fields else chunk(chat, piece, **fields))
        await writer.drain()
    usage = {"prompt_tokens": length, "completion_tokens": len(pieces)}
    is_whole = stopped or "response_format" in body or "json_schema" in body or "tools" in body
    writer.write(chunk(chat, "", "stop" if is_whole else "length", usage=usage) + b"0\r\n\r\n")
    return None


def score(body):
    """A token is likely if the prompt has had it."""
    weights_of(body)
    prompt = body["prompt"]
    for place in range(body["start"], len(prompt) + 1):
        ids = [*(prompt[place : place + 1] or body["next"]), *range(body["top"])]
        logprobs = [-0.1 if id in prompt[:place] else -5 - id / VOCABULARY for id in ids]
        yield {"ids": ids, "logprobs": logprobs}


async def answer(path, body, writer):
    try:
        if path == "/health":
            send(writer, {"status": "ok"})
        elif path in ("/v1/completions", "/v1/chat/completions"):
            await complete(body, writer)
        elif path == "/score":
            send(writer, list(score(body)))
        elif path == "/props":
            loads = {"endpoint_lora_load": True} if PATCHED else {}
            ours = {"as_trained": True, "endpoint_score": True}
            send(writer, loads | ({} if "FAKE_RENDERS" in os.environ else ours))
        elif path == "/lora-adapters":
            send(writer, [card(index) for index, each in enumerate(ADAPTERS) if each])
        elif path == "/lora-adapters/load" and PATCHED:
            send(writer, load(body["path"]))
        elif path == "/lora-adapters/unload" and PATCHED:
            ADAPTERS[body["id"]] = None
            send(writer, {"success": True})
        elif path == "/tokenize":
            send(writer, {"tokens": tokenize(body["content"])})
        elif path == "/detokenize":
            send(writer, {"content": "".join(f"<{each}>" for each in body["tokens"])})
        elif path == "/apply-template":
            turns = [f"{each['role']}: {each['content']}\n" for each in body["messages"]]
            opening = "assistant:" if body.get("add_generation_prompt", True) else ""
            send(writer, {"prompt": "".join(turns) + opening})
        else:
            send(writer, {"error": {"code": 404, "message": "File Not Found"}}, 404)
    except Refused as error:
        send(writer, {"error": {"code": 400, "message": str(error)}}, 400)
    finally:
        writer.close()


async def connected(reader, writer):
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
        size = dict(line.split(": ", 1) for line in lines if line).get("content-length", 0)
        body = json.loads(await reader.readexactly(int(size)) or "{}")
        task = asyncio.create_task(answer(first.split()[1], body, writer))
        try:
            await reader.read()  # It ends when either side closes.
        finally:
            task.cancel()


async def main():
    server = await asyncio.start_unix_server(connected, FLAGS["--host"], backlog=1024)
    await server.serve_forever()


if FLAGS.get("--model") == os.devnull:
    sys.exit("error: failed to load the model")
for each in ADAPTERS:
    if os.environ.get("FAKE_UNREADABLE", "\0") in each:
        sys.exit(f"error: failed to load lora adapter '{each}'")
if "--list-devices" not in sys.argv:
    uvloop.run(main())
