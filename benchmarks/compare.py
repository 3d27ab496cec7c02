"""okazu against its peers: `.venv/bin/python benchmarks/compare.py [GROUP...]`.

A round starts each server in turn and sends it the same requests; the next goes in reverse. A
result is the median of the rounds' ratios, with their range. It exits with 1 if a goal is missed.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import servers
from servers import ADAPTERS

from okazu.bench.figures import Level
from okazu.bench.load import Load, Spread
from okazu.bench.sending import send
from okazu.engines.hardware import Hardware

ONE = ADAPTERS[:1]
LOADS = {
    "short": Load(ONE, 40, 1, input=Spread(4, 0), output=Spread(2, 0)),
    "one user": Load(ONE, 4, 1),
    "8 users": Load(ONE, 16, 8),
    "32 users": Load(ONE, 48, 32),
    "mixed": Load(ADAPTERS, 48, 32),
    # For servers that take a request at a time, whose rate does not depend on the queue.
    "mixed, few": Load(ADAPTERS, 4, 1),
    "instant": Load(ONE, 1024, 256),
}
CORES = ",".join(map(str, Hardware.detect().cores))
TUNED_LLAMA = "-np 32 -c 16384 --cache-ram 0 --top-k 1"
TUNED_VLLM = (
    "--enforce-eager --max-loras 8 --max-lora-rank 8 --max-num-seqs 32 --max-model-len 1024"
)
TUNED_ENV = {"VLLM_CPU_OMP_THREADS_BIND": CORES, "TORCH_COMPILE_DISABLE": "1"}


def instant(project):
    file = project / "models/instant.yaml"
    file.write_text("base: llamacpp\nslots: 256\ncontext_length: 512")
    return servers.okazu(project, "instant", **servers.fake_engine(project, 0))


SERVERS = {
    "okazu on llama.cpp": servers.okazu,
    "llama-server, same flags": lambda p: servers.same_flags(p, "llamacpp"),
    "llama-server, conda-forge": lambda p: servers.llama_server(
        p, "", servers.packaged_llama_server()
    ),
    "llama-server, native": servers.llama_server,
    "llama-server, tuned": lambda p: servers.llama_server(p, TUNED_LLAMA),
    "transformers with PEFT": lambda p: servers.script(p, "transformers", "peft_pipeline.py"),
    "okazu on vLLM": lambda p: servers.okazu(p, "vllm"),
    "vLLM, same flags": lambda p: servers.same_flags(p, "vllm"),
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


def overhead(ours, bare):
    return [
        against(ours, "one user", bare, 0.97),
        against(ours, "8 users", bare, 0.97),
        against(ours, "short", bare, 5, "first token, ms"),
    ]


LLAMA, VLLM = "okazu on llama.cpp", "okazu on vLLM"
GROUPS = {
    "llamacpp": [
        *overhead(LLAMA, "llama-server, same flags"),
        against(LLAMA, "mixed", "llama-server, conda-forge", 3),
        against(LLAMA, "mixed", "llama-server, native", 1.5),
        against(LLAMA, "mixed", "llama-server, tuned", 1.1),
        against(LLAMA, "mixed", "llama-server, tuned", 0.75, "worst latency, s"),
        against(LLAMA, "mixed", "transformers with PEFT", 3, their_load="mixed, few"),
    ],
    "vllm": [
        *overhead(VLLM, "vLLM, same flags"),
        against(VLLM, "mixed", "vLLM, defaults", 1.7),
        against(VLLM, "mixed", "vLLM, tuned", 0.97),
        against(VLLM, "mixed", VLLM, 0.9, their_load="32 users"),
        against(VLLM, "8 users", "FastAPI with LLM.generate", 2, their_load="one user"),
    ],
    "service": [Goal(("okazu on a fake engine", "instant"), None, 20_000)],
}


def one_round(project, wanted, seed, levels):
    for name in [name for name in SERVERS if name in wanted][:: -1 if seed % 2 else 1]:
        with SERVERS[name](project) as server:
            warm_up = Load(ADAPTERS, 8, 8, input=Spread(8, 0), output=Spread(2, 0))
            asyncio.run(send(server.target, warm_up))
            for title in wanted[name]:
                load = replace(LOADS[title], seed=seed)
                level = Level(load, asyncio.run(send(server.target, load)))
                if level.errors:
                    raise RuntimeError(f"{name}: {next(t for t in level.timings if t.error)}")
                levels[name, title].append(level)
                print(f"{name}, {title}: {level.tokens_per_second:.1f} tokens/s", file=sys.stderr)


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}")
    parser.add_argument("--rounds", type=int, default=3)
    options, met = parser.parse_args(), []
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        project = servers.write_project(Path(folder), ("llamacpp", "vllm", "transformers"))
        for goals in (GROUPS[group] for group in options.groups or GROUPS):
            wanted, levels = defaultdict(dict), defaultdict(list)
            for name, title in filter(None, (each for g in goals for each in (g.ours, g.theirs))):
                wanted[name][title] = None
            for seed in range(options.rounds):
                one_round(project, wanted, seed, levels)
            met.append(report(goals, levels))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
