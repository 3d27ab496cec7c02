"""Overload, two keys, and a thousand adapters: `.venv/bin/python benchmarks/pressure.py`.

It runs real llama.cpp, and exits with 1 if a goal is missed.
"""

import argparse
import asyncio
import re
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy
from servers import okazu, same_flags, write_project

from okazu.bench.figures import Level
from okazu.bench.load import Load, Spread
from okazu.bench.sending import send

SECONDS, TIMES = 120, 20


async def watched(server, load, route, seconds):
    """The timings, how long `route` took to answer meanwhile, and the server's memory."""
    sending = asyncio.create_task(send(replace(server.target, timeout=seconds), load))
    waits, memory = [], []
    family = [server.process, *server.process.children(recursive=True)] if server.process else []
    async with server.target.session() as session:
        while not sending.done():
            began = time.perf_counter()
            try:
                async with asyncio.timeout(5), session.get(server.root + route) as reply:
                    reply.raise_for_status()
            except TimeoutError:
                pass
            waits.append(time.perf_counter() - began)
            if len(waits) % 10 == 0:
                memory.append(sum(each.memory_info().rss for each in family) / 1e6)
            await asyncio.sleep(0.1)
    return Level(load, await sending), waits, memory


def speed_of(answers):
    """To the last one's end, as for the peak. To stop sooner would leave out half-done answers."""
    seconds = max(t.began + t.ended for t in answers) - min(t.began for t in answers)
    return sum(t.output_tokens for t in answers) / seconds


def under_overload(server, capacity, route, patience):
    rate = TIMES * capacity
    load = Load(["a0"], round(rate * SECONDS), rate=rate)
    level, waits, memory = asyncio.run(watched(server, load, route, patience))
    speed = speed_of(level.good)
    slow = numpy.percentile(waits, 99)
    print(f"  {len(level.good)} whole answers, and {dict(level.errors)}; {speed:.1f} tokens/s")
    print(f"  {route} at p99: {slow * 1000:.0f} ms")
    return level, speed, slow, memory


def overload(folder):
    project = write_project(folder / "overload")
    with okazu(project, OKAZU_QUEUE_TIMEOUT="20", OKAZU_MAX_QUEUE="128") as server:
        peak = max(
            (server.run(Load(["a0"], 2 * users, users)) for users in (11, 22)),
            key=lambda level: level.tokens_per_second,
        )
        capacity = len(peak.good) / peak.seconds
        # A client waits for the queue's deadline, and three times as long as an answer takes.
        patience = round(20 + 3 * 11 / capacity)
        # The peak's requests start together and stay in step. These drift apart, as real ones do.
        steady = server.run(Load(["a0"], round(SECONDS * capacity), 11)).tokens_per_second
        print(f"okazu, whose peak is {peak.tokens_per_second:.1f} tokens/s, at {TIMES} times that:")
        level, speed, slow, memory = under_overload(server, capacity, "/livez", patience)
    half, last = memory[len(memory) // 2], memory[-1]
    print(f"  {speed / peak.tokens_per_second:.2f} of the peak")
    print(f"  {speed / steady:.2f} of a server that is just full for as long")
    print(f"  memory: {memory[0]:.0f} MB at first, {half:.0f} halfway, {last:.0f} at the end")
    with same_flags(project, "llamacpp") as server:
        print(f"llama-server alone, with clients that give up after {patience} s:")
        under_overload(server, capacity, "/health", patience)
    answered = set(level.errors) <= {"429", "503"}
    return answered and speed > 0.9 * peak.tokens_per_second and slow < 0.1 and last < 1.02 * half


def fairness(folder):
    """One key floods the server, while another sends a tenth of what it can do."""
    project = write_project(folder / "fairness")
    settings = {
        "OKAZU_QUEUE_TIMEOUT": "20",
        "OKAZU_MAX_QUEUE": "128",
        "OKAZU_API_KEY": "flood,light",
    }
    with okazu(project, **settings) as server:
        flood, light = (replace(server.target, key=key) for key in ("flood", "light"))
        slots = int(re.search(r"(\d+) slots", (project / "serve.log").read_text())[1])
        peak = max(
            (replace(server, target=flood).run(Load(["a0"], 2 * n, n)) for n in (slots, 2 * slots)),
            key=lambda level: level.tokens_per_second,
        )
        capacity = len(peak.good) / peak.seconds
        few = Load(["a1"], round(SECONDS * capacity / 10), rate=capacity / 10)

        async def beside(load):
            heavy = asyncio.create_task(send(flood, load))
            await asyncio.sleep(slots / capacity / 4)
            return Level(few, await send(light, few)), Level(load, await heavy)

        # A quarter longer than the light key's load, so that it lasts to that one's end.
        lasting = 1.25 * max(few.asks()[-1].at, SECONDS) + slots / capacity
        full, _ = asyncio.run(beside(Load(["a0"], round(lasting * capacity), slots)))
        rate = TIMES * capacity
        pressed, heavy = asyncio.run(beside(Load(["a0"], round(lasting * rate), rate=rate)))
    waits = [numpy.percentile([t.first for t in each.good], 95) for each in (full, pressed)]
    share = speed_of([*heavy.good, *pressed.good]) / peak.tokens_per_second
    print(f"The light key: {len(pressed.good)} answers and {dict(pressed.errors)}.")
    print(f"Its first token at p95: {waits[1]:.1f} s, against {waits[0]:.1f} s on a full server.")
    print(f"The flood: {len(heavy.good)} answers and {dict(heavy.errors)}.")
    print(f"Together: {share:.2f} of the peak, which is {peak.tokens_per_second:.1f} tokens/s.")
    return not pressed.errors and waits[1] <= 2 * waits[0] and share >= 0.9


def many_adapters(folder, rounds=5):
    projects = {
        count: write_project(folder / str(count), adapters=[f"a{n:04}" for n in range(count)])
        for count in (10, 1000)
    }
    busy = Load(["a0000"], 4, 1, input=Spread(50, 0), output=Spread(50, 0))
    figures, cold = {10: [], 1000: []}, []
    for seed in range(-1, rounds):
        for count in sorted(projects, reverse=seed % 2):
            with okazu(projects[count]) as server:
                latency = statistics.median(
                    t.ended for t in server.run(replace(busy, seed=seed)).good
                )
                figures[count] += [(server.start_seconds, latency)] if seed >= 0 else []
                if count == 1000:
                    [timing] = server.run(replace(busy, models=["a0999"], requests=1)).good
                    cold.append(timing.ended)
    met = True
    for index, name in enumerate(("start-up", "a busy adapter's latency")):
        few, many = ([each[index] for each in figures[count]] for count in (10, 1000))
        ratios = sorted(b / a for a, b in zip(few, many, strict=True))
        met &= statistics.median(ratios) <= 1.2
        print(
            f"{name}: {statistics.median(many):.2f} s with 1,000, against "
            f"{statistics.median(few):.2f} s with 10: {statistics.median(ratios):.2f} times "
            f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
    print(f"a cold adapter's latency: {statistics.median(cold):.2f} s")
    return met


def main():
    cases = {"overload": overload, "fairness": fairness, "adapters": many_adapters}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=cases, help="default: all")
    chosen = parser.parse_args().case
    with tempfile.TemporaryDirectory() as folder:
        met = [case(Path(folder)) for name, case in cases.items() if chosen in (None, name)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
