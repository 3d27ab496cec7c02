"""Draw docs/performance.png: `.venv/bin/python benchmarks/curves.py`.

Eight adapters mixed, from one user to 32, once each.
"""

import shutil
import tempfile
from pathlib import Path

import servers

from okazu.bench.load import Load
from okazu.bench.results import draw, save
from okazu.settings import load_settings

SERVERS = {
    "okazu on llama.cpp, q8_0": servers.okazu,
    "llama-server with its defaults, q8_0": servers.llama_server,
}
LOADS = [Load(servers.ADAPTERS, max(4, users * 3 // 2), users) for users in (1, 4, 12, 32)]

with tempfile.TemporaryDirectory() as name:
    project, runs = servers.write_project(Path(name)), Path(name, "runs")
    for label, start in SERVERS.items():
        with start(project) as server:
            server.warm_up()
            levels = [server.run(load) for load in LOADS]
        print(label, *(f"{each.tokens_per_second:.0f}" for each in levels), "tokens/s", flush=True)
        save(runs, label, levels)
    shutil.copy(draw(runs, load_settings()), servers.ROOT / "docs/performance.png")
