"""Drafts, on and off: `.venv/bin/python benchmarks/drafts.py [TYPE...]`.

One server has each adapter twice, once with `drafts: off`. It exits with 1 if a goal is missed.
"""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx
import servers
from mixing import random_lora
from ratios import is_met

ADAPTERS = servers.ROOT / "adapters"
HELD_OUT = (ADAPTERS / "support-held-out.jsonl").read_text().splitlines()
TOPICS = ("rivers", "bread", "chess", "winter", "trains", "bees", "music", "maps")
TICKETS = [{"messages": json.loads(line)["messages"][:-1], "temperature": 0} for line in HELD_OUT]
# They are sampled, because a small model's greedy text runs in circles, which drafts would follow.
ESSAYS = [
    {"messages": [{"role": "user", "content": f"Write {kind} about {topic}."}], "seed": 1}
    | {"temperature": 1, "max_tokens": 100, "ignore_eos": True}
    for kind in ("an essay", "a story")
    for topic in TOPICS
]
# The adapter, the requests, the users, the measure and the goal.
LOADS = {
    "support, one user": ("support", TICKETS, 1, "latency, s", 0.6),
    "support, 8 users": ("support", TICKETS, 8, "tokens/s", 1.2),
    "free text, one user": ("writer", ESSAYS[::4], 1, "tokens/s", 0.97),
    "free text, 8 users": ("writer", ESSAYS, 8, "tokens/s", 0.97),
}


def project_of(folder, weight_type):
    options = "" if weight_type == "bf16" else f"quantize: {weight_type}"
    servers.write_project(folder, adapters=[], options=options)
    (folder / "models/llamacpp.yaml").write_text(f"base: base\n{options}")  # with its drafts
    for name, source, drafts in (
        ("support", ADAPTERS / "support", ADAPTERS / "support.jsonl"),
        ("writer", random_lora("135M"), "on"),
    ):
        for side, value in (("on", drafts), ("off", "off")):
            declaration = f"base: base\nsource: {source}\ndrafts: {value}"
            (folder / f"adapters/{name}-{side}.yaml").write_text(declaration)
    return folder


def run(client, model, bodies, users):
    def ask(body):
        began = time.perf_counter()
        reply = client.post("/chat/completions", json=body | {"model": model}).raise_for_status()
        return time.perf_counter() - began, reply.json()

    began = time.perf_counter()
    with ThreadPoolExecutor(users) as pool:
        seconds, replies = zip(*pool.map(ask, bodies), strict=True)
    tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
    figures = {"latency, s": median(seconds), "tokens/s": tokens / (time.perf_counter() - began)}
    return figures, [reply["choices"][0]["message"]["content"] for reply in replies]


def compared(client, title, rounds):
    name, bodies, users, measure, goal = LOADS[title]
    figures, texts = {"on": [], "off": []}, {}
    for number in range(rounds):
        for side in list(figures)[:: -1 if number % 2 else 1]:
            run(client, f"{name}-{side}", [TICKETS[0] | {"max_tokens": 1}] * users, users)
            found, texts[side] = run(client, f"{name}-{side}", bodies, users)
            figures[side].append(found[measure])
    same = sum(a == b for a, b in zip(*texts.values(), strict=True))
    title = f"{title} ({same} of {len(bodies)} answers the same), {measure}"
    return is_met(title, *figures.values(), goal, at_most=measure != "tokens/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="q8_0 and bf16 by default")
    parser.add_argument("--rounds", type=int, default=3)
    options, met = parser.parse_args(), []
    for weight_type in options.types or ["q8_0", "bf16"]:
        print(f"SmolLM2-135M in {weight_type}")
        with (
            tempfile.TemporaryDirectory() as folder,
            servers.okazu(project_of(Path(folder), weight_type)) as server,
            httpx.Client(base_url=server.target.url, timeout=None) as client,
        ):
            met += [compared(client, title, options.rounds) for title in LOADS]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
