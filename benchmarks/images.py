"""Adapters that read images, on llama.cpp: `.venv/bin/python benchmarks/images.py`.

Four users each send a new receipt, as one tile, and ask for 32 tokens. It exits with 1 if four
adapters have under 0.85 of the rate of one, or under twice that of transformers with PEFT. It also
gives how long a text's tokens wait while an image is read.
"""

import io
import random
import runpy
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

import httpx
import servers
from mixing import random_lora
from ratios import is_met

from okazu.images import data_url

MODEL, ROUNDS, TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", 3, 32
ADAPTERS = servers.ADAPTERS[:4]
_receipt = runpy.run_path(servers.ROOT / "scripts/examples/receipts.py")["receipt"]
_draw = random.Random(0)


def with_image(model, tokens=TOKENS):
    _receipt(_draw)[0].save(file := io.BytesIO(), "JPEG")
    parts = [{"type": "image_url", "image_url": {"url": data_url(file.getvalue())}}]
    parts.append({"type": "text", "text": "Read this receipt."})
    return asking(model, parts, tokens)


def asking(model, content, tokens):
    fields = {"model": model, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return fields | {"messages": [{"role": "user", "content": content}]}


def send(server, body):
    reply = httpx.post(f"{server.target.url}/chat/completions", json=body, timeout=600)
    assert reply.raise_for_status().json()["usage"]["completion_tokens"] == body["max_tokens"]


def per_minute(server, models):
    bodies, began = list(map(with_image, models)), time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        list(pool.map(lambda body: send(server, body), bodies))
    return 60 * len(bodies) / (time.perf_counter() - began)


def waits(server):
    """In ms: an image alone, and the gaps between a text's tokens before one and beside it."""
    body, began = with_image(ADAPTERS[0], 1), time.perf_counter()
    send(server, body)
    alone, image, times = time.perf_counter() - began, None, []
    body, text = with_image(ADAPTERS[0], 1), asking(ADAPTERS[1], "Count.", 1000) | {"stream": True}
    text["logprobs"] = True  # So that each token is an event, whatever its bytes.
    url = f"{server.target.url}/chat/completions"
    with ThreadPoolExecutor(1) as pool, httpx.stream("POST", url, json=text, timeout=60) as reply:
        for _ in filter(None, reply.iter_lines()):
            times.append(time.perf_counter())
            if len(times) == 20:
                image = pool.submit(send, server, body)
            if image and image.done():
                break
    image.result()
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(times)]
    return 1000 * alone, median(gaps[:19]), median(gaps[19:]), max(gaps[19:])


def main():
    rates = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        project = servers.write_project(
            Path(folder),
            ("llamacpp",),
            ADAPTERS,
            base=f"{MODEL}\nimages: true\nimage_size: 512",
            options="quantize: q8_0\nslots: 4",
            loras=[lora := random_lora("256M", "images", "SmolVLM")],
        )
        with (
            servers.okazu(project) as ours,
            servers.peft_images(project, dict.fromkeys(ADAPTERS, str(lora))) as peft,
        ):
            cases = {"four": (ours, ADAPTERS), "one": (ours, ADAPTERS[:1] * 4)}
            cases["peft"] = peft, ADAPTERS
            for server in (ours, peft):
                send(server, with_image(ADAPTERS[0], 2))
            for number in range(ROUNDS):
                for name in list(cases)[:: -1 if number % 2 else 1]:
                    rates[name].append(per_minute(*cases[name]))
            figures = list(zip(*(waits(ours) for _ in range(ROUNDS)), strict=True))
    titles = "an image alone", "a token alone", "a token beside an image", "the longest such token"
    for title, each in zip(titles, figures, strict=True):
        print(f"{title}: {median(each):.0f} ms ({min(each):.0f} to {max(each):.0f})")
    met = [
        is_met("four adapters against one, requests/min", rates["four"], rates["one"], 0.85),
        is_met("against transformers with PEFT, requests/min", rates["four"], rates["peft"], 2),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
