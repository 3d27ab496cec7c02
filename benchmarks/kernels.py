"""A CPU's speed, against a release: `.venv/bin/python benchmarks/kernels.py [CASE...]`.

Each result is the median of the rounds' ratios, with their range. It exits with 1 if a goal is
missed.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import servers
from mixing import MEASURES, OneEach, measured, random_lora

from okazu.bench.load import Spread
from okazu.host.hardware import Hardware

RELEASE, NAMES = "b32cf4c", servers.ADAPTERS
RATE, WAIT = "tokens/s", "first token, s"
HAS_VNNI = "avx512_vnni" in Hardware.detect().cpu_flags
# The users, the tokens in and out, the measure and the goal.
LOADS = {
    "8 users on 8 adapters": (8, 200, 100, RATE, 2.2 if HAS_VNNI else 1.3),
    "a prompt of 1,000 tokens": (1, 1000, 1, WAIT, 0.4 if HAS_VNNI else 1 / 1.3),
    "8 users decoding": (8, 2, 48, RATE, 2 if HAS_VNNI else 1.3),
    "one user decoding": (1, 2, 48, RATE, 1.15),
}


def project_of(folder, size, weight_type, **env):
    base = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    options = f"quantize: {weight_type}\nslots: 8\ncontext_length: 1280"
    return servers.write_project(
        folder, base=base, options=options, loras=[random_lora(size)], **env
    )


def figure(server, seed, users, read, written, measure):
    load = OneEach(NAMES, users, users, seed=seed, input=Spread(read, 0), output=Spread(written, 0))
    return MEASURES[measure](measured(server, load))


@contextmanager
def warm(project, *others, **env):
    command = [sys.executable, "-m", "okazu", "serve", "llamacpp", *others]
    with servers.started(project, command, env) as server:
        figure(server, 99, 8, 2, 2, RATE)  # The probes
        yield server


def against_the_release(folder, weight_type, rounds):
    subprocess.run(
        ["git", "archive", "-o", folder / "old.tar", RELEASE], cwd=servers.ROOT, check=True
    )
    shutil.unpack_archive(folder / "old.tar", folder / "release")
    sides = {"now": {}, "then": {"PYTHONPATH": str(folder / "release/src")}}
    projects = {k: project_of(folder / k, "1.7B", weight_type, env=v) for k, v in sides.items()}
    figures = defaultdict(list)
    for number in range(rounds):
        for side in list(sides)[:: -1 if number % 2 else 1]:
            with warm(projects[side], **sides[side]) as server:
                for index, (title, (*load, _)) in enumerate(LOADS.items()):
                    figures[title, side].append(figure(server, 10 * number + index, *load))
    for title, (*_, measure, goal) in LOADS.items():
        yield (
            f"{weight_type}: {title}",
            figures[title, "now"],
            figures[title, "then"],
            measure,
            goal,
        )


def with_neighbours(folder, rounds):
    project, figures = project_of(folder / "small", "135M", "q8_0"), defaultdict(list)
    embedder = "source: sentence-transformers/all-MiniLM-L6-v2\nengine: llamacpp"
    (project / "models/embedder.yaml").write_text(embedder)
    for number in range(rounds):
        with warm(project) as server, ExitStack() as stack:
            figures["alone"].append(figure(server, number, 2, 8, 400, RATE))
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
            figures["busy"].append(figure(server, 10 + number, 2, 8, 400, RATE))
        with warm(project, "embedder") as server:
            figures["embedder"].append(figure(server, number, 2, 8, 400, RATE))
    yield "beside one busy process", figures["busy"], figures["alone"], RATE, 0.45
    yield "beside an idle embedder", figures["embedder"], figures["alone"], RATE, 0.95


def main():
    cases = ["q4_k_m", "q8_0", "neighbours"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(cases)}")
    parser.add_argument("--rounds", type=int, default=3)
    options, met = parser.parse_args(), []
    if unknown := set(options.cases) - set(cases):
        parser.error(f"there is no case {unknown.pop()}")
    for case in options.cases or cases:
        with tempfile.TemporaryDirectory() as name:
            if case == "neighbours":
                rows = with_neighbours(Path(name), options.rounds)
            else:
                rows = against_the_release(Path(name), case, options.rounds)
            for title, ours, theirs, measure, goal in rows:
                ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
                ratio = statistics.median(ratios)
                met.append(ratio >= goal if measure == RATE else ratio <= goal)
                print(
                    f"{title}, {measure}: {statistics.median(ours):.1f} against "
                    f"{statistics.median(theirs):.1f}, {ratio:.2f} times ({ratios[0]:.2f} to "
                    f"{ratios[-1]:.2f}); goal {goal:.2f}, {'met' if met[-1] else 'missed'}",
                    flush=True,
                )
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
