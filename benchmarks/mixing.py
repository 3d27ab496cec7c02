"""Many adapters in one batch on llama.cpp: `.venv/bin/python benchmarks/mixing.py [SIZE...]`.

Each result is the median of the rounds' ratios, with their range. It exits with 1 if a goal is
missed.
"""

import argparse
import asyncio
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from itertools import cycle, pairwise
from pathlib import Path

import servers

from okazu.bench.load import Load, Spread
from okazu.bench.sending import send
from okazu.engines.installs.environments import tools_python
from okazu.engines.installs.folders import filled
from okazu.host.child import run_tool
from okazu.settings import load_settings

# The type of the weights, and the tokens in and out.
SIZES = {"135M": ("q8_0", 100, 100), "1.7B": ("q4_k_m", 32, 48)}
NAMES = [f"a{index}" for index in range(32)]
LOADS = {
    "8 on the base": (["llamacpp"], 8),
    "8 on one": (NAMES[:1], 8),
    "8 on 8": (NAMES[:8], 8),
    "32 on one": (NAMES[:1], 32),
    "32 on 32": (NAMES, 32),
}
COLD = "unloaded"
TUNED = "-np 8 -c 4096 --cache-ram 0 --top-k 1"
STOCK = "8 on 8, stock llama-server"
ALONE, BESIDE = "a short request alone", "a short request beside a long answer"
MEASURES = {
    "tokens/s": lambda level: level.tokens_per_second,
    "first token, s": lambda level: statistics.median(each.first for each in level.good),
    "latency, s": lambda level: statistics.median(each.ended for each in level.good),
}


class OneEach(Load):
    """The requests take the models in turn, so eight users on eight adapters share none."""

    def asks(self):
        pairs = zip(super().asks(), cycle(self.models))
        return [replace(ask, model=model) for ask, model in pairs]


def goals(size):
    for users in (8, 32):
        yield f"{users} on {users}", f"{users} on one", "tokens/s", 0.85
        yield f"{users} on {users}", f"{users} on one", "first token, s", 1.5
    yield "8 on 8", STOCK, "tokens/s", 1.8 if size == "135M" else 1.3
    yield "8 on one", "8 on the base", "tokens/s", 0.92
    yield BESIDE, ALONE, "latency, s", 3


def random_lora(size, kind="plain", family="SmolLM2"):
    settings, base = load_settings(), f"HuggingFaceTB/{family}-{size}-Instruct"

    def write(to):
        command = [tools_python(settings), "-P", Path(__file__).with_name("random_lora.py")]
        run_tool("Writing an adapter", [*command, base, to, kind], fix="Check the network.")

    return filled(settings.home / f"benchmark-lora-{size}-{kind}", write)


def project_for(size, folder):
    base, lora = f"HuggingFaceTB/SmolLM2-{size}-Instruct", random_lora(size)
    options = f"quantize: {SIZES[size][0]}\nslots: 32\ncontext_length: 512"
    names = [*NAMES, COLD]  # The last by name is one more than an engine keeps loaded.
    return servers.write_project(folder, adapters=names, base=base, options=options, loras=[lora])


def measured(server, load):
    level = server.run(load)
    if level.errors:
        raise RuntimeError(next(each for each in level.timings if each.error))
    return level


async def beside_a_long_answer(server, load):
    long = Load(NAMES[1:2], 1, 1, input=Spread(4, 0), output=Spread(480, 0))
    running = asyncio.create_task(send(server.target, long))
    await asyncio.sleep(0.5)
    level = await asyncio.to_thread(measured, server, load)
    if running.done():
        raise RuntimeError("the long answer ended too soon")
    running.cancel()
    return level


async def longest_pause(server):
    """In steps, of seven streams, while the first request for an unloaded adapter is answered."""
    arrivals = [[] for _ in range(7)]

    async def stream(name, times):
        body = {"model": name, "prompt": "Count", "max_tokens": 480, "temperature": 0}
        body |= {"stream": True, "ignore_eos": True}
        async with session.post(f"{server.target.url}/completions", json=body) as reply:
            async for _ in reply.content.iter_any():
                times.append(time.perf_counter())

    async with server.target.session() as session:
        streams = [asyncio.create_task(each) for each in map(stream, NAMES, arrivals)]
        while min(map(len, arrivals)) < 12:
            await asyncio.sleep(0.05)
        began = time.perf_counter()
        cold = Load([COLD], 1, 1, input=Spread(2, 0), output=Spread(2, 0))
        await asyncio.to_thread(measured, server, cold)
        for each in streams:
            each.cancel()
        async with session.get(f"{server.root}/metrics") as reply:
            metrics = await reply.text()
    if re.search(r"^okazu_restarts_total\S* [1-9]", metrics, re.MULTILINE):
        raise RuntimeError("the engine was restarted")
    if not re.search(rf'^okazu_cold_requests_total\S*"{COLD}"\S* 1', metrics, re.MULTILINE):
        raise RuntimeError("the adapter was loaded already")
    gaps = [(b, b - a) for times in arrivals for a, b in pairwise(times[3:])]
    step = statistics.median(gap for end, gap in gaps if end < began)
    return max(gap for end, gap in gaps if end >= began) / step


def one_round(project, size, number, levels):
    lengths = {"input": Spread(SIZES[size][1], 0), "output": Spread(SIZES[size][2], 0)}
    # Each load has prompts of its own, so that none finds another's in the cache.
    loads = {
        title: OneEach(names, users, users, seed=10 * number + index, **lengths)
        for index, (title, (names, users)) in enumerate(LOADS.items())
    }
    short = Load(NAMES[:1], 3, 1, input=Spread(10, 0), output=Spread(10, 0), seed=10 * number + 8)

    def ours():
        with servers.okazu(project) as server:
            server.run(OneEach(NAMES, 32, 8, input=Spread(2, 0), output=Spread(2, 0)))  # The probes
            for title in list(loads)[:: -1 if number % 2 else 1]:
                levels[title].append(measured(server, loads[title]))
            levels[ALONE].append(measured(server, short))
            other = replace(short, seed=short.seed + 1)
            levels[BESIDE].append(asyncio.run(beside_a_long_answer(server, other)))
            levels[COLD].append(asyncio.run(longest_pause(server)))

    def stock():
        with servers.llama_server(project, TUNED) as server:
            server.run(Load(NAMES[:1], 2, 2, input=Spread(2, 0), output=Spread(2, 0)))
            levels[STOCK].append(measured(server, loads["8 on 8"]))

    for side in [ours, stock][:: -1 if number % 2 else 1]:
        side()


def report(size, levels):
    print(f"\n{size}\n\n| load | against | measure | it | the other | ratio | goal |")
    print("|---" * 7 + "|")
    met = []
    for ours, theirs, measure, goal in goals(size):
        sides = [list(map(MEASURES[measure], levels[each])) for each in (ours, theirs)]
        ratios = sorted(a / b for a, b in zip(*sides, strict=True))
        ratio = statistics.median(ratios)
        met.append(ratio >= goal if measure == "tokens/s" else ratio <= goal)
        cells = [ours, theirs, measure, *(f"{statistics.median(each):.2f}" for each in sides)]
        cells += [f"{ratio:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"]
        print(f"| {' | '.join(cells)} | {goal}{'' if met[-1] else ', missed'} |", flush=True)
    pauses = sorted(levels[COLD])
    print(
        f"\nAn unloaded adapter causes no restart. Other streams pause for at most "
        f"{statistics.median(pauses):.2f} steps ({pauses[0]:.2f} to {pauses[-1]:.2f}; goal 2)."
    )
    return all(met) and statistics.median(pauses) <= 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", metavar="SIZE", help=f"of {', '.join(SIZES)}")
    parser.add_argument("--rounds", type=int, default=3)
    options, met = parser.parse_args(), []
    if unknown := set(options.sizes) - set(SIZES):
        parser.error(f"there is no size {unknown.pop()}")
    for size in options.sizes or SIZES:
        levels = defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            project = project_for(size, Path(folder))
            for number in range(options.rounds):
                one_round(project, size, number, levels)
        met.append(report(size, levels))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
