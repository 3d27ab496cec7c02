"""A first answer, with every cache empty: `.venv/bin/python benchmarks/first_start.py [WHEEL]`.

It installs okazu's wheel, and runs `okazu init` and `okazu serve`: for a release, for HEAD, and for
HEAD with the engine's WHEEL and no compiler. It exits with 1 if a goal is missed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import servers
from ratios import is_met
from uv import find_uv_bin

from okazu.bench.load import Load, Spread

CACHES = ("OKAZU_HOME", "BENTOML_HOME", "HF_HOME", "UV_CACHE_DIR", "PIP_CACHE_DIR")


def seconds_to_an_answer(revision, *wheels):
    with tempfile.TemporaryDirectory() as name:
        folder, uv = Path(name), find_uv_bin()
        run = partial(subprocess.run, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        run(["git", "-C", servers.ROOT, "archive", "-o", folder / "tree.tar", revision])
        shutil.unpack_archive(folder / "tree.tar", folder / "tree")
        run([uv, "build", "-q", "--wheel", "-o", "dist", "tree"])
        env = {variable: f"{name}/{variable}" for variable in CACHES}
        if wheels:
            env["PATH"] = f"{name}/env/bin"
        run, began = partial(run, env=os.environ | env), time.perf_counter()
        run([uv, "venv", "-q", "--python", sys.executable, "env"])
        packages = [*folder.glob("dist/*.whl"), *wheels, "-c", "tree/scripts/pins.txt"]
        run([uv, "pip", "install", "-q", "--compile-bytecode", "-p", "env", *packages])
        run([folder / "env/bin/okazu", "init", "project"])
        with servers.started(
            folder / "project", [folder / "env/bin/okazu", "serve"], env
        ) as server:
            level = server.run(Load(["cron"], 1, 1, input=Spread(8, 0), output=Spread(8, 0)))
            assert not level.errors
            return [time.perf_counter() - began]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wheel", nargs="?", type=lambda text: Path(text).resolve())
parser.add_argument("--release", default="b32cf4c")
options, met = parser.parse_args(), []
source = seconds_to_an_answer("HEAD")
if options.wheel:
    wheel = seconds_to_an_answer("HEAD", options.wheel)
    met.append(is_met("from the wheel, against source, s", wheel, source, 0.35, at_most=True))
release = seconds_to_an_answer(options.release)
met.append(is_met(f"from source, against {options.release}, s", source, release, 1, at_most=True))
sys.exit(not all(met))
