"""A first start from a clone, against a release: `.venv/bin/python benchmarks/first_start.py`.

Each side starts with every cache empty. It exits with 1 if HEAD takes longer.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import servers

from okazu.bench.load import Load, Spread

CACHES = ("OKAZU_HOME", "BENTOML_HOME", "HF_HOME", "UV_CACHE_DIR", "PIP_CACHE_DIR")


def seconds_to_an_answer(revision):
    with tempfile.TemporaryDirectory() as name:
        clone = Path(name, "clone")
        subprocess.run(["git", "clone", "--quiet", servers.ROOT, clone], check=True)
        subprocess.run(["git", "checkout", "--quiet", revision], cwd=clone, check=True)
        empty = {variable: f"{name}/{variable}" for variable in CACHES}
        with servers.started(clone, [clone / "scripts/serve"], empty) as server:
            level = server.run(Load(["cron"], 1, 1, input=Spread(8, 0), output=Spread(8, 0)))
        assert not level.errors
        print(f"{revision}: {server.start_seconds + level.seconds:.0f} s", flush=True)
        return server.start_seconds + level.seconds


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("release", nargs="?", default="b32cf4c")
ratio = seconds_to_an_answer("HEAD") / seconds_to_an_answer(parser.parse_args().release)
print(f"{ratio:.2f} times as long")
sys.exit(ratio > 1)
