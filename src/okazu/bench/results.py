"""A folder of runs: for each label, LLMPerf's summaries and a CSV; and one plot of them all."""

import csv
import io
import json
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from okazu.bench.figures import Level
from okazu.engines.installs.environments import PLOTS
from okazu.host.child import run_tool
from okazu.settings import Settings
from okazu.store.documents import write_atomically

PLOT = "plot.png"


def free_label(folder: Path, label: str) -> str:
    """An earlier run is never overwritten."""
    names = (label if number == 1 else f"{label}-{number}" for number in count(1))
    return next(name for name in names if not (folder / f"{name}.csv").exists())


def save(folder: Path, label: str, levels: Sequence[Level]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for level in levels:
        load = level.load
        step = f"rate{load.rate:g}" if load.rate else load.concurrency
        name = f"{label}_{load.input.mean}_{load.output.mean}_{step}_summary"
        write_atomically(folder / f"{name}.json", json.dumps(level.llmperf_summary(name), indent=4))
    rows, text = [level.row(label) for level in levels], io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(folder / f"{label}.csv", text.getvalue())


def draw(folder: Path, settings: Settings) -> Path:
    command = [PLOTS.python(settings), "-P", Path(__file__).with_name("drawing.py"), folder / PLOT]
    run_tool("Drawing", [*command, *sorted(folder.glob("*.csv"))], fix="The CSV has the figures.")
    return folder / PLOT
