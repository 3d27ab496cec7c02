"""One Ray replica against two: `.venv/bin/python benchmarks/cluster.py`.

Each replica has a node and one thread. It exits with 1 if two fake engines give less than 1.8 times
one's throughput.
"""

import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import servers

from okazu.bench.load import Load
from okazu.bench.sending import Target

sys.path.append(str(servers.ROOT))
from tests.harness.cluster import ray_cluster
from tests.harness.processes import okazu

ROUNDS = 3


def rates(project, loads, **env):
    """Tokens per second of each round, for each count of replicas in `loads`."""
    found = {}
    with ray_cluster(2, 2, **env) as cluster:
        server = servers.Server(Target(f"{cluster.url}/v1"))
        for count, load in loads.items():
            cluster.deploy(project, "--replicas", count, "--max-replicas", count)
            server.warm_up()
            levels = [server.run(replace(load, seed=seed)) for seed in range(ROUNDS)]
            assert not any(level.errors for level in levels)
            found[count] = sorted(level.tokens_per_second for level in levels)
    return found


def gain(title, found):
    one, two = (statistics.median(found[count]) for count in (1, 2))
    ranges = ", ".join(f"{each[0]:.0f} to {each[-1]:.0f}" for each in found.values())
    print(f"{title}: {one:.0f} and {two:.0f} tokens/s ({ranges}), {two / one:.2f} times")
    return two / one


def built(project, slots):
    declared = f"base: base\nquantize: q8_0\nthreads: 1\nslots: {slots}\ncontext_length: 512"
    (project / "models/llamacpp.yaml").write_text(declared)
    okazu(project, "prepare", "llamacpp")
    okazu(project, "build", "llamacpp")
    return project


with tempfile.TemporaryDirectory() as name:
    project, one = built(servers.write_project(Path(name)), slots=4), servers.ADAPTERS[:1]
    loads = dict.fromkeys((1, 2), Load(one, 48, 16))
    met = gain("a fake engine", rates(project, loads, **servers.fake_engine(project, 0.01))) >= 1.8
    gain("llama.cpp", rates(project, dict.fromkeys((1, 2), Load(one, 8, 8))))
sys.exit(not met)
