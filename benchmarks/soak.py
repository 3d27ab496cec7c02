"""Half an hour of faults on real llama.cpp: `.venv/bin/python benchmarks/soak.py [MINUTES]`.

It exits with 1 if an answer is broken or from other weights than it names, or if memory grows.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

import servers

sys.path.append(str(servers.ROOT))
from tests.harness import chaos, commands
from tests.harness.projects import BASE, CRON, declare

minutes = float(sys.argv[1]) if len(sys.argv) > 1 else 30
with tempfile.TemporaryDirectory() as folder:
    model = f"source: {BASE}\nquantize: q8_0\nslots: 4\ncontext_length: 1024"
    project = declare(Path(folder, "project"), models_base=model)
    commands.okazu(project, "add", servers.ROOT / "adapters/cron")
    replica = shutil.copytree(project, Path(folder, "replica"))
    commands.okazu(project, "add", servers.ROOT / "adapters/support", "--name", "cron", "--update")
    counts, memory = chaos.run(
        project,
        replica,
        60 * minutes,
        lambda number, text: (text == CRON) == (number == 1),
        pause=5,
    )
print(dict(counts))
fifths = [median(memory[len(memory) * n // 5 : len(memory) * (n + 1) // 5]) / 1e6 for n in range(5)]
print("The service's memory in each fifth of the run:", *(f"{each:.1f} MB" for each in fifths))
sys.exit(fifths[-1] > 1.05 * fifths[1])
