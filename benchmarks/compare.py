"""okazu against the bare engine: `.venv/bin/python benchmarks/compare.py`.

Each round runs both sides in turn on the same requests, and the next round swaps their order. The
result is the median of the rounds' ratios. It exits with 1 if a goal is missed.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from load import Load, measure
from servers import ADAPTERS, bare, okazu, write_project

WARM_UP = Load(adapters=1, users=2, requests=2)
CASES = {
    "one": ("the bare engine, same flags", bare, Load(1, users=8, requests=24), 0.95),
    "mixed": (
        *("llama-server's defaults", partial(bare, defaults=True)),
        *(Load(ADAPTERS, users=32, requests=64), 1.2),
    ),
}


def run(start, project, load, seed):
    with start(project) as server:
        asyncio.run(measure(server, WARM_UP, -1 - seed))
        return asyncio.run(measure(server, load, seed))


def compare(project, case, rounds):
    title, peer, load, goal = CASES[case]
    print(f"\n{load.adapters} adapter(s), {load.users} users: okazu against {title}")
    ratios = []
    for seed in range(rounds):
        order = (okazu, peer) if seed % 2 else (peer, okazu)
        results = {start: run(start, project, load, seed) for start in order}
        ours, theirs = results[okazu], results[peer]
        ratios.append(ours.tokens_per_second / theirs.tokens_per_second)
        print(
            f"  {ours.tokens_per_second:.1f} against {theirs.tokens_per_second:.1f} tokens/s "
            f"({ratios[-1]:.2f}); worst latency {ours.worst_latency:.1f} against "
            f"{theirs.worst_latency:.1f} s",
            flush=True,
        )
    median = statistics.median(ratios)
    print(f"  median {median:.2f} ({min(ratios):.2f} to {max(ratios):.2f}); the goal is {goal}")
    return median >= goal


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["llamacpp", "vllm"], default="llamacpp")
    parser.add_argument("--case", choices=CASES, help="default: all that apply to the engine")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    cases = list(CASES) if options.engine == "llamacpp" else ["one"]
    if options.case not in (None, *cases):
        parser.error("--case mixed compares with llama-server, so it needs --engine llamacpp")
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder), options.engine)
        chosen = [options.case] if options.case else cases
        met = [compare(Path(folder), case, options.rounds) for case in chosen]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
