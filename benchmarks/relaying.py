"""What Ray costs for each token: `.venv/bin/python benchmarks/relaying.py`.

The plain service and one Ray replica relay the same load from a fake engine that answers instantly.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import servers

from okazu.bench.load import Load, Spread
from okazu.bench.sending import Target

sys.path.append(str(servers.ROOT))
from tests.harness.cluster import ray_cluster
from tests.harness.processes import okazu

LENGTHS = (100, 1000)


def cpu_seconds(family):
    seconds = Counter()
    for each in [psutil.Process(), *family]:
        title = each.cmdline()[0] if each.name().startswith("ray::") else each.name()
        seconds["the load" if each == psutil.Process() else title] += sum(each.cpu_times()[:2])
    return seconds


def rates(title, server, family):
    server.warm_up()
    found = {}
    for length in LENGTHS:
        before = cpu_seconds(family)
        load = Load(servers.ADAPTERS[:1], 100_000 // length, 64, output=Spread(length, 0))
        level = server.run(load)
        assert not level.errors
        used, found[length] = cpu_seconds(family) - before, level.tokens_per_second
        shares = ", ".join(f"{name} {n / used.total():.0%}" for name, n in used.most_common(7))
        print(f"{title}, answers of {length}: {found[length]:.0f} tokens/s. CPU: {shares}")
    return found


with tempfile.TemporaryDirectory() as name:
    project = servers.write_project(Path(name), options="slots: 64\ncontext_length: 2048")
    okazu(project, "build", "llamacpp")
    fake = servers.fake_engine(project, 0)
    with servers.okazu(project, **fake) as plain:
        alone = rates("plain", plain, plain.process.children(recursive=True))
    with ray_cluster(2, **fake) as cluster:
        cluster.deploy(project, "--replicas", 1, "--max-replicas", 1)
        on_ray = rates("Ray", servers.Server(Target(f"{cluster.url}/v1")), cluster.family())
for length in LENGTHS:
    print(f"answers of {length}: Ray relays {on_ray[length] / alone[length]:.2f} of the plain rate")
