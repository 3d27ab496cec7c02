"""okazu against its peers: `.venv/bin/python benchmarks/compare.py [GROUP...]`.

A round starts each server in turn and sends it the same requests; the next goes in reverse. A
result is the median of the rounds' ratios, with their range. It exits with 1 if a goal is missed.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import servers
from servers import ADAPTERS

from okazu.bench.load import Load, Spread
from okazu.engines.vllm.command import CPU_ALLOCATOR
from okazu.host.hardware import Hardware

ONE = ADAPTERS[:1]
# Where both sides share an engine, and so its cache, they get other prompts of the same length.
FIXED = {"input": Spread(200, 0), "output": Spread(100, 0)}
LOADS = {
    "short": Load(ONE, 20, 1, input=Spread(4, 0), output=Spread(2, 0)),
    "one user": Load(ONE, 2, 1, **FIXED),
    "8 users": Load(ONE, 8, 8, **FIXED),
    "8 users, varied": Load(ONE, 16, 8),
    "few": Load(ONE, 3, 1),
    "32 users": Load(ONE, 40, 32),
    "mixed, 32 users": Load(ADAPTERS, 40, 32),
    # Groups by adapter take a second wave of requests to reach their size.
    "mixed": Load(ADAPTERS, 64, 32),
    # For slow servers that run one or four requests at once, and so gain nothing from a queue.
    "mixed, few": Load(ADAPTERS, 3, 1),
    "mixed, 8 users": Load(ADAPTERS, 8, 8),
    "instant": Load(ONE, 1024, 256),
}
CORES = ",".join(map(str, Hardware.detect().cores))
TUNED_LLAMA = "-np 32 -c 16384 --cache-ram 0 --top-k 1"
TUNED_VLLM = (
    "--enforce-eager --max-loras 8 --max-lora-rank 8 --max-num-seqs 32 --max-model-len 1024 "
    f"--dtype {'bfloat16' if Hardware.detect().has_bfloat16 else 'float32'}"
)
TUNED_ENV = {"VLLM_CPU_OMP_THREADS_BIND": CORES, "TORCH_COMPILE_DISABLE": "1", **CPU_ALLOCATOR}


def instant(project):
    file = project / "models/instant.yaml"
    file.write_text("base: llamacpp\nslots: 256\ncontext_length: 512")
    return servers.okazu(project, "instant", **servers.fake_engine(project, 0))


SERVERS = {
    "okazu on llama.cpp": servers.okazu,
    "llama-server, conda-forge": lambda p: servers.llama_server(
        p, "", servers.packaged_llama_server()
    ),
    "llama-server, native": servers.llama_server,
    "llama-server, tuned": lambda p: servers.llama_server(p, TUNED_LLAMA),
    "transformers with PEFT": lambda p: servers.script(p, "transformers", "peft_pipeline.py"),
    "okazu on vLLM": lambda p: servers.okazu(p, "vllm"),
    # Left to compile its graphs, it takes many minutes to start on two cores.
    "vLLM, defaults": lambda p: servers.vllm_server(p, "--enforce-eager"),
    "vLLM, tuned": lambda p: servers.vllm_server(p, TUNED_VLLM, **TUNED_ENV),
    "FastAPI with LLM.generate": lambda p: servers.script(
        p, "vllm", "fastapi_vllm.py", **TUNED_ENV
    ),
    "okazu on a fake engine": instant,
}
MEASURES = {
    "tokens/s": lambda level: level.tokens_per_second,
    "worst latency, s": lambda level: max(each.ended for each in level.good),
    "first token, ms": lambda level: 1000 * statistics.median(each.first for each in level.good),
}


@dataclass(frozen=True)
class Goal:
    """On ours over theirs. For the first token, on the difference; with no peer, on ours."""

    ours: tuple[str, str]
    theirs: tuple[str, str] | None
    limit: float
    measure: str = "tokens/s"

    def result(self, ours, theirs):
        if not self.theirs:
            return ours
        return ours - theirs if self.measure == "first token, ms" else ours / theirs

    def is_met(self, result):
        return result >= self.limit if self.measure == "tokens/s" else result <= self.limit


def against(ours, load, peer, limit, measure="tokens/s", their_load=None):
    return Goal((ours, load), (peer, their_load or load), limit, measure)


LLAMA, VLLM = "okazu on llama.cpp", "okazu on vLLM"
GROUPS = {
    "llamacpp": [
        against(LLAMA, "mixed", "llama-server, conda-forge", 3, their_load="mixed, 8 users"),
        against(LLAMA, "mixed", "llama-server, native", 1.5),
        against(LLAMA, "mixed", "llama-server, tuned", 1.1),
        against(LLAMA, "mixed", "llama-server, tuned", 0.75, "worst latency, s"),
        against(LLAMA, "mixed", "transformers with PEFT", 3, their_load="mixed, few"),
    ],
    "vllm": [
        against(VLLM, "mixed, 32 users", "vLLM, defaults", 1.7),
        against(VLLM, "mixed, 32 users", "vLLM, tuned", 0.97),
        against(VLLM, "mixed, 32 users", VLLM, 0.9, their_load="32 users"),
        against(VLLM, "8 users, varied", "FastAPI with LLM.generate", 2, their_load="few"),
    ],
    "service": [Goal(("okazu on a fake engine", "instant"), None, 20_000)],
}


def measured(name, server, title, seed):
    level = server.run(replace(LOADS[title], seed=seed))
    if level.errors:
        raise RuntimeError(f"{name}: {next(t for t in level.timings if t.error)}")
    print(f"{name}, {title}: {level.tokens_per_second:.1f} tokens/s", file=sys.stderr)
    return level


def peers(project, goals, rounds):
    wanted, levels = defaultdict(dict), defaultdict(list)
    for name, title in filter(None, (each for g in goals for each in (g.ours, g.theirs))):
        wanted[name][title] = None
    for seed in range(rounds):
        for name in [name for name in SERVERS if name in wanted][:: -1 if seed % 2 else 1]:
            with SERVERS[name](project) as server:
                server.warm_up()
                for title in wanted[name]:
                    levels[name, title].append(measured(name, server, title, seed))
    return report(goals, levels)


def overhead(project, engine, rounds):
    """A few per cent show only in many short rounds, so both sides use one engine process."""
    bare, levels = f"{engine}, bare", defaultdict(list)
    goals = [against("okazu", title, bare, 0.97) for title in ("one user", "8 users")]
    goals.append(against("okazu", "short", bare, 5, "first token, ms"))
    with servers.okazu(project, engine) as server:
        server.warm_up()
        sides = [("okazu", server), (bare, servers.engine_within(server, project, engine))]
        for number, goal in product(range(3 * rounds), goals):
            for place, (name, side) in enumerate(sides[:: -1 if number % 2 else 1]):
                title = goal.ours[1]
                levels[name, title].append(measured(name, side, title, 2 * number + place))
    return report(goals, levels)


def report(goals, levels):
    print("| load | against | measure | okazu | the other | result | goal |\n" + "|---" * 7 + "|")
    met = []
    for goal in goals:
        ours = list(map(MEASURES[goal.measure], levels[goal.ours]))
        theirs = list(map(MEASURES[goal.measure], levels[goal.theirs or goal.ours]))
        results = sorted(map(goal.result, ours, theirs))
        met.append(goal.is_met(result := statistics.median(results)))
        cells = [goal.ours[1], ", ".join(goal.theirs or ()), goal.measure]
        cells += [f"{statistics.median(each):.1f}" for each in (ours, theirs)]
        cells += [f"{result:.2f} ({results[0]:.2f} to {results[-1]:.2f})"]
        print(f"| {' | '.join(cells)} | {goal.limit}{'' if met[-1] else ', missed'} |", flush=True)
    return all(met)


def main():
    jobs = {f"bare-{each}": (overhead, each) for each in ("llamacpp", "vllm")}
    jobs |= {name: (peers, goals) for name, goals in GROUPS.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(jobs)}")
    parser.add_argument("--rounds", type=int, default=3)
    options, met = parser.parse_args(), []
    if unknown := set(options.groups) - set(jobs):
        parser.error(f"there is no group {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        project = servers.write_project(Path(folder), ("llamacpp", "vllm", "transformers"))
        for job, subject in map(jobs.get, options.groups or jobs):
            met.append(job(project, subject, options.rounds))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
